import os
import re
import socket
import struct
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.support import ROOT

pytestmark = pytest.mark.programs

pytest.importorskip("torchvision")
pytest.importorskip("mlxtend")

# Both runs share a process, since importing takes longer than they do.
WITH_EACH_LOADER = """
import runpy, sys, tests.quick_start
path, *flags = sys.argv[1:]
for loader in ("seqloader", "torch"):
    sys.argv = [path, *flags, "--loader", loader]
    runpy.run_path(path, run_name="__main__")
    print(end="\\f")
"""


def run_example(directory, *flags, name="mnist", launcher=()):
    """Run it behind a proxy of our own that never answers, as a firewall would not."""
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        return subprocess.run(
            [sys.executable, *launcher, ROOT / "examples" / f"{name}.py", "--no-cuda", *flags],
            cwd=directory,
            env=os.environ
            | {"OMP_NUM_THREADS": "1"}  # beside other tests, more threads would only spin
            | {"http_proxy": address, "https_proxy": address, "no_proxy": "", "PYTHONPATH": ROOT},
            capture_output=True,
            text=True,
            check=True,
        ).stdout


def run_with_each_loader(*arguments, **options):
    return run_example(*arguments, **options, launcher=("-c", WITH_EACH_LOADER)).split("\f")[:2]


def write_mnist_files(directory, count):
    random = np.random.default_rng(0)
    pixels, labels = random.bytes(count * 28 * 28), random.integers(0, 10, count, np.uint8)
    directory.mkdir(parents=True)
    for part in ("train", "t10k"):
        (directory / f"{part}-images-idx3-ubyte").write_bytes(
            struct.pack(">4i", 2051, count, 28, 28) + pixels
        )
        (directory / f"{part}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2i", 2049, count) + labels.tobytes()
        )


@pytest.mark.timeout(240)
def test_with_no_network_it_learns_the_bundled_digits(tmp_path):
    output = run_example(tmp_path, "--save-model")
    assert "MNIST could not be downloaded" in output
    assert float(re.findall(r"accuracy ([\d.]+)%", output)[-1]) > 95
    assert re.search(r"Finished in .* s. The loader alone gives [\d,]+ samples per second", output)
    assert "0.weight" in torch.load(tmp_path / "mnist_cnn.pt")


@pytest.mark.timeout(120)
def test_both_loaders_give_the_same_losses_on_torchvisions_files(tmp_path):
    write_mnist_files(tmp_path / "digits" / "MNIST" / "raw", 100)
    flags = ["--data", "digits", "--epochs", "2", "--batch-size", "32"]
    ours, theirs = run_with_each_loader(tmp_path, *flags)
    assert "Training on 100 digits" in ours
    assert len(re.findall("Epoch.*", ours)) == 2
    assert re.findall("Epoch.*", ours) == re.findall("Epoch.*", theirs)


@pytest.mark.timeout(120)
def test_cifar_trains_to_the_same_losses_with_both_loaders(tmp_path):
    ours, theirs = run_with_each_loader(tmp_path, "--epochs", "1", name="cifar")
    assert "RandomCrop, RandomHorizontalFlip, ToTensor, Normalize" in ours
    assert re.findall("Epoch.*", ours) == re.findall("Epoch.*", theirs) != []
