"""The benchmark's files: seeded, incompressible, and made only once in a work directory."""

import os
import random
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from . import programs
from .session import JOBS, TORCH_PYTHON, say

MIB = 1 << 20
FILES_PER_DIRECTORY = 100
EMPTY_FILES_PER_DIRECTORY = 1000
IMAGE_CLASSES = 40
LARGE_NAME = "large.bin"

# warmfs stores only files that have been left alone for two seconds.
SETTLING_S = 2.2


@dataclass(frozen=True)
class Dataset:
    root: Path
    files: int
    size: int
    # By name, relative to the root.
    sizes: dict[str, int] = field(default_factory=dict, compare=False, repr=False)

    def shuffled(self, seed: int = 0) -> list[str]:
        return random.Random(seed).sample(list(self.sizes), len(self.sizes))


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


def sized_files(work: Path, count: int, directories: int, smallest: int, largest: int) -> Dataset:
    root = work / f"files-{count}-in-{directories}-of-{smallest}-to-{largest}"
    seeded = random.Random(count)
    names = (f"d{index * directories // count:04}/f{index:07}.bin" for index in range(count))
    sizes = {name: seeded.randint(smallest, largest) for name in names}

    def fill() -> None:
        for directory in range(directories):
            (root / f"d{directory:04}").mkdir()
        for name, size in sizes.items():
            (root / name).write_bytes(seeded.randbytes(size))

    generated(root, fill)
    return Dataset(root, count, sum(sizes.values()), sizes)


def small_files(work: Path, count: int) -> Dataset:
    return sized_files(work, count, max(1, count // FILES_PER_DIRECTORY), 20_000, 200_000)


def tiny_files(work: Path, count: int, directories: int) -> Dataset:
    """So small that a source's latency is the limit, not the cores."""
    return sized_files(work, count, directories, 2_000, 30_000)


def large_file(work: Path, mebibytes: int, name: str = LARGE_NAME) -> Dataset:
    root = work / f"{name}-{mebibytes}"

    def fill() -> None:
        seeded = random.Random(mebibytes)
        with (root / name).open("wb") as file:
            file.writelines(seeded.randbytes(MIB) for _ in range(mebibytes))

    generated(root, fill)
    return Dataset(root, 1, mebibytes * MIB, {name: mebibytes * MIB})


def written_by(root: Path, command: Sequence[programs.Argument]) -> Dataset:
    """Whatever the command writes below `root`."""

    def fill() -> None:
        programs.run(*command)

    generated(root, fill)
    sizes = {str(path.relative_to(root)): path.stat().st_size for path in sorted(root.rglob("*")) if path.is_file()}
    return Dataset(root, len(sizes), sum(sizes.values()), sizes)


def images(work: Path, count: int) -> Dataset:
    """JPEG files, in a directory for each class."""
    root = work / f"images-{count}"
    return written_by(root, [TORCH_PYTHON, "-I", JOBS / "images.py", root, count, IMAGE_CLASSES])


def empty_files(work: Path, count: int) -> Dataset:
    root = work / f"empty-files-{count}"

    def fill() -> None:
        for start in range(0, count, EMPTY_FILES_PER_DIRECTORY):
            directory = root / f"d{start:07}"
            directory.mkdir()
            for index in range(start, min(count, start + EMPTY_FILES_PER_DIRECTORY)):
                os.mknod(f"{directory}/n_{index:09}.jpg", 0o644)

    generated(root, fill)
    return Dataset(root, count, 0)
