"""`python -m seqloader`, and the names that make one import enough."""

import json
import os
import pickle
import subprocess
import sys
import textwrap

import pytest
import torch.utils.data

import seqloader
from tests.support import ROOT

pytestmark = pytest.mark.programs

# As pytorch/examples writes it, with a subclass as PyG and MONAI have.
TRAIN = """
import json, os, pickle, sys
had_torch = "torch" in sys.modules
import torch
from torch.utils.data.dataloader import DataLoader

class Own(DataLoader):
    def __init__(self, dataset):
        DataLoader.__init__(self, dataset, batch_size=2)

class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return index, torch.rand(()), engine(DataLoader([1]))

def engine(loader):
    return type(iter(loader)).__module__.partition(".")[0]

if __name__ == "__main__":
    torch.manual_seed(0)
    loader = torch.utils.data.DataLoader(
        Noisy(), 3, shuffle=True, num_workers=1, multiprocessing_context="spawn"
    )
    indices, draws, in_workers = zip(*loader)
    engines = {engine(Own([1])), engine(pickle.loads(pickle.dumps(DataLoader([1]))))}
    print(json.dumps({
        "engines": sorted(engines.union(*in_workers)),
        "batches": [torch.cat(indices).tolist(), torch.cat(draws).tolist()],
        "start": [sys.argv, sys.path, had_torch, sys.flags.bytes_warning],
    }))
    sys.exit(3)
"""
REPORT = """
import sys, torch
sys.stdout.write(type(torch.utils.data.DataLoader([1])).__module__.partition(".")[0] + "\\n")
"""


@pytest.fixture
def python(tmp_path):
    def run(*arguments, source="", **variables):
        (tmp_path / "train.py").write_text(textwrap.dedent(source))
        environment = {**os.environ, "PYTHONPATH": str(ROOT), **variables}
        command = [sys.executable, *arguments]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=110
        )

    return run


def test_torchs_other_names_are_torchs_own():
    ours = {"DataLoader", "default_collate"}
    for name in set(torch.utils.data.__all__) - ours:
        assert getattr(seqloader, name) is getattr(torch.utils.data, name)
    assert {"Dataset", "random_split", "get_worker_info"} <= set(seqloader.__all__)
    with pytest.raises(ImportError):
        from seqloader import DataSet  # noqa: F401


def test_importing_the_package_patches_nothing():
    assert torch.utils.data.DataLoader.__module__ == "torch.utils.data.dataloader"


@pytest.mark.timeout(120)
def test_an_unchanged_script_gets_the_same_batches_from_our_loader(python):
    arguments = "train.py", "--help", "-m", "two words"
    plain = python("-b", *arguments, source=TRAIN)
    launched = python("-b", "-m", "seqloader", *arguments, source=TRAIN)
    assert (launched.returncode, launched.stderr) == (3, "")
    theirs, ours = json.loads(plain.stdout), json.loads(launched.stdout)
    assert (theirs.pop("engines"), ours.pop("engines")) == (["torch"], ["seqloader"])
    assert ours == theirs


def test_a_pickled_loader_is_the_launchers_there_and_ours_elsewhere(python, tmp_path):
    source = """
    import pathlib, pickle
    from torch.utils.data import DataLoader
    pathlib.Path("loader").write_bytes(pickled := pickle.dumps(DataLoader([1])))
    print(type(pickle.loads(pickled)) is DataLoader)
    """
    assert python("-m", "seqloader", "train.py", source=source).stdout == "True\n"
    assert type(pickle.loads((tmp_path / "loader").read_bytes())) is seqloader.DataLoader


def test_a_module_that_imports_seqloader_first_and_wraps_a_loader(python):
    source = """
    import seqloader, torch
    from torch.utils.data import DataLoader
    others = seqloader.DataLoader([1]), seqloader.BatchLimit(DataLoader([1]), 1), [1]
    print(isinstance(DataLoader([1]), seqloader.DataLoader))
    print(*(isinstance(each, DataLoader) for each in others), __spec__.name)
    """
    result = python("-m", "seqloader", "-m", "train", source=source)
    assert result.stdout == "True\nTrue True False train\n"


@pytest.mark.skipif(sys.platform != "linux", reason="torchrun needs settings of its own elsewhere")
@pytest.mark.timeout(120)
def test_under_torchrun(python):
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    result = python(*torchrun, "--nproc-per-node=2", "-m", "seqloader", "train.py", source=REPORT)
    assert result.stdout.split() == ["seqloader"] * 2


@pytest.mark.parametrize("spelling", ["-b -m seqloader", "-bm seqloader", "-b -mseqloader"])
def test_pythons_own_flags_are_kept(python, spelling):
    source = "import sys; print(sys.flags.bytes_warning, sys.argv)"
    assert (
        python(*spelling.split(), "train.py", "x", source=source).stdout == "1 ['train.py', 'x']\n"
    )


def test_the_users_sitecustomize_still_runs(python, tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "sitecustomize.py").write_text("MARK = 'own'")
    paths = os.pathsep.join([str(tmp_path / "own"), str(ROOT)])
    source = "import sitecustomize; print(sitecustomize.MARK)"
    assert python("-m", "seqloader", "train.py", source=source, PYTHONPATH=paths).stdout == "own\n"


def test_the_python_of_another_environment_is_left_alone(python):
    source = """
    import os, subprocess, sys
    check = "import sys; print(type(sys.meta_path[0]).__module__ == 'sitecustomize')"
    for prefix in (sys.prefix, "another"):
        environment = {**os.environ, "SEQLOADER_PATCHED_PREFIX": prefix}
        subprocess.run([sys.executable, "-c", check], env=environment)
    """
    assert python("-m", "seqloader", "train.py", source=source).stdout == "True\nFalse\n"


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [([], 2, "usage:"), (["absent.py"], 2, "absent.py"), (["-E", "train.py"], 1, "Leave out -E")],
)
def test_a_wrong_command_line_is_explained(python, arguments, status, message):
    result = python("-m", "seqloader", *arguments)
    assert result.returncode == status
    assert message in result.stderr
