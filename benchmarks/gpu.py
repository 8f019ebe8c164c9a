"""The time of a training step on a GPU, beside torch's loader with `pin_memory=True`."""

import os
import statistics
import sys
import time

import torch
from torch import nn
from torch.utils.data import TensorDataset

import seqloader
from benchmarks.report import describe_machine, judge
from benchmarks.timing import in_turns

CLASSES = 10
# By name: whether the images are one tensor in memory, their side, and the batch size.
WORKLOADS = {
    "224-pixel images, made by workers": (False, 224, 64),
    "224-pixel images in memory": (True, 224, 64),
    "32-pixel images in memory": (True, 32, 128),
}
TORCH = "torch, pin_memory=True"


class Images:
    def __init__(self, count, side):
        self.count = count
        self.image = torch.rand(3, side, side)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.image + index / self.count, index % CLASSES


def make_dataset(in_memory, side, count):
    if in_memory:
        return TensorDataset(torch.rand(count, 3, side, side), torch.arange(count) % CLASSES)
    return Images(count, side)


def make_step(device, width):
    """A function that trains a small convolutional network on one batch."""
    layers = [nn.Conv2d(3, width, 3, stride=2)]
    for _ in range(4):
        layers += [nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, width, 3, padding=1)]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, CLASSES))
    optimizer = torch.optim.SGD(model.to(device).parameters(), lr=0.01)

    def step(batch):
        images, labels = (part.to(device, non_blocking=True) for part in batch)
        loss = nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()  # which waits for the device, as a loop that logs its loss does

    return step


def time_steps(loader, step):
    """An epoch's mean step and mean wait for a batch, in ms, from its second batch on."""
    batches, count, waited = iter(loader), 0, 0.0
    step(next(batches))
    start = ended = asked = time.perf_counter()
    for batch in batches:
        waited += time.perf_counter() - asked
        step(batch)
        count, ended = count + 1, time.perf_counter()
        asked = ended
    return 1000 * (ended - start) / count, 1000 * waited / count


def compare(dataset, batch_size, device, *, workers, rounds=5, width=64):
    """By loader, the medians of `time_steps`."""
    options = {"shuffle": True, "num_workers": workers, "persistent_workers": True}
    loaders = {
        TORCH: torch.utils.data.DataLoader(dataset, batch_size, pin_memory=True, **options),
        "seqloader, pin_memory=True": seqloader.DataLoader(
            dataset, batch_size, pin_memory=True, **options
        ),
        "seqloader, DevicePrefetch": seqloader.DevicePrefetch(
            seqloader.DataLoader(dataset, batch_size, **options), device
        ),
    }
    step, times = make_step(device, width), {name: [] for name in loaders}
    for loader in loaders.values():
        time_steps(loader, step)  # starts the workers, and fills torch's caches of memory
    for name in in_turns(loaders, rounds):
        times[name].append(time_steps(loaders[name], step))
    return {
        name: [statistics.median(column) for column in zip(*rows, strict=True)]
        for name, rows in times.items()
    }


def report(results):
    """Print the times, and return whether ours are within 5% of torch's or better."""
    for name, (step, wait) in results.items():
        print(f"  {name}: {step:.2f} ms a step, of which {wait:.2f} ms waiting for the batch")
    verdicts = [
        judge(f"{name}, step time against torch's", step / results[TORCH][0], at_most=1.05)
        for name, (step, _) in results.items()
        if name != TORCH
    ]
    return all(verdicts)


def main():
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA GPU, and torch finds none. Nothing was measured.")
    workers, verdicts = min(8, os.cpu_count()), []
    print(f"{describe_machine()}, {torch.cuda.get_device_name()}, {workers} workers")
    for name, (in_memory, side, batch_size) in WORKLOADS.items():
        print(f"{name}, in batches of {batch_size}")
        dataset = make_dataset(in_memory, side, 60 * batch_size)
        verdicts.append(report(compare(dataset, batch_size, "cuda", workers=workers)))
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
