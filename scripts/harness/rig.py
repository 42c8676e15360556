"""What the benchmark's cases are built from: the workloads, the state of the caches, and the contenders' mounts.

Every contender of a case gets the same workload. Mounting and starting programs are never timed. The directory walk
is timed in `first_epoch`, as a new job must make it and as a mount may do much of its work there, and nowhere else.
"""

import contextlib
import json
import mmap
import os
import shutil
import statistics
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import data, programs
from .data import MIB, Dataset
from .programs import Argument, SlowSource, Warmfs
from .session import HarnessError, scratch_directory

READERS = 8
FILLING_READERS = 64

# At 10 ms a call the bare source needs most of a minute for the large file, at a steady rate.
STREAM_LIMIT_S = 3


@dataclass
class Rig:
    binary: Path
    slowfs: Path
    # An interpreter with pfio, or None to leave the peers out.
    peer_python: Path | None
    work: Path
    scratch: Path
    files: int
    large_mebibytes: int
    extra_flags: list[str]
    # Ways in which the current case did not measure what it says.
    doubts: list[str] = field(default_factory=list)
    # Lines about the latest measurement, for whoever is tuning.
    details: list[str] = field(default_factory=list)
    # The latest first epoch's rate had its walk been free, which flatters those who walk slowly.
    rate_without_walk: float | None = None
    filled_caches: dict[tuple[str, Dataset], Path] = field(default_factory=dict)

    def small_files(self) -> Dataset:
        return data.small_files(self.work, self.files)

    def large_file(self) -> Dataset:
        return data.large_file(self.work, self.large_mebibytes)

    def source(self, dataset: Dataset, delay: str = "2ms", keeps: str = "1s") -> AbstractContextManager[SlowSource]:
        # Always at one path, since both caches know a source by it.
        return programs.slow_source(self.slowfs, dataset.root, self.scratch / "source", delay, keeps)

    @contextlib.contextmanager
    def cold_source(self, dataset: Dataset, delay: str = "2ms", keeps: str = "1s") -> Iterator[SlowSource]:
        """The client has cached nothing, while the "server" has all in RAM: its delay is its whole cost."""
        self.bench(dataset.root)
        os.sync()
        touch_free_memory()
        with self.source(dataset, delay, keeps) as source:
            yield source
            self.details.append(" ".join(f"{call}={count}" for call, count in source.take_counts().items() if count))

    def warmfs(self, source: Path, cache: Path, *flags: Argument) -> AbstractContextManager[Warmfs]:
        return programs.warmfs(self.binary, source, self.scratch / "warmfs", cache, *flags, *self.extra_flags)

    def rclone(self, source: Path, cache: Path) -> AbstractContextManager[Path]:
        return programs.rclone(source, self.scratch / "rclone", cache)

    def bindfs(self, source: Path) -> AbstractContextManager[Path]:
        return programs.bindfs(source, self.scratch / "bindfs")

    def empty_directory(self) -> AbstractContextManager[Path]:
        return scratch_directory(self.scratch)

    def filled_cache(self, contender: str, dataset: Dataset) -> Path:
        """A cache directory of warmfs or rclone that holds all of `dataset`. No source may be mounted."""
        if (contender, dataset) not in self.filled_caches:
            cache = self.scratch / f"{contender}-{dataset.root.name}"
            with self.source(dataset, "0s") as source:
                if contender == "rclone":
                    with self.rclone(source.path, cache) as path:
                        self.bench(path)
                else:
                    with self.warmfs(source.path, cache, "--immutable") as mount:
                        self.bench(mount.path)
            self.filled_caches[contender, dataset] = cache
        return self.filled_caches[contender, dataset]

    def drop_caches(self, *, names_too: bool = True) -> None:
        """Drops the whole machine's page cache, except the programs, whose page faults are not under test."""
        os.sync()
        Path("/proc/sys/vm/drop_caches").write_text("3" if names_too else "1")
        for program in (self.binary, self.slowfs, self.peer_python and shutil.which("rclone")):
            if program:
                Path(program).read_bytes()
        touch_free_memory()

    def bench(self, path: Path, *, epochs: int = 1, readers: int = READERS) -> Any:
        """The reader of small files is `warmfs bench`: Python's threads cannot keep up with a warm file."""
        return json.loads(programs.run(self.binary, "bench", path, "--json", "--epochs", epochs, "--workers", readers))

    def first_epoch(self, path: Path, dataset: Dataset) -> float:
        """Files per second of a directory walk and one shuffled pass, together."""
        report = self.bench(path)
        return self.first_epoch_rate(dataset, report["bytes"], report["build_time_s"], report["total_time_s"])

    def first_epoch_rate(self, dataset: Dataset, size: int, walk_s: float, epoch_s: float) -> float:
        require_size(size, dataset.size)
        self.details.append(f"walk {walk_s:.3f}s, epoch {epoch_s:.3f}s")
        self.rate_without_walk = dataset.files / epoch_s
        return dataset.files / (walk_s + epoch_s)

    def later_epoch(self, path: Path, dataset: Dataset) -> float:
        """Files per second of one shuffled pass, without the walk."""
        report = self.bench(path)
        require_size(report["bytes"], dataset.size)
        return float(report["files_per_s"])

    def warm_together(self, dataset: Dataset, mount: Path) -> None:
        """Loads each file's two copies in turn. Whichever is loaded whole first gets the more scattered pages."""
        self.drop_caches(names_too=False)
        for path in dataset.root.glob("*/*"):
            path.read_bytes()
            (mount / path.relative_to(dataset.root)).read_bytes()

    def warm_epochs(self, path: Path, dataset: Dataset, count: int) -> float:
        """Files per second of the median pass, after one that warms. The walk is not in it."""
        epochs = self.bench(path, epochs=1 + count)["epochs"][1:]
        for epoch in epochs:
            require_size(epoch["bytes"], dataset.size)
        # A kernel may drop a few idle pages with memory to spare, and the median pass is not one of those.
        reread = [epoch for epoch in epochs if any(tier["hits"] for tier in epoch.get("tiers", {}).values())]
        self.expect(len(reread) < len(epochs) / 2, "most warm epochs were not served by the page cache")
        return float(statistics.median(epoch["files_per_s"] for epoch in epochs))

    def stream(self, directory: Path, dataset: Dataset) -> tuple[float, int]:
        """MB per second and bytes of reading the large file in order: all of it, or for `STREAM_LIMIT_S`."""
        buffer, size = bytearray(MIB), 0
        start = time.monotonic()
        with (directory / "large.bin").open("rb", buffering=0) as file:
            while time.monotonic() - start < STREAM_LIMIT_S:
                if not (length := file.readinto(buffer)):
                    require_size(size, dataset.size)
                    break
                size += length
            return size / 1e6 / (time.monotonic() - start), size

    def write(self, directory: Path, backing: Path) -> float:
        """MB per second of writing a large file in order and closing it, without fsync."""
        block = os.urandom(MIB)
        os.sync()
        touch_free_memory()
        start = time.monotonic()
        with (directory / "written.bin").open("wb", buffering=0) as file:
            for _ in range(self.large_mebibytes):
                file.write(block)
        seconds = time.monotonic() - start
        require_size((backing / "written.bin").stat().st_size, self.large_mebibytes * MIB)
        return self.large_mebibytes * MIB / 1e6 / seconds

    def expect(self, is_true: bool, doubt: str) -> None:
        if not is_true and doubt not in self.doubts:
            self.doubts.append(doubt)

    def expect_served(self, mount: Warmfs, tier: str, size: int, since: Mapping[str, int] | None = None) -> None:
        """`size` bytes came from `tier`, and none from a slower one."""
        served = {name: total - (since or {}).get(name, 0) for name, total in mount.bytes_by_tier().items()}
        self.details.append(", ".join(f"{name} {total / 1e6:.0f} MB" for name, total in served.items() if total))
        self.expect(served[tier] >= size, f"the {tier} tier served {served[tier]:,} of {size:,} bytes")
        self.expect(tier == "source" or not served["source"], "warmfs read from the source")

    def expect_unread(self, source: SlowSource, contender: str) -> None:
        self.expect(not source.take_counts()["bytes_read"], f"{contender} read from the source")


def touch_free_memory() -> None:
    """A hypervisor takes idle pages away, and getting them back would cost whichever contender came next."""
    mmap.mmap(-1, 1536 * MIB, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()


def require_size(size: int, expected: int) -> None:
    if size != expected:
        raise HarnessError(f"got {size:,} bytes where there are {expected:,}")
