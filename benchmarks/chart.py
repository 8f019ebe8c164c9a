"""Draw the README's chart from the gains that the race and the images' benchmark saved."""

import argparse
import json
import statistics
from pathlib import Path

from matplotlib import pyplot

OURS, THEIRS = "#1f6feb", "#6e7781"
TICKS = 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100


def by_loader(gains_by_dataset):
    ratios = {}
    for gains in gains_by_dataset.values():
        for loader, gain in gains.items():
            ratios.setdefault(loader, []).append(gain)
    return ratios


def times(ratio):
    return f"{ratio:.{0 if ratio >= 10 else 1}f}×"


def draw(panel, title, ratios):
    """A dot for each dataset, and a bar at each loader's median."""
    for row, (loader, gains) in enumerate(ratios.items()):
        colour = OURS if loader.startswith("seqloader") else THEIRS
        median = statistics.median(gains)
        panel.scatter(gains, [row] * len(gains), 28, colour, alpha=0.45, linewidths=0)
        panel.vlines(median, row - 0.36, row + 0.36, colour, linewidth=2.5)
        place = panel.get_yaxis_transform()
        panel.text(1.01, row, f"median {times(median)}", color=colour, va="center", transform=place)
    panel.axvline(1, color="black", linewidth=0.8)
    panel.set_yticks(range(len(ratios)), list(ratios))
    panel.set(xscale="log", ylim=(len(ratios) - 0.5, -0.5))
    panel.set_title(title, size=10, weight="bold", loc="left")
    panel.spines[["top", "right", "left"]].set_visible(False)
    panel.tick_params(axis="y", length=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("race", "images", "chart"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    groups = json.loads(arguments.race.read_text()) | json.loads(arguments.images.read_text())
    ratios = {f"{title} ({len(gains)})": by_loader(gains) for title, gains in groups.items()}
    pyplot.rcParams["svg.fonttype"] = "none"
    layout = {"height_ratios": list(map(len, ratios.values())), "layout": "constrained"}
    figure, panels = pyplot.subplots(len(ratios), figsize=(9, 4.6), sharex=True, **layout)
    for panel, (title, gains) in zip(panels, ratios.items(), strict=True):
        draw(panel, title, gains)
    panels[-1].set_xticks(TICKS, [f"{tick}×" for tick in TICKS])
    panels[-1].minorticks_off()
    panels[-1].set_xlabel("Rate as a multiple of torch's loader, each at its best setting")
    figure.savefig(arguments.chart, metadata={"Date": None})


if __name__ == "__main__":
    main()
