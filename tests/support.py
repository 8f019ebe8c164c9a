"""Datasets and comparisons that many tests share."""

import dataclasses
import os
import random
import subprocess
import sys
import textwrap
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import seqloader

if os.name == "posix":
    import resource
else:
    resource = None  # the tests that use it are marked `posix`

ROOT = Path(__file__).parent.parent
TorchLoader = torch.utils.data.DataLoader
# Such a worker has only what is pickled for it, as under spawn, but its server has imported torch.
AFRESH = "forkserver" if os.name == "posix" else "spawn"
# For a Dask cluster. Even without a dashboard it would take port 8787, as another test's may have.
LOOPBACK = {
    "host": "127.0.0.1",
    "dashboard_address": None,
    "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    "protocol": "tcp",
    "scheduler_port": 0,
}


class Computed:
    """Sample i is `function(i)`. It is always read by sample."""

    def __init__(self, function, length):
        self.function = function
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        os.getpid()  # which ends a trace
        return self.function(index)


def numbers(length):
    """Sample i is i. Unlike an array, this really goes through the workers."""
    return Computed(int, length)


def pid(_):
    return os.getpid()


def image(index):
    """Large enough to stay in its slot."""
    return np.full((128, 256), index, np.float32)


def random_draws(index):
    return index, random.random(), np.random.rand(), torch.rand(())


def flatten(batches):
    return [value for batch in batches for value in batch.tolist()]


def assert_same(ours, theirs):
    """The same types, dtypes, shapes and bits at every level."""
    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert ours.requires_grad == theirs.requires_grad
        assert _bits(ours) == _bits(theirs)
    elif isinstance(ours, np.ndarray):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert ours.tolist() == theirs.tolist()
    elif isinstance(ours, Mapping):
        assert list(ours) == list(theirs)
        assert_same(list(ours.values()), list(theirs.values()))
    elif isinstance(ours, Sequence) and not isinstance(ours, str | bytes):
        for our_part, their_part in zip(ours, theirs, strict=True):
            assert_same(our_part, their_part)
    elif dataclasses.is_dataclass(ours):
        assert_same(vars(ours), vars(theirs))
    else:
        assert ours == theirs


def _bits(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().flatten())
    return flat.view(torch.uint8).numpy().tobytes()


def seed_everything(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)  # `manual_seed` formats a traceback for each device


def random_states(generator=None):
    _, numpy_words, numpy_position, *_ = np.random.get_state()
    own = None if generator is None else generator.get_state()
    return [hash(random.getstate()), numpy_words, numpy_position, torch.get_rng_state(), own]


def assert_matches_torch(scenario):
    """Run `scenario(loader_class)` for both loaders; compare its results and the random states."""
    results = []
    for loader_class in (seqloader.DataLoader, TorchLoader):
        seed_everything(0)
        results.append([scenario(loader_class), random_states()])
    assert_same(*results)
    return results[0][0]


def assert_epochs_match_torch(dataset, epochs=2, **options):
    def scenario(loader_class):
        loader = loader_class(dataset, **options)
        return [list(loader) for _ in range(epochs)]

    return assert_matches_torch(scenario)


def start_script(directory, source, *arguments, **options):
    """Start a Python program in a process group of its own."""
    path = directory / "script.py"
    path.write_text(f"import tests.quick_start\n{textwrap.dedent(source)}", encoding="utf-8")
    folders = filter(None, [str(ROOT), os.getenv("PYTHONPATH")])
    return subprocess.Popen(
        [sys.executable, str(path), *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(folders)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        **options,
    )


def finish(process):
    """What a program printed. It must succeed and say nothing on stderr."""
    with process:
        try:
            output, errors = process.communicate(timeout=55)
        finally:
            process.kill()
    assert (process.returncode, errors) == (0, "")
    return output


def run_script(directory, source, *arguments):
    return finish(start_script(directory, source, *arguments))


def is_running(process_id):
    try:
        return psutil.Process(process_id).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def proc_file(name):
    """The text of a file in /proc. Where there is none, it skips the test."""
    if sys.platform != "linux":
        pytest.skip("needs /proc")
    return Path("/proc", name).read_text()


def mapped_segment_bytes():
    """How much of our shared memory this process has mapped."""
    lines = proc_file("self/maps").splitlines()
    spans = [line.split()[0].split("-") for line in lines if "memfd:seqloader" in line]
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


def replace_keeping_time(path, data):
    """Give a file other bytes as `cp -p` would, late enough for a coarse clock to have moved."""
    before = path.stat()
    time.sleep(0.02)
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
