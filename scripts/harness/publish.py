"""Writes saved results into the manual: the tables of benchmarks.md, and the plot."""

import json
import re
from pathlib import Path

from . import programs, tables
from .cases import CASES, GROUPS, training
from .results import BASELINE, Results
from .session import JOBS, TORCH_PYTHON, HarnessError


def with_section(page: str, name: str, text: str) -> str:
    """Replaces what stands between `<!-- NAME -->` and `<!-- end -->`."""
    marked = re.compile(rf"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    page, count = marked.subn(lambda found: f"{found[1]}\n{text}\n{found[2]}", page)
    if count != 1:
        raise HarnessError(f"benchmarks.md must have one <!-- {name} -->, and then an <!-- end -->")
    return page


def plot(results: Results, path: Path) -> None:
    bars = []
    for name in training.PLOTTED:
        for contender, cell in results.rows.get(name, {}).items():
            if contender != BASELINE and cell.value is not None and not cell.doubts:
                label = CASES[name].title.replace("`", "")
                bars.append({"label": label, "percent": cell.value, "is_ours": name.startswith("lookahead")})
    if not bars:
        raise HarnessError("there is nothing to plot: measure the group `training` first")
    programs.run(TORCH_PYTHON, "-I", JOBS / "plot.py", path, training.PLOT_TITLE, json.dumps(bars))


def publish(results: Results, docs: Path) -> None:
    page = (docs / "benchmarks.md").read_text()
    for group in GROUPS:
        page = with_section(page, group, tables.table(results, group, tables.WORKING_COLUMNS) or "Not measured.\n")
    machines = dict.fromkeys(results.machines[name] for name in CASES if name in results.rows)
    page = with_section(page, "machine", "".join(f"{machine}\n" for machine in machines))
    plot(results, docs / "utilisation.png")
    (docs / "benchmarks.md").write_text(page)
