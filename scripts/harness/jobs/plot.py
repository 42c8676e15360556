"""Draws the training job's utilisation: `plot.py FILE TITLE JSON`, the last a list of label, percent and is_ours."""

import json
import sys

from matplotlib.figure import Figure  # type: ignore[import-not-found, unused-ignore]

OURS, OTHERS = "#d95f02", "#7f9fbf"


def main() -> None:
    path, title, bars = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
    figure = Figure(figsize=(9, 1.1 + 0.34 * len(bars)), dpi=110, layout="constrained")
    axes = figure.subplots()
    colours = [OURS if bar["is_ours"] else OTHERS for bar in bars]
    drawn = axes.barh([bar["label"] for bar in bars], [bar["percent"] for bar in bars], 0.7, color=colours)
    axes.bar_label(drawn, fmt="%.0f%%", padding=3, fontsize=9)
    axes.invert_yaxis()
    axes.set_xlim(0, 107)
    axes.set_xlabel("Share of the first epoch in which the accelerator works (%)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, fontsize=11)
    figure.savefig(path)


if __name__ == "__main__":
    main()
