"""The memory case: what the daemon holds, and how long it takes, for a stat of every file in a large local tree."""

import time
from dataclasses import dataclass
from pathlib import Path

from . import data, programs
from .data import Dataset
from .rig import Rig
from .session import HarnessError, say

TARGET_BYTES_PER_FILE = 400


@dataclass
class Footprint:
    kind: str
    files: int
    # Growth of the resident set, with the memory tier off.
    size: int
    seconds: float


def measure(rig: Rig, files: int) -> list[tuple[Footprint, Footprint]]:
    """For each kind of mount: a tenth of `files`, and all of them."""
    tenth, whole = data.empty_files(rig.work, max(1, files // 10))
    stat_all(whole.root, whole)
    return [(footprint(rig, kind, tenth), footprint(rig, kind, whole)) for kind in ("live", "immutable")]


def footprint(rig: Rig, kind: str, dataset: Dataset) -> Footprint:
    flags = ["--immutable"] if kind == "immutable" else []
    with rig.empty_directory() as cache, rig.warmfs(dataset.root, cache, "--memory-size=0", *flags) as mount:
        before = mount.daemon.resident_bytes()
        start = time.monotonic()
        stat_all(mount.path, dataset)
        seconds = time.monotonic() - start
        size = mount.daemon.resident_bytes() - before
    say(f"memory: {kind}, {dataset.files:,} files: {size / 1e6:.1f} MB in {seconds:.1f}s")
    return Footprint(kind, dataset.files, size, seconds)


def stat_all(path: Path, dataset: Dataset) -> None:
    # Only a stat tells a file's size.
    if programs.run("find", path, "-type", "f", "-printf", "%s") != "0" * dataset.files:
        raise HarnessError(f"{path} does not show {dataset.files:,} empty files")
