"""Draw the README's chart from the rates that the race saved."""

import argparse
import json
from collections import defaultdict
from pathlib import Path

from matplotlib import pyplot

SHOWN = ["seqloader", "torch", "SPDL", "Grain", "torchdata.nodes", "seqtools.prefetch"]


def draw(panel, workload, rates):
    best = defaultdict(int)
    for name, rate in rates.items():
        side = name.partition(",")[0]
        best[side] = max(best[side], rate)
    ratios = [best[side] / best["torch"] for side in SHOWN]
    bars = panel.barh(SHOWN, ratios, color=["#1f6feb", *["#afb8c1"] * (len(SHOWN) - 1)])
    panel.bar_label(bars, [f"{ratio:.{0 if ratio >= 10 else 1}f}×" for ratio in ratios], padding=3)
    panel.set(title=workload, xticks=[], xlim=(0, 1.35 * max(ratios)))
    panel.spines[["top", "right", "bottom"]].set_visible(False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rates", type=Path)
    parser.add_argument("image", type=Path)
    arguments = parser.parse_args()
    saved = json.loads(arguments.rates.read_text())
    results = {name: rates for name, rates in saved.items() if "Grain, 0 workers" in rates}
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, panels = pyplot.subplots(
        1, len(results), figsize=(10, 2.6), sharey=True, squeeze=False, layout="constrained"
    )
    for panel, (workload, rates) in zip(panels[0], results.items(), strict=True):
        draw(panel, workload, rates)
    panels[0, 0].invert_yaxis()
    figure.supxlabel(
        "Samples per second at each loader's best setting, as a multiple of torch's", size=10
    )
    figure.savefig(arguments.image, metadata={"Date": None})


if __name__ == "__main__":
    main()
