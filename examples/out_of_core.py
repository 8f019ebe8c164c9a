"""Train on feature and target files that are never loaded whole."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch

from seqloader import ArrayDataset, ChunkSampler, DataLoader, Pipeline, open_array

WEIGHTS = torch.arange(15.0).reshape(5, 3) / 10 - 0.7
BLOCK = 65_536


def write_files(folder, rows):
    """Raw float32 files, written a block at a time. Each target is a function of its row."""
    with (
        open(folder / "features.bin", "wb") as features,
        open(folder / "targets.bin", "wb") as targets,
    ):
        for start in range(0, rows, BLOCK):
            block = torch.randn(min(BLOCK, rows - start), 5)
            block.numpy().tofile(features)
            (block @ WEIGHTS).numpy().tofile(targets)


def checked(loader):
    """The loader's batches. It fails if a row has lost its target, or if any row is missing."""
    rows = 0
    for features, targets in loader:
        torch.testing.assert_close(features @ WEIGHTS, targets)
        rows += len(features)
        yield features, targets
    assert rows == len(loader.dataset)


def train(folder, epochs):
    dataset = ArrayDataset(
        open_array(folder / "features.bin", dtype=np.float32, shape=(-1, 5)),
        open_array(folder / "targets.bin", dtype=np.float32, shape=(-1, 3)),
    )
    # The parts keep the files' order, so that a chunk of one is still a stretch of the files.
    training, validation = Pipeline(dataset).split([0.9, 0.1])
    print(f"{len(training):,} rows for training and {len(validation):,} for validation")
    training_loader = DataLoader(training, 512, sampler=ChunkSampler(training, BLOCK))
    validation_loader = DataLoader(validation, 4096)

    model = torch.nn.Linear(5, 3)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.05)
    for epoch in range(epochs):
        for features, targets in checked(training_loader):
            optimiser.zero_grad()
            torch.nn.functional.mse_loss(model(features), targets).backward()
            optimiser.step()
        with torch.no_grad():
            error = sum((model(x) - y).square().sum() for x, y in checked(validation_loader))
        print(f"epoch {epoch}: squared error per validation row {error / len(validation):.6f}")
    print("Every row met its own target.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--epochs", type=int, default=2)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder), arguments.rows)
        train(Path(folder), arguments.epochs)


if __name__ == "__main__":
    main()
