"""The benchmark's results as Markdown."""

import os
import platform
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from . import programs
from .cases import WARMFS, Comparison
from .memory import TARGET_BYTES_PER_FILE, Footprint
from .rig import READERS, STREAM_LIMIT_S, Rig


@dataclass
class Result:
    comparison: Comparison
    files: int
    medians: dict[str, float]
    medians_without_walk: dict[str, float]
    doubts: list[str]

    def ratio(self, name: str) -> str:
        reference = self.comparison.reference
        both = (self.medians, self.medians_without_walk)
        ratios = [rates[name] / rates[reference] for rates in both if name in rates and reference in rates]
        return " ".join(form.format(ratio) for form, ratio in zip(("{:.2f}", "({:.2f})"), ratios, strict=False))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def verdict(is_met: bool) -> str:
    return "met" if is_met else "**missed**"


def ratios(results: list[Result]) -> str:
    rows = []
    for result in results:
        case, medians = result.comparison, result.medians
        reference = medians.get(case.reference)
        others = [name for name in medians if name not in case.targets and name != case.reference]
        for name, target in case.targets.items():
            goal = f"{target:g}" if target else "none"
            if result.doubts:
                goal += f", **not valid**: {'; '.join(result.doubts)}"
            elif target and reference:
                goal += f", {verdict(medians[name] / reference >= target)}"
            rows.append(
                [
                    case.title if name == WARMFS else f"{case.title}, {name}",
                    f"{medians[name]:,.0f} {case.unit}",
                    f"{case.reference}, {reference:,.0f}" if reference else f"{case.reference}, left out",
                    result.ratio(name),
                    goal,
                    ", ".join(f"{other} {result.ratio(other)}" for other in others if reference),
                ]
            )
    return table(["Case", "warmfs", "Against", "Ratio", "Target", "Others' ratios"], rows)


def scaling(pairs: list[tuple[Result, Result]]) -> str:
    def row(small: Result, large: Result) -> list[str]:
        before, after = (1e6 / result.medians[WARMFS] for result in (small, large))
        doubts = "".join(f", **not valid**: {doubt}" for doubt in large.doubts)
        return [small.comparison.title, f"{before:,.1f} µs", f"{after:,.1f} µs", f"{after / before:.2f}{doubts}"]

    sizes = [f"{result.files:,} files" for result in pairs[0]]
    return table(["Time per file", *sizes, "Growth"], (row(*pair) for pair in pairs))


def footprints(pairs: list[tuple[Footprint, Footprint]]) -> str:
    rows = []
    for tenth, whole in pairs:
        growth = f"{whole.size / max(1, tenth.size):.1f} times the memory, {whole.seconds / tenth.seconds:.1f} the time"
        target = f"{TARGET_BYTES_PER_FILE} bytes, {verdict(whole.size / whole.files <= TARGET_BYTES_PER_FILE)}"
        for measured, ending in ((tenth, ["", ""]), (whole, [growth, target])):
            figures = [f"{measured.size / measured.files:,.0f} bytes", f"{measured.seconds:.1f} s"]
            rows.append([f"{measured.files:,} files, {measured.kind}", *figures, *ending])
    return table(["Stat of", "Daemon memory per file", "Time", "Growth", "Target"], rows)


def method(rig: Rig, rounds: int) -> str:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    filesystem = programs.run("findmnt", "--noheadings", "--output", "FSTYPE", "--target", rig.work).split()[-1]
    versions = [programs.run(rig.binary, "--version")]
    if rig.peer_python:
        versions += [programs.run("rclone", "--version"), programs.run("bindfs", "--version")]
        versions += [programs.run(rig.peer_python, "-c", "import pfio; print('pfio', pfio.__version__)")]
    flags = f" Every warmfs mount also had `{' '.join(rig.extra_flags)}`." if rig.extra_flags else ""
    return (
        f"{len(os.sched_getaffinity(0))} cores of {processor[1] if processor else platform.machine()}, "
        f"{memory:.0f} GiB, {filesystem}, Linux {platform.release()}; "
        f"{', '.join(version.splitlines()[0] for version in versions)}.\n"
        f"Rates are medians of {rounds} interleaved rounds: {rig.files:,} files of 20-200 KB read by {READERS} threads "
        f"in shuffled order, or one file of {rig.large_mebibytes} MiB read for at most {STREAM_LIMIT_S} s.\n"
        f"The source takes 2 ms a call, and its client keeps names for 1 s, unless said.{flags}\n"
        "A first epoch includes the directory walk, for every contender; ratios in parentheses leave it out.\n"
    )
