"""Draw the README's chart from the rates that the race and the shards' benchmark saved."""

import argparse
import json
from collections import defaultdict
from pathlib import Path

from matplotlib import pyplot

LOADERS = ["seqloader", "torch", "SPDL", "Grain", "torchdata.nodes"]
WORKLOADS = {
    "mnist": "torchvision's MNIST",
    "cifar": "CIFAR-10 with crops and flips",
    "arrow": "Hugging Face tokens (Arrow)",
    "imagefolder": "torchvision's ImageFolder",
    "digits": "your own light __getitem__",
    "jpeg": "your own JPEG decoding",
}
# By our entry, the title and the peer that reads the same files. LitData reads a copy of its own.
SHARDS = {
    "seqloader, tar": ("tar shards on a server", "webdataset"),
    "seqloader, Parquet": ("Parquet shards on a server", "Hugging Face"),
}


def panels_of(race, shards):
    """Each title, and its rates with ours first and the baseline second."""
    for workload, title in WORKLOADS.items():
        best = defaultdict(int)
        for name, rate in race[workload].items():
            side = name.partition(",")[0]
            best[side] = max(best[side], rate)
        yield title, {side: best[side] for side in LOADERS}
    for ours, (title, peer) in SHARDS.items():
        yield title, {"seqloader": shards[ours], peer: shards[peer], "LitData": shards["LitData"]}


def draw(panel, title, rates):
    ratios = [rate / list(rates.values())[1] for rate in rates.values()]
    bars = panel.barh(list(rates), ratios, color=["#1f6feb", *["#afb8c1"] * (len(rates) - 1)])
    panel.bar_label(bars, [f"{ratio:.{0 if ratio >= 10 else 1}f}×" for ratio in ratios], padding=3)
    panel.set(xticks=[], xlim=(0, 1.35 * max(ratios)), ylim=(len(LOADERS) - 0.5, -0.5))
    panel.set_title(title, size=10, weight="bold", loc="right")
    panel.spines[["top", "right", "bottom"]].set_visible(False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("race", "shards", "image"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    saved = [json.loads(path.read_text()) for path in (arguments.race, arguments.shards)]
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, panels = pyplot.subplots(2, 4, figsize=(12, 4.6), layout="constrained")
    for panel, (title, rates) in zip(panels.flat, panels_of(*saved), strict=True):
        draw(panel, title, rates)
    label = "Samples per second at each loader's best setting, as a multiple of the second bar"
    figure.supxlabel(label, size=10)
    figure.savefig(arguments.image, metadata={"Date": None})


if __name__ == "__main__":
    main()
