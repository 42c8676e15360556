"""The benchmark's files: seeded, incompressible, and made only once in a work directory."""

import os
import random
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from .session import say

MIB = 1 << 20
FILES_PER_DIRECTORY = 100
EMPTY_FILES_PER_DIRECTORY = 1000

# warmfs stores only files that have been left alone for two seconds.
SETTLING_S = 2.2


@dataclass(frozen=True)
class Dataset:
    root: Path
    files: int
    size: int


def generated(root: Path, fill: Callable[[], None]) -> None:
    marker = root.with_name(root.name + ".complete")
    if not (marker.exists() and root.exists()):
        say(f"generating {root}")
        marker.unlink(missing_ok=True)
        shutil.rmtree(root, ignore_errors=True)
        root.mkdir(parents=True)
        fill()
        os.sync()
        time.sleep(SETTLING_S)
        marker.touch()


def small_files(work: Path, count: int) -> Dataset:
    """Files of 20 to 200 KB."""
    root = work / f"small-{count}"
    seeded = random.Random(count)
    sizes = [seeded.randint(20_000, 200_000) for _ in range(count)]

    def fill() -> None:
        for index, size in enumerate(sizes):
            directory = root / f"d{index // FILES_PER_DIRECTORY:04}"
            directory.mkdir(exist_ok=True)
            (directory / f"f{index:07}.bin").write_bytes(seeded.randbytes(size))

    generated(root, fill)
    return Dataset(root, count, sum(sizes))


def large_file(work: Path, mebibytes: int) -> Dataset:
    """One file, named `large.bin`."""
    root = work / f"large-{mebibytes}"

    def fill() -> None:
        seeded = random.Random(mebibytes)
        with (root / "large.bin").open("wb") as file:
            file.writelines(seeded.randbytes(MIB) for _ in range(mebibytes))

    generated(root, fill)
    return Dataset(root, 1, mebibytes * MIB)


def empty_files(work: Path, tenth: int) -> tuple[Dataset, Dataset]:
    """A tree of `tenth` files, and a tree of ten such."""
    root = work / f"empty-{10 * tenth}"

    def fill() -> None:
        for part in range(10):
            for start in range(0, tenth, EMPTY_FILES_PER_DIRECTORY):
                directory = root / f"part{part}" / f"d{start:07}"
                directory.mkdir(parents=True)
                for index in range(start, min(tenth, start + EMPTY_FILES_PER_DIRECTORY)):
                    os.mknod(f"{directory}/n{part}_{index:09}.jpg", 0o644)

    generated(root, fill)
    return Dataset(root / "part0", tenth, 0), Dataset(root, 10 * tenth, 0)
