"""What the benchmark's cases are built from: the workloads, the state of the caches, and the contenders' mounts.

Every contender of a case gets the same workload. Mounting and starting programs are never timed. The directory walk
is timed in `first_epoch`, as a new job must make it and as a mount may do much of its work there, and nowhere else.
"""

import contextlib
import json
import mmap
import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from . import data, programs
from .data import LARGE_NAME, MIB, Dataset
from .programs import Argument, SlowSource, Warmfs
from .session import JOBS, TOOLS_PYTHON, HarnessError, scratch_directory

READERS = 8
FILLING_READERS = 64

# How long a contender is measured whose pace is steady. At 10 ms a call, the bare source needs minutes for some data.
SAMPLE_S = 2

SMALL_FILES = 2000
LARGE_MEBIBYTES = 512

TIERS = ("memory", "disk", "http", "source")

# A name, an offset and a length, which is 0 for the whole file.
Piece = tuple[str, int, int]


@dataclass(frozen=True)
class Build:
    name: str
    binary: Path


@dataclass
class Trial:
    """What one measurement found besides its figure."""

    # Ways in which it did not measure what it says.
    doubts: list[str] = field(default_factory=list)
    # For the table, each by the template that shows it.
    counts: dict[str, float] = field(default_factory=dict)
    # For whoever is tuning.
    details: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Reading:
    pieces: int
    size: int
    seconds: float


@dataclass
class Rig:
    build: Build
    baseline: Build | None
    slowfs: Path
    has_peers: bool
    work: Path
    scratch: Path
    # It seals what each build stores on a server, as it does by default.
    secret: Path
    shrink: int
    extra_flags: list[str]
    trial: Trial = field(default_factory=Trial)
    filled_caches: dict[tuple[str, Dataset], Path] = field(default_factory=dict)

    def builds(self) -> list[Build]:
        return [self.build, self.baseline] if self.baseline else [self.build]

    def each_build(self, measure: Callable[[Build], float]) -> dict[str, Callable[[], float]]:
        return {build.name: partial(measure, build) for build in self.builds()}

    def shrunk(self, count: int) -> int:
        return max(1, count // self.shrink)

    def small_files(self) -> Dataset:
        return data.small_files(self.work, self.shrunk(SMALL_FILES))

    def tiny_files(self, count: int, directories: int) -> Dataset:
        return data.tiny_files(self.work, self.shrunk(count), self.shrunk(directories))

    def large_mebibytes(self) -> int:
        return max(2, self.shrunk(LARGE_MEBIBYTES))

    def large_file(self) -> Dataset:
        return data.large_file(self.work, self.large_mebibytes())

    def source(
        self, dataset: Dataset, delay: str = "2ms", bandwidth: str | None = None
    ) -> AbstractContextManager[SlowSource]:
        # Always at one path, since both caches know a source by it.
        return programs.slow_source(self.slowfs, dataset.root, self.scratch / "source", delay, bandwidth)

    def load(self, dataset: Dataset) -> None:
        """Puts all of it in RAM, and readies the machine for a measurement."""
        if dataset.size:
            self.bench(dataset.root)
        os.sync()
        touch_free_memory(2 * dataset.size)

    @contextlib.contextmanager
    def cold_source(self, dataset: Dataset, delay: str = "2ms", bandwidth: str | None = None) -> Iterator[SlowSource]:
        """The client has cached nothing, while the "server" has all in RAM: its delay is its whole cost."""
        self.load(dataset)
        with self.source(dataset, delay, bandwidth) as source:
            yield source
            self.trial.details.append(" ".join(f"{call}={count}" for call, count in source.counts().items() if count))

    def warmfs(
        self, build: Build, source: Path, cache: Path, *flags: Argument, at: Path | None = None
    ) -> AbstractContextManager[Warmfs]:
        mountpoint = at or self.scratch / build.name
        return programs.warmfs(build.binary, source, mountpoint, cache, *flags, *self.extra_flags)

    @contextlib.contextmanager
    def new_machine(self, build: Build, source: Path, *flags: Argument, at: Path | None = None) -> Iterator[Warmfs]:
        """An immutable mount that has cached nothing."""
        with self.empty_directory() as cache, self.warmfs(build, source, cache, "--immutable", *flags, at=at) as mount:
            yield mount

    def launcher(self, build: Build, directory: Path, cache: Path, *flags: Argument) -> list[Argument]:
        """What stands before a command that runs with `directory` cached."""
        return [build.binary, "run", "--quiet", f"--cache-dir={cache}", *flags, *self.extra_flags, directory, "--"]

    def remote_flags(self, url: str) -> list[str]:
        return [f"--remote={url}", f"--secret-file={self.secret}"]

    def rclone(self, source: Path, cache: Path) -> AbstractContextManager[Path]:
        return programs.rclone(source, self.scratch / "rclone", cache)

    def empty_directory(self) -> AbstractContextManager[Path]:
        return scratch_directory(self.scratch)

    def filled_cache(self, build: Build, dataset: Dataset) -> Path:
        """A cache directory that holds all of `dataset`. No source may be mounted."""
        if (build.name, dataset) not in self.filled_caches:
            cache = self.scratch / f"{build.name}-{dataset.root.name}"
            with self.source(dataset, "0s") as source, self.warmfs(build, source.path, cache, "--immutable") as mount:
                mount.prefetch()
            self.filled_caches[build.name, dataset] = cache
        return self.filled_caches[build.name, dataset]

    def read_together(
        self,
        machines: Mapping[Path, Sequence[Piece]],
        *,
        readers: int = READERS,
        limit_s: float | None = None,
        mapped: bool = False,
        pfio: str | None = None,
    ) -> list[Reading]:
        """Reads pieces below each directory, all at once and with no walk. See jobs/reader.py."""
        listed = [{"root": str(root), "pieces": pieces} for root, pieces in machines.items()]
        plan = self.scratch / "plan.json"
        options = {"readers": readers, "limit_s": limit_s, "mapped": mapped, "pfio": pfio}
        plan.write_text(json.dumps({"machines": listed, **options}))
        output = programs.run(TOOLS_PYTHON if pfio else sys.executable, JOBS / "reader.py", plan)
        return [Reading(**reading) for reading in json.loads(output)]

    def read_files(
        self,
        path: Path,
        dataset: Dataset,
        *,
        readers: int = READERS,
        limit_s: float | None = None,
        pfio: str | None = None,
    ) -> Reading:
        """One shuffled pass, with no walk."""
        names = dataset.shuffled()
        [reading] = self.read_together({path: whole(names)}, readers=readers, limit_s=limit_s, pfio=pfio)
        if reading.pieces == len(names):
            require_size(reading.size, sum(dataset.sizes[name] for name in names))
        return reading

    def drop_caches(self, *, names_too: bool = True) -> None:
        """Drops the whole machine's page cache, except the programs, whose page faults are not under test."""
        os.sync()
        Path("/proc/sys/vm/drop_caches").write_text("3" if names_too else "1")
        for program in (*(build.binary for build in self.builds()), self.slowfs, programs.RCLONE):
            if program.exists():
                program.read_bytes()
        touch_free_memory(256 * MIB)

    def bench(self, path: Path, *, epochs: int = 1, readers: int = READERS) -> Any:
        """The reader of small files is `warmfs bench`: Python's threads cannot keep up with a warm file."""
        flags: list[Argument] = ["--json", "--epochs", epochs, "--workers", readers]
        return json.loads(programs.run(self.build.binary, "bench", path, *flags))

    def first_epoch(self, path: Path, dataset: Dataset) -> float:
        """Files per second of a directory walk and one shuffled pass, together."""
        report = self.bench(path)
        require_size(report["bytes"], dataset.size)
        walk_s, epoch_s = float(report["build_time_s"]), float(report["total_time_s"])
        self.trial.details.append(f"walk {walk_s:.3f}s, epoch {epoch_s:.3f}s")
        return dataset.files / (walk_s + epoch_s)

    def warm_together(self, dataset: Dataset, mounts: Sequence[Path]) -> None:
        """Loads each file's copies together, in a shuffled order, since the order decides who gets scattered pages."""
        self.drop_caches(names_too=False)
        roots, order = [dataset.root, *mounts], random.Random(0)
        for name in dataset.sizes:
            order.shuffle(roots)
            for root in roots:
                (root / name).read_bytes()

    def warm_epochs(self, path: Path, dataset: Dataset, count: int) -> float:
        """Files per second of the median pass, after one that warms. The walk is not in it."""
        epochs = self.bench(path, epochs=1 + count)["epochs"][1:]
        for epoch in epochs:
            require_size(epoch["bytes"], dataset.size)
        # A kernel may drop a few idle pages with memory to spare, and the median pass is not one of those.
        reread = [epoch for epoch in epochs if any(tier["hits"] for tier in epoch.get("tiers", {}).values())]
        self.expect(len(reread) < len(epochs) / 2, "most warm epochs were not served by the page cache")
        return float(statistics.median(epoch["files_per_s"] for epoch in epochs))

    def stream(self, directory: Path, dataset: Dataset) -> float:
        """MB per second of reading the large file in order: all of it, or for `SAMPLE_S`."""
        buffer, size = bytearray(MIB), 0
        start = time.monotonic()
        with (directory / LARGE_NAME).open("rb", buffering=0) as file:
            while time.monotonic() - start < SAMPLE_S:
                if not (length := file.readinto(buffer)):
                    require_size(size, dataset.size)
                    break
                size += length
            return size / 1e6 / (time.monotonic() - start)

    def write(self, directory: Path, backing: Path) -> float:
        """MB per second of writing a large file in order and closing it, without fsync."""
        block = os.urandom(MIB)
        os.sync()
        touch_free_memory()
        start = time.monotonic()
        with (directory / "written.bin").open("wb", buffering=0) as file:
            for _ in range(self.large_mebibytes()):
                file.write(block)
        seconds = time.monotonic() - start
        require_size((backing / "written.bin").stat().st_size, self.large_mebibytes() * MIB)
        return self.large_mebibytes() * MIB / 1e6 / seconds

    def expect(self, is_true: bool, doubt: str) -> None:
        if not is_true:
            self.trial.doubts.append(doubt)

    def expect_served(self, mount: Warmfs, tier: str, size: int) -> None:
        """`size` bytes came from `tier`, and none from a slower one. What was read ahead counts where it came from."""
        served = mount.bytes_by_tier()
        self.trial.details.append(", ".join(f"{name} {total / 1e6:.0f} MB" for name, total in served.items() if total))
        self.expect(served[tier] >= size, f"the {tier} tier served {served[tier]:,} of {size:,} bytes")
        for slower in TIERS[TIERS.index(tier) + 1 :]:
            self.expect(not served[slower], f"the {slower} tier served {served[slower]:,} bytes")

    def expect_unread(self, source: SlowSource) -> None:
        self.expect(not source.counts()["bytes_read"], "it read from the source")


def whole(names: Sequence[str]) -> list[Piece]:
    return [(name, 0, 0) for name in names]


def drop_pages(root: Path) -> None:
    """Drops the files below `root` from the page cache."""
    os.sync()
    for path in root.rglob("*"):
        if path.is_file():
            with path.open("rb", buffering=0) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def touch_free_memory(size: int = 1024 * MIB) -> None:
    """A hypervisor takes idle pages away, and getting them back would cost whichever contender came next."""
    mmap.mmap(-1, min(128 * MIB + size, 1024 * MIB), flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()


def require_size(size: int, expected: int) -> None:
    if size != expected:
        raise HarnessError(f"got {size:,} bytes where there are {expected:,}")
