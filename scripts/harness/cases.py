"""The cases that compare rates. Mounts are `--immutable` unless a title says live."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from . import programs
from .data import Dataset
from .rig import FILLING_READERS, READERS, Rig, touch_free_memory

WARMFS = "warmfs"
LOCAL = "local disk"
BARE = "bare source"
PEERS = {"rclone", "bindfs", "pfio"}

# A warm epoch is over in tens of milliseconds, except through rclone.
WARM_EPOCHS = 15
WARM_EPOCHS_OF_RCLONE = 2


@dataclass
class Comparison:
    title: str
    unit: str
    # Each makes one measurement, from whatever state the others have left.
    contenders: dict[str, Callable[[], float]]
    reference: str
    # The least ratio to the reference for each contender that gets a row, if it has a target.
    targets: dict[str, float | None]


@contextlib.contextmanager
def warm(rig: Rig, *, is_live: bool) -> Iterator[Comparison]:
    dataset = rig.small_files()
    has_rclone = rig.peer_python and not is_live
    cache = rig.filled_cache(WARMFS, dataset)
    rclone_cache = rig.filled_cache("rclone", dataset) if has_rclone else None
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(rig.source(dataset))
        mount = stack.enter_context(rig.warmfs(source.path, cache, "--ttl=1h" if is_live else "--immutable"))
        rig.bench(mount.path, readers=FILLING_READERS)

        def measure(path: Path) -> float:
            rig.warm_together(dataset, mount.path)
            return rig.warm_epochs(path, dataset, WARM_EPOCHS)

        contenders: dict[str, Callable[[], float]] = {
            WARMFS: partial(measure, mount.path),
            LOCAL: partial(measure, dataset.root),
        }
        if rclone_cache:
            path = stack.enter_context(rig.rclone(source.path, rclone_cache))
            contenders["rclone"] = partial(rig.warm_epochs, path, dataset, WARM_EPOCHS_OF_RCLONE)
        title = "Warm epoch, in RAM, live mount with `--ttl 1h`" if is_live else "Warm epoch, in RAM"
        yield Comparison(title, "files/s", contenders, LOCAL, {WARMFS: 0.35 if is_live else 0.95})
        rig.expect_unread(source, "a warm mount")


def cold_epoch(rig: Rig, dataset: Dataset, path: Path) -> float:
    rig.drop_caches()
    return rig.first_epoch(path, dataset)


@contextlib.contextmanager
def disk(rig: Rig) -> Iterator[Comparison]:
    dataset = rig.small_files()
    read = partial(cold_epoch, rig, dataset)

    def warmfs() -> float:
        cache = rig.filled_cache(WARMFS, dataset)
        with rig.source(dataset) as source, rig.warmfs(source.path, cache, "--immutable") as mount:
            rate = read(mount.path)
            rig.expect_served(mount, "disk", dataset.size)
            return rate

    rclone = partial(cached_rclone, rig, dataset, read)
    contenders: dict[str, Callable[[], float]] = {WARMFS: warmfs, LOCAL: partial(read, dataset.root), "rclone": rclone}
    yield Comparison("Remount, disk tier, kernel caches dropped", "files/s", contenders, LOCAL, {WARMFS: 0.65})


def cached_rclone(rig: Rig, dataset: Dataset, read: Callable[[Path], float]) -> float:
    cache = rig.filled_cache("rclone", dataset)
    with rig.source(dataset) as source, rig.rclone(source.path, cache) as path:
        rate = read(path)
        rig.expect_unread(source, "rclone")
        return rate


def first_readers(
    rig: Rig, dataset: Dataset, delay: str, read: Callable[[Path], tuple[float, int]], keeps: str = "1s"
) -> dict[str, Callable[[], float]]:
    """Contenders that start with nothing cached. `read` gives a rate, and the bytes that it read."""

    def warmfs() -> float:
        with (
            rig.empty_directory() as cache,
            rig.cold_source(dataset, delay, keeps) as source,
            rig.warmfs(source.path, cache, "--immutable") as mount,
        ):
            rate, size = read(mount.path)
            rig.expect_served(mount, "source", size)
            return rate

    def bare() -> float:
        with rig.cold_source(dataset, delay, keeps) as source:
            return read(source.path)[0]

    def rclone() -> float:
        with (
            rig.empty_directory() as cache,
            rig.cold_source(dataset, delay, keeps) as source,
            rig.rclone(source.path, cache) as path,
        ):
            return read(path)[0]

    return {WARMFS: warmfs, BARE: bare, "rclone": rclone}


@contextlib.contextmanager
def first(rig: Rig, *, keeps: str) -> Iterator[Comparison]:
    dataset = rig.small_files()
    contenders = first_readers(rig, dataset, "2ms", lambda path: (rig.first_epoch(path, dataset), dataset.size), keeps)
    title = f"First epoch, everything cold, the source's client keeps names for {keeps}"
    yield Comparison(title, "files/s", contenders, BARE, {WARMFS: 1.2})


@contextlib.contextmanager
def http(rig: Rig) -> Iterator[Comparison]:
    dataset = rig.small_files()
    with rig.empty_directory() as home, programs.nginx(home) as url:
        flags = ("--immutable", "--disk-size=0", f"--remote={url}/warmfs")

        def read_with_pfio(source: Path) -> float:
            reader = Path(__file__).with_name("pfio_reader.py")
            result = json.loads(programs.run(str(rig.peer_python), reader, f"{url}/pfio", source, READERS))
            return rig.first_epoch_rate(dataset, result["bytes"], result["walk_s"], result["epoch_s"])

        def warmfs() -> float:
            rig.bench(home / "store" / "warmfs")
            touch_free_memory()
            with rig.source(dataset) as source, rig.warmfs(source.path, home / "cache", *flags) as mount:
                rate = rig.first_epoch(mount.path, dataset)
                rig.expect_served(mount, "http", dataset.size)
                return rate

        def pfio() -> float:
            rig.bench(home / "store" / "pfio")
            touch_free_memory()
            with rig.source(dataset) as source:
                rate = read_with_pfio(source.path)
                rig.expect_unread(source, "pfio")
                return rate

        with rig.cold_source(dataset, "0s") as source:
            with rig.warmfs(source.path, home / "cache", *flags) as mount:
                # One reader is slow enough that no PUT is dropped.
                rig.bench(mount.path, readers=1)
            if rig.peer_python:
                read_with_pfio(source.path)
        title = "New node, warm nginx, `--disk-size 0`"
        yield Comparison(title, "files/s", {WARMFS: warmfs, "pfio": pfio}, "pfio", {WARMFS: 1.0})


@contextlib.contextmanager
def large_first(rig: Rig) -> Iterator[Comparison]:
    dataset = rig.large_file()
    contenders = first_readers(rig, dataset, "10ms", lambda path: rig.stream(path, dataset))
    yield Comparison("Large file, first read, 10 ms source", "MB/s", contenders, BARE, {WARMFS: 3.0})


@contextlib.contextmanager
def large_disk(rig: Rig) -> Iterator[Comparison]:
    dataset = rig.large_file()

    def read(path: Path) -> float:
        rig.drop_caches()
        return rig.stream(path, dataset)[0]

    def warmfs(*flags: str) -> float:
        cache = rig.filled_cache(WARMFS, dataset)
        with rig.source(dataset) as source, rig.warmfs(source.path, cache, "--immutable", *flags) as mount:
            rig.drop_caches()
            rate, size = rig.stream(mount.path, dataset)
            rig.expect_served(mount, "disk", 0 if flags else size)
            rig.expect(not flags or "fs:read" not in mount.stats()["operations"], "reads did not pass through")
            return rate

    contenders: dict[str, Callable[[], float]] = {
        WARMFS: warmfs,
        "`--passthrough`": partial(warmfs, "--passthrough"),
        LOCAL: partial(read, dataset.root),
        "rclone": partial(cached_rclone, rig, dataset, read),
    }
    title = "Large file from the disk tier, cold"
    yield Comparison(title, "MB/s", contenders, LOCAL, {WARMFS: 0.4, "`--passthrough`": 0.75})


@contextlib.contextmanager
def trace(rig: Rig) -> Iterator[Comparison]:
    dataset = rig.small_files()
    cache = rig.filled_cache(WARMFS, dataset)

    def epoch(*flags: str) -> float:
        with (
            rig.source(dataset) as source,
            rig.warmfs(source.path, cache, "--ttl=1h", "--memory-size=0", *flags) as mount,
        ):
            # Names stay cached, or the source's delay would hide the cost of tracing.
            rig.bench(mount.path, readers=FILLING_READERS)
            rig.drop_caches(names_too=False)
            before = mount.bytes_by_tier()
            rate = rig.later_epoch(mount.path, dataset)
            rig.expect_served(mount, "disk", dataset.size, since=before)
            return rate

    def traced() -> float:
        with rig.empty_directory() as directory:
            rate = epoch(f"--trace={directory / 'trace.json'}")
            report = json.loads(programs.run(rig.binary, "report", directory / "trace.json", "--json"))
        rig.expect(report["dropped_events"] == 0, "the trace dropped events")
        rig.expect(report["operations"]["fs:read"]["count"] >= 2 * dataset.files, "the trace lacks reads")
        return rate

    title = "Tracing on, live mount, disk-tier epoch"
    yield Comparison(title, "files/s", {WARMFS: traced, "untraced": epoch}, "untraced", {WARMFS: 0.9})


@contextlib.contextmanager
def write(rig: Rig) -> Iterator[Comparison]:
    def warmfs() -> float:
        with rig.empty_directory() as backing, rig.empty_directory() as cache, rig.warmfs(backing, cache) as mount:
            return rig.write(mount.path, backing)

    def bindfs() -> float:
        with rig.empty_directory() as backing, rig.bindfs(backing) as path:
            return rig.write(path, backing)

    def local() -> float:
        with rig.empty_directory() as backing:
            return rig.write(backing, backing)

    title = "Sequential write to a local disk, live mount"
    yield Comparison(title, "MB/s", {WARMFS: warmfs, "bindfs": bindfs, LOCAL: local}, "bindfs", {WARMFS: 0.9})


@contextlib.contextmanager
def fast_source(rig: Rig) -> Iterator[Comparison]:
    dataset = rig.small_files()
    read = partial(cold_epoch, rig, dataset)

    def warmfs() -> float:
        with rig.empty_directory() as cache, rig.warmfs(dataset.root, cache, "--immutable") as mount:
            rate = read(mount.path)
            rig.expect_served(mount, "source", dataset.size)
            return rate

    def bindfs() -> float:
        with rig.bindfs(dataset.root) as path:
            return read(path)

    contenders: dict[str, Callable[[], float]] = {WARMFS: warmfs, LOCAL: partial(read, dataset.root), "bindfs": bindfs}
    yield Comparison("First epoch, when the source is the local disk", "files/s", contenders, LOCAL, {WARMFS: None})


@contextlib.contextmanager
def prefetch(rig: Rig) -> Iterator[Comparison]:
    dataset = rig.small_files()

    def warmfs() -> float:
        with (
            rig.empty_directory() as cache,
            rig.cold_source(dataset) as source,
            rig.warmfs(source.path, cache, "--immutable") as mount,
        ):
            start = time.monotonic()
            programs.run(rig.binary, "prefetch", mount.path)
            seconds = time.monotonic() - start
            rig.expect_served(mount, "source", dataset.size)
            rig.expect(mount.stats()["tiers"]["disk"]["bytes_written"] >= dataset.size, "not all was stored")
            return dataset.files / seconds

    def bare() -> float:
        with rig.cold_source(dataset) as source:
            return rig.first_epoch(source.path, dataset)

    title = f"`prefetch`, against {READERS} plain readers"
    yield Comparison(title, "files/s", {WARMFS: warmfs, BARE: bare}, BARE, {WARMFS: 3.0})


CASES: dict[str, Callable[[Rig], contextlib.AbstractContextManager[Comparison]]] = {
    "warm": partial(warm, is_live=False),
    "live": partial(warm, is_live=True),
    "disk": disk,
    "first": partial(first, keeps="1s"),
    "first-kept": partial(first, keeps="60s"),
    "http": http,
    "large-first": large_first,
    "large-disk": large_disk,
    "trace": trace,
    "write": write,
    "fast-source": fast_source,
    "prefetch": prefetch,
}

SMALL_FILE_CASES = ["warm", "live", "disk", "first", "http", "trace", "fast-source", "prefetch"]
