"""Guess which part of Python's standard library a docstring is from, with and without sorting."""

import argparse
import ast
import re
import sysconfig
import time
from collections import Counter
from pathlib import Path

import torch
from torch import nn

from seqloader import DataLoader, DevicePrefetch, PadCollate, Pipeline, SortishSampler, SortSampler

PACKAGES = ["asyncio", "email", "http", "importlib", "logging", "unittest"]
DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
PADDING, UNKNOWN = 0, 1
BATCH_SIZE, MAX_WORDS = 32, 512


def docstrings(package):
    for path in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
        if "test" not in path.parts[-3:]:
            nodes = ast.walk(ast.parse(path.read_bytes()))
            yield from filter(
                None, (ast.get_docstring(n) for n in nodes if isinstance(n, DOCUMENTED))
            )


def load_texts():
    """Each distinct docstring as its words and its package's number."""
    labels = {text: n for n, package in enumerate(PACKAGES) for text in docstrings(package)}
    return [(re.findall(r"\w+|\S", text.lower())[:MAX_WORDS], n) for text, n in labels.items()]


class Classifier(nn.Module):
    def __init__(self, vocabulary_size, width=128):
        super().__init__()
        self.embed = nn.Embedding(vocabulary_size, width, padding_idx=PADDING)
        self.convolve = nn.Conv1d(width, width, 3, padding=1)
        self.classify = nn.Linear(width, len(PACKAGES))

    def forward(self, words, mask):
        features = self.convolve(self.embed(words).transpose(1, 2)).relu()
        return self.classify((features * mask[:, None]).amax(dim=2))


def train(loader, vocabulary_size, epochs):
    """The model, the seconds that it took, and the share of its input that was padding."""
    torch.manual_seed(0)
    model = Classifier(vocabulary_size).to(loader.device)
    optimiser = torch.optim.Adam(model.parameters(), lr=3e-3)
    start, real, total = time.perf_counter(), 0, 0
    for _ in range(epochs):
        for (words, mask), labels in loader:
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(words, mask), labels).backward()
            optimiser.step()
            real, total = real + mask.sum(), total + mask.numel()
    padding = 1 - int(real) / total
    return model, time.perf_counter() - start, padding


@torch.no_grad()
def accuracy(model, loader):
    correct = sum((model(*text).argmax(dim=1) == labels).sum() for text, labels in loader)
    return int(correct) / len(loader.dataset)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=4)
    epochs = parser.parse_args().epochs

    texts = Pipeline(load_texts()).split([0.8, 0.2])
    counts = Counter(word for words, _ in texts[0] for word in words)
    known = [word for word, count in counts.items() if count > 1]
    numbers = {word: number for number, word in enumerate(known, UNKNOWN + 1)}
    training, validation = (
        [([numbers.get(word, UNKNOWN) for word in words], label) for words, label in part]
        for part in texts
    )
    print(f"{len(training)} docstrings for training and {len(validation)} for validation")

    def batches(dataset, **options):
        collate = PadCollate(PADDING, mask=True)
        return DevicePrefetch(DataLoader(dataset, BATCH_SIZE, collate_fn=collate, **options))

    def length(sample):
        return len(sample[0])

    held_out = batches(validation, sampler=SortSampler(validation, key=length))
    loaders = {
        "shuffled": batches(training, shuffle=True),
        "sortish": batches(training, sampler=SortishSampler(training, BATCH_SIZE, key=length)),
    }
    seconds = {}
    for name, loader in loaders.items():
        model, seconds[name], padding = train(loader, UNKNOWN + 1 + len(numbers), epochs)
        print(
            f"{name:>8}: {padding:.0%} padding, {seconds[name]:.1f} s, "
            f"{accuracy(model, held_out):.0%} accuracy"
        )
    print(f"Time saved: {1 - seconds['sortish'] / seconds['shuffled']:.0%}")


if __name__ == "__main__":
    main()
