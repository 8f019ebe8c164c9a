import os
import socket
import subprocess
import sys
from collections import Counter

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.programs

SCRIPT = """
import os, pathlib, signal, sys
import tests.quick_start
import numpy as np, torch
import torch.distributed as dist
import tests.setting
from examples.distributed import train
from seqloader import SortishSampler, TokenBatchSampler

np.random.seed(), torch.seed()  # as in ranks that are not forked
lengths = range(1, 100)
sortish, tokens = SortishSampler(lengths, 4), TokenBatchSampler(lengths, 400)
dist.init_process_group("gloo")
folder, ranks, rank = pathlib.Path(sys.argv[1]), dist.get_world_size(), dist.get_rank()

def note(name, indices):
    with open(folder / f"{name}-{ranks}-{rank}", "a") as log:
        print(*indices, file=log)

def after_step(step, indices):
    note("seen", indices.tolist())
    dist.barrier()
    if (ranks, rank, step) == (2, 1, 4):
        os.kill(os.getpid(), signal.SIGKILL)

note("sortish", sortish)
for batch in tokens:
    note("tokens", batch)
train(folder, 101, 1, after_step)
dist.destroy_process_group()
"""


# An optimizer imports `_dynamo`. Ranks that are forked then import neither that nor torch.
FORKING = "import tests.quick_start, torch._dynamo, torch.distributed.run as run; run.main()"


def torchrun(folder, ranks, forks=True):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    options = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    forking = ["-c", FORKING, "--start-method=fork", "--run-path"]
    launcher = forking if forks else ["-m", "torch.distributed.run"]
    return subprocess.run(
        [sys.executable, *launcher, *options, folder / "script.py", folder],
        env={**os.environ, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=110,
    )


@pytest.mark.timeout(240)
@pytest.mark.posix
def test_an_epoch_killed_on_two_ranks_ends_on_three(tmp_path):
    def counts(pattern):
        return Counter(int(n) for log in tmp_path.glob(pattern) for n in log.read_text().split())

    (tmp_path / "script.py").write_text(SCRIPT)
    killed = torchrun(tmp_path, 2, forks=False)
    assert "SIGKILL" in killed.stderr
    assert counts("seen-*").total() == 40
    finished = torchrun(tmp_path, 3)
    assert "epoch 0, 3 ranks" in finished.stdout, finished.stderr
    seen = counts("seen-*")
    assert sorted(seen) == list(range(101))
    assert seen.total() == 101 + 2  # the 61 that were left are padded to 63

    assert counts("sortish-3-*") == counts("tokens-3-*") == Counter(range(99))
    assert len({log.read_text().count("\n") for log in tmp_path.glob("tokens-3-*")}) == 1
