"""Run many epochs with random faults. Check every batch, and that no resource creeps up."""

import argparse
import contextlib
import itertools
import os
import random
import signal
import sys
import threading
import time
from collections import Counter, deque
from pathlib import Path

import numpy as np
import psutil
import torch

import seqloader
from benchmarks.report import describe_machine, judge

SAMPLES, BATCH_SIZE = 96, 8
SETTINGS = [
    {},
    {"persistent_workers": True},
    {"persistent_workers": True, "in_order": False},
    {"seed": 0},
    {"seed": 0, "persistent_workers": True},
    # With a timeout it keeps at least one worker, for `killed` to find.
    {"seed": 0, "persistent_workers": True, "num_workers": "auto", "timeout": 60},
    {"worker_method": "thread"},
]
# How far each may rise between the first tenth of the run and its end.
ALLOWED_GROWTH = {
    "trainer's private memory (MB)": 20,
    "workers' private memory (MB)": 20,
    "shared memory (MB)": 10,
    "shared memory segments": 10,  # the number of spare slots varies
    "other file descriptors": 0,
    "threads": 0,
    "child processes": 0,
}


class Dataset:
    """One sample is slow, so that with a seed the jobs behind it move to another worker."""

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        if index == 0:
            time.sleep(0.005)
        return {"image": np.full((64, 256), index, np.float32), "index": index, "name": str(index)}


def check(batch):
    indices = batch["index"].numpy()
    images = batch["image"].numpy()
    if (images != indices[:, None, None]).any() or batch["name"] != list(map(str, indices)):
        sys.exit(f"the batch of {indices} is corrupt")
    return indices.tolist()


class Soak:
    def __init__(self, seed):
        self.dice = random.Random(seed)
        self.loaders = [
            seqloader.DataLoader(Dataset(), BATCH_SIZE, True, **{"num_workers": 2} | options)
            for options in SETTINGS
        ]
        self.tuned = self.loaders[-2]
        self.kept = deque(maxlen=20)
        self.counts = Counter()

    def run_epoch(self):
        events = [self.whole, self.broken, self.killed, self.interrupted, self.redirected]
        [event] = self.dice.choices(events, [6, 2, 1, 1, 2])
        self.counts[event.__name__] += 1
        event(self.dice.choice(self.loaders))
        for batch in self.kept:
            check(batch)

    def consume(self, batches):
        seen = []
        for batch in batches:
            seen += check(batch)
            self.counts["batches checked"] += 1
            if self.dice.random() < 0.05:
                self.kept.append(batch)
        return seen

    def whole(self, batches):
        if sorted(self.consume(batches)) != list(range(SAMPLES)):
            sys.exit("an epoch did not have every sample exactly once")

    def broken(self, loader):
        self.consume(itertools.islice(loader, self.dice.randrange(len(loader))))

    def redirected(self, _):
        """Have a seeded loader jump to any epoch, and go on to the next."""
        loader = self.dice.choice([each for each in self.loaders if each.seed is not None])
        here = seqloader.DataLoader(range(SAMPLES), BATCH_SIZE, True, seed=loader.seed)
        epoch = self.dice.randrange(1000)
        for each in (loader, here):
            each.set_epoch(epoch)
        for _ in range(2):
            if self.consume(loader) != torch.cat(list(here)).tolist():
                sys.exit("a seeded epoch was not in its order")

    def killed(self, _):
        loader = self.dice.choice(self.loaders[:-1])
        others = set(psutil.Process().children())
        loader.close()  # so that the next workers to appear are this loader's
        iterator = iter(loader)
        self.dice.choice(
            sorted(set(psutil.Process().children()) - others, key=lambda p: p.pid)
        ).kill()
        try:
            self.whole(iterator)
        except RuntimeError as error:
            if "SIGKILL" not in str(error):
                raise
            self.counts["deaths reported"] += 1
        self.whole(loader)

    def interrupted(self, loader):
        keyboard = threading.Timer(self.dice.uniform(0, 0.08), press_ctrl_c)
        deadline = time.monotonic() + 10
        try:
            keyboard.start()
            while time.monotonic() < deadline:
                self.whole(loader)
            sys.exit("an interrupt was swallowed")
        except KeyboardInterrupt:
            keyboard.join()
        self.whole(loader)

    def resources(self):
        """Measured in a like state each time: no batch kept, and every loader just run."""
        self.kept.clear()
        for loader in self.loaders:
            for _ in loader:
                pass
        self.tuned.close()  # whose number of workers varies
        trainer = psutil.Process()
        workers = trainer.children()
        segments = segment_descriptors(trainer)
        sizes = {each.st_ino: each.st_size for each in segments}
        return {
            "trainer's private memory (MB)": private_megabytes(trainer),
            "workers' private memory (MB)": max(map(private_megabytes, workers)),
            "shared memory (MB)": sum(sizes.values()) / 1e6,
            "shared memory segments": len(sizes),
            "other file descriptors": trainer.num_fds() - len(segments),
            "threads": trainer.num_threads(),
            "child processes": len(workers),
        }


def press_ctrl_c():
    """As a terminal does, signal the workers as well."""
    for process in [*psutil.Process().children(), psutil.Process()]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGINT)


def private_megabytes(process):
    memory = process.memory_info()
    return (memory.rss - memory.shared) / 1e6


def segment_descriptors(process):
    links = [link for link in Path(f"/proc/{process.pid}/fd").iterdir() if link.exists()]
    return [link.stat() for link in links if "memfd:seqloader" in os.readlink(link)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.manual_seed(arguments.seed)
    print(describe_machine())
    soak, start, readings = Soak(arguments.seed), time.monotonic(), []
    for epoch in range(1, arguments.epochs + 1):
        soak.run_epoch()
        if epoch % max(1, arguments.epochs // 10) == 0:
            readings.append(soak.resources())
            print(
                f"epoch {epoch}:", *(f"{value:.0f}" for value in readings[-1].values()), flush=True
            )
    print(f"{time.monotonic() - start:.0f} s:", dict(soak.counts))
    first, last = readings[0], readings[-1]
    verdicts = [
        judge(f"{name}, from {first[name]:.0f}", last[name] - first[name], at_most=limit, unit="")
        for name, limit in ALLOWED_GROWTH.items()
    ]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
