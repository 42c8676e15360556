"""The benchmark's results as Markdown."""

import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path

from . import programs
from .programs import Argument
from .results import Row
from .rig import READERS, SAMPLE_S, Rig
from .session import FAILURES, TOOLS_PYTHON, TORCH_PYTHON


def table(rows: Sequence[Row]) -> str:
    names = dict.fromkeys(name for row in rows for name in row.cells)
    columns = [name for name in names if any(row.cells.get(name) for row in rows)]
    lines = [columns, ["---"] * len(columns), *([row.cells.get(name, "") for name in columns] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def document(rows: Sequence[Row], method: str) -> str:
    headings = dict.fromkeys(row.table for row in rows)
    sections = [f"## {heading}\n\n{table([row for row in rows if row.table == heading])}" for heading in headings]
    return "\n".join([*sections, f"## Method\n\n{method}"])


def cost_per_file(small: Row, large: Row, files: int, scale: int) -> Row:
    cells = {"Case": small.cells["Case"]}
    if small.files_per_s and large.files_per_s:
        cells[f"{files:,} files"] = f"{1e6 / small.files_per_s:,.1f} µs"
        cells[f"{files * scale:,} files"] = f"{1e6 / large.files_per_s:,.1f} µs"
        cells["Growth"] = f"{small.files_per_s / large.files_per_s:.2f}"
    return Row("Cost per file", {**cells, "Problems": large.cells.get("Problems", "")}, large.is_valid)


def version(*command: Argument) -> str:
    """Nothing for a program that the chosen cases did not need installed."""
    try:
        return programs.run(*command).splitlines()[0]
    except FAILURES:
        return ""


def method(rig: Rig) -> str:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    filesystem = programs.run("findmnt", "--noheadings", "--output", "FSTYPE", "--target", rig.work).split()[-1]
    package = "import sys, importlib.metadata as packages; print(sys.argv[1], packages.version(sys.argv[1]))"
    versions = [version(rig.build.binary, "--version"), version(TORCH_PYTHON, "-c", package, "torch")]
    if rig.has_peers:
        versions += [version(programs.RCLONE, "--version"), version("bindfs", "--version")]
        versions += [version(TOOLS_PYTHON, "-c", package, "pfio")]
    lines = [
        (
            f"{len(os.sched_getaffinity(0))} cores of {processor[1] if processor else platform.machine()}, "
            f"{memory:.0f} GiB, {filesystem}, Linux {platform.release()}; {', '.join(filter(None, versions))}."
        ),
        f"Figures are medians of interleaved rounds. Small files are read by {READERS} readers in shuffled order.",
        (
            f"Speed: {rig.files:,} files of 20-200 KB or one of {rig.large_mebibytes} MiB, and a source that takes 2 ms a "
            "call, unless said. A first epoch includes the directory walk, for every contender."
        ),
        (
            "Cold reads: files of 2-30 KB, a source that takes 5 ms a call, and no walk, unless said. The bare source and "
            f"pfio keep one pace from start to end, and are measured for at most {SAMPLE_S} s."
        ),
        "Mounts are `--immutable`, and the source's client keeps names for 1 s, unless said.",
        "Gain is how many times better than the baseline warmfs is." if rig.baseline else "",
        f"Every warmfs mount also had `{' '.join(rig.extra_flags)}`." if rig.extra_flags else "",
    ]
    return "".join(f"- {line}\n" for line in lines if line)
