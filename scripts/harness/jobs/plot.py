"""Draws the training job's utilisation: `plot.py FILE TITLE JSON`, the last being {contender: [first, later]}."""

import json
import sys

from matplotlib.figure import Figure  # type: ignore[import-not-found, unused-ignore]

EPOCHS = (("First epoch", "#d95f02", -0.2), ("Later epochs", "#7f9fbf", 0.2))


def main() -> None:
    path, title, shares = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
    figure = Figure(figsize=(8, 1.2 + 0.5 * len(shares)), dpi=110, layout="constrained")
    axes = figure.subplots()
    for column, (label, colour, shift) in enumerate(EPOCHS):
        places = [row + shift for row in range(len(shares))]
        bars = axes.barh(places, [100 * each[column] for each in shares.values()], 0.38, label=label, color=colour)
        axes.bar_label(bars, fmt="%.0f%%", padding=3, fontsize=9)
    axes.set_yticks(range(len(shares)), list(shares))
    axes.invert_yaxis()
    axes.set_xlim(0, 107)
    axes.set_xlabel("Share of the time in which the accelerator works (%)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, fontsize=11)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path)


if __name__ == "__main__":
    main()
