import json
import os
import subprocess
import sys

import pytest

from tests.support import ROOT


def results_of(folder, *launcher):
    command = [sys.executable, *launcher, "-m", "tests.downstream.unchanged"]
    subprocess.run(command, cwd=folder, env={**os.environ, "PYTHONPATH": str(ROOT)}, check=True)
    return json.loads((folder / "results.json").read_text())


@pytest.mark.timeout(300)
def test_unchanged_programs_get_the_same_batches_on_two_ranks(tmp_path):
    plain, launched = results_of(tmp_path), results_of(tmp_path, "-m", "seqloader")
    for name, (ranks, warnings) in launched.items():
        assert warnings == []
        for ours, theirs in zip(ranks, plain[name][0], strict=True):
            assert not any(theirs.pop("is_ours"))
            is_ours = ours.pop("is_ours")
            assert (name, ours) == (name, theirs)
            assert all(is_ours) or name == "torchdata"  # which has an engine of its own
