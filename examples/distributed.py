"""Distributed training that can be killed, and then resumed on another number of ranks.

torchrun --standalone --nproc-per-node 2 examples/distributed.py run/
torchrun --standalone --nproc-per-node 3 examples/distributed.py run/
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from seqloader import DataLoader, ShardSampler


class NoisyLine(torch.utils.data.Dataset):
    """Points near y = 3x + 1. The noise is an augmentation, drawn afresh in each epoch."""

    def __init__(self, length):
        self.xs = torch.linspace(-1, 1, length)[:, None]

    def __len__(self):
        return len(self.xs)

    def __getitem__(self, index):
        return index, self.xs[index], 3 * self.xs[index] + 1 + 0.1 * torch.randn(1)


def save(path, parts):
    """The loader's state is the same on every rank, so one rank's serves for all."""
    if dist.get_rank() == 0:
        torch.save(
            {name: part.state_dict() for name, part in parts.items()},
            draft := path.with_suffix(".draft"),
        )
        draft.replace(path)


def train(folder, samples, epochs, after_step=lambda step, indices: None):
    dataset = NoisyLine(samples)
    loader = DataLoader(dataset, 4, sampler=ShardSampler(dataset), num_workers=1, seed=0)
    model = DistributedDataParallel(torch.nn.Linear(1, 1))
    optimiser = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
    parts = {"model": model, "optimiser": optimiser, "loader": loader}

    checkpoint = folder / "checkpoint.pt"
    if checkpoint.exists():
        for name, state in torch.load(checkpoint, weights_only=True).items():
            parts[name].load_state_dict(state)

    for epoch in range(loader.epoch, epochs):
        loader.set_epoch(epoch)
        for step, (indices, x, y) in enumerate(loader):
            optimiser.zero_grad()
            torch.nn.functional.mse_loss(model(x), y).backward()
            optimiser.step()
            save(checkpoint, parts)
            after_step(step, indices)
        save(checkpoint, parts)
        if dist.get_rank() == 0:
            slope, intercept = (parameter.item() for parameter in model.parameters())
            print(
                f"epoch {epoch}, {dist.get_world_size()} ranks: y = {slope:.2f}x + {intercept:.2f}"
            )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="where the checkpoint is kept")
    parser.add_argument("--samples", type=int, default=10_001)
    parser.add_argument("--epochs", type=int, default=5)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    dist.init_process_group("gloo")
    try:
        train(arguments.folder, arguments.samples, arguments.epochs)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
