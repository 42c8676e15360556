"""The rate of each tier, and of writing. Mounts are `--immutable` unless a title says live."""

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from .. import programs, servers
from ..data import Dataset
from ..results import BARE, LOCAL, Aim, Comparison, Contenders, Row, compare
from ..rig import FILLING_READERS, READERS, SAMPLE_S, Build, Rig, touch_free_memory
from .case import Case

TABLE = "Speed"

# A warm epoch is over in tens of milliseconds, except through rclone.
WARM_EPOCHS = 15
WARM_EPOCHS_OF_RCLONE = 1


def warm(rig: Rig, dataset: Dataset, *, is_live: bool) -> Iterator[Row]:
    caches = {build: rig.filled_cache(build, dataset) for build in rig.builds()}
    rclone_cache = rig.filled_cache(None, dataset) if rig.has_peers and not is_live else None
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(rig.source(dataset))
        paths = {}
        for build, cache in caches.items():
            mount = rig.warmfs(build, source.path, cache, "--ttl=1h" if is_live else "--immutable")
            paths[build.name] = stack.enter_context(mount).path
            rig.bench(paths[build.name], readers=FILLING_READERS)

        def measure(path: Path) -> float:
            rig.warm_together(dataset, list(paths.values()))
            rate = rig.warm_epochs(path, dataset, WARM_EPOCHS)
            rig.expect_unread(source)
            return rate

        contenders = {name: partial(measure, path) for name, path in {**paths, LOCAL: dataset.root}.items()}
        if rclone_cache:
            path = stack.enter_context(rig.rclone(source.path, rclone_cache))
            contenders["rclone"] = partial(rig.warm_epochs, path, dataset, WARM_EPOCHS_OF_RCLONE)
        title = "Warm epoch, in RAM, live mount with `--ttl 1h`" if is_live else "Warm epoch, in RAM"
        yield from compare(rig, Comparison(TABLE, title, "files/s", contenders, LOCAL, Aim(0.35 if is_live else 0.95)))


def cold_epoch(rig: Rig, dataset: Dataset, path: Path) -> float:
    rig.drop_caches()
    return rig.first_epoch(path, dataset)


def disk(rig: Rig, dataset: Dataset) -> Iterator[Row]:
    read = partial(cold_epoch, rig, dataset)

    def warmfs(build: Build) -> float:
        cache = rig.filled_cache(build, dataset)
        with rig.source(dataset) as source, rig.warmfs(build, source.path, cache, "--immutable") as mount:
            rate = read(mount.path)
            rig.expect_served(mount, "disk", dataset.size)
            return rate

    others = {LOCAL: partial(read, dataset.root), "rclone": partial(cached_rclone, rig, dataset, read)}
    title = "Remount, disk tier, kernel caches dropped"
    yield from compare(rig, Comparison(TABLE, title, "files/s", rig.each_build(warmfs) | others, LOCAL, Aim(0.75)))


def cached_rclone(rig: Rig, dataset: Dataset, read: Callable[[Path], float]) -> float:
    cache = rig.filled_cache(None, dataset)
    with rig.source(dataset) as source, rig.rclone(source.path, cache) as path:
        rate = read(path)
        rig.expect_unread(source)
        return rate


def first_readers(
    rig: Rig, dataset: Dataset, delay: str, read: Callable[[Path], tuple[float, int]], keeps: str = "1s"
) -> Contenders:
    """Contenders that start with nothing cached. `read` gives a rate, and the bytes that it read."""

    def warmfs(build: Build) -> float:
        with rig.cold_source(dataset, delay, keeps) as source, rig.new_machine(build, source.path) as mount:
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

    return rig.each_build(warmfs) | {BARE: bare, "rclone": rclone}


def first(rig: Rig, dataset: Dataset, *, keeps: str) -> Iterator[Row]:
    contenders = first_readers(rig, dataset, "2ms", lambda path: (rig.first_epoch(path, dataset), dataset.size), keeps)
    title = f"First epoch, everything cold, the source's client keeps names for {keeps}"
    yield from compare(rig, Comparison(TABLE, title, "files/s", contenders, BARE, Aim(1.2)))


@contextlib.contextmanager
def warm_nginx(rig: Rig, dataset: Dataset, source_delay: str, nginx_delay_ms: int, *flags: str) -> Iterator[Contenders]:
    """Contenders on a new machine, with no walk, whose nginx holds everything."""
    with rig.empty_directory() as home:
        with servers.nginx(home) as url:
            for build in rig.builds():
                rig.fill_remote(build, dataset, f"--remote={url}/{build.name}")
            if rig.has_peers:
                with rig.source(dataset, "0s") as source:
                    rig.read_files(source.path, dataset, pfio=f"{url}/pfio")

        def load(name: str) -> None:
            rig.bench(home / "store" / name)
            # Or the server's disk would be writing out what was stored in the middle of a measurement.
            os.sync()
            touch_free_memory(2 * dataset.size)

        def warmfs(build: Build) -> float:
            load(build.name)
            with (
                rig.source(dataset, source_delay) as source,
                rig.new_machine(build, source.path, f"--remote={url}/{build.name}", *flags) as mount,
            ):
                reading = rig.read_files(mount.path, dataset)
                rig.expect_served(mount, "http", dataset.size)
                rig.count_read_ahead(mount)
                return reading.pieces / reading.seconds

        def pfio() -> float:
            load("pfio")
            with rig.source(dataset, source_delay) as source:
                reading = rig.read_files(source.path, dataset, limit_s=SAMPLE_S, pfio=f"{url}/pfio")
                rig.expect_unread(source)
                return reading.pieces / reading.seconds

        with servers.nginx(home, nginx_delay_ms) as url:
            yield rig.each_build(warmfs) | {"pfio": pfio}


def http(rig: Rig, dataset: Dataset) -> Iterator[Row]:
    with warm_nginx(rig, dataset, "2ms", 0, "--disk-size=0") as contenders:
        title = "New machine, warm nginx, `--disk-size 0`, no walk"
        yield from compare(rig, Comparison(TABLE, title, "files/s", contenders, "pfio", Aim(1.2)))


def large_first(rig: Rig, dataset: Dataset) -> Iterator[Row]:
    contenders = first_readers(rig, dataset, "10ms", lambda path: rig.stream(path, dataset))
    yield from compare(rig, Comparison(TABLE, "Large file, first read, 10 ms source", "MB/s", contenders, BARE, Aim(3)))


def large_disk(rig: Rig, dataset: Dataset) -> Iterator[Row]:
    def read(path: Path) -> float:
        rig.drop_caches()
        return rig.stream(path, dataset)[0]

    def warmfs(build: Build, *flags: str) -> float:
        cache = rig.filled_cache(build, dataset)
        with rig.source(dataset) as source, rig.warmfs(build, source.path, cache, "--immutable", *flags) as mount:
            rig.drop_caches()
            rate, size = rig.stream(mount.path, dataset)
            rig.expect_served(mount, "disk", 0 if flags else size)
            rig.expect(not flags or "fs:read" not in mount.stats()["operations"], "reads did not pass through")
            return rate

    title = "Large file from the disk tier, cold"
    local: dict[str, Callable[[], float]] = {LOCAL: partial(read, dataset.root)}
    contenders = rig.each_build(warmfs) | local | {"rclone": partial(cached_rclone, rig, dataset, read)}
    yield from compare(rig, Comparison(TABLE, title, "MB/s", contenders, LOCAL, Aim(0.8)))
    contenders = rig.each_build(lambda build: warmfs(build, "--passthrough")) | local
    yield from compare(rig, Comparison(TABLE, f"{title}, `--passthrough`", "MB/s", contenders, LOCAL, Aim(0.75)))


def trace(rig: Rig, dataset: Dataset) -> Iterator[Row]:
    def epoch(build: Build, *flags: str) -> float:
        cache = rig.filled_cache(build, dataset)
        with (
            rig.source(dataset) as source,
            rig.warmfs(build, source.path, cache, "--ttl=1h", "--memory-size=0", *flags) as mount,
        ):
            # Names stay cached, or the source's delay would hide the cost of tracing.
            rig.bench(mount.path, readers=FILLING_READERS)
            rig.drop_caches(names_too=False)
            before = mount.bytes_by_tier()
            rate = rig.later_epoch(mount.path, dataset)
            rig.expect_served(mount, "disk", dataset.size, since=before)
            return rate

    def traced(build: Build) -> float:
        with rig.empty_directory() as directory:
            rate = epoch(build, f"--trace={directory / 'trace.json'}")
            report = json.loads(programs.run(build.binary, "report", directory / "trace.json", "--json"))
        rig.expect(report["dropped_events"] == 0, "the trace dropped events")
        rig.expect(report["operations"]["fs:read"]["count"] >= 2 * dataset.files, "the trace lacks reads")
        return rate

    title = "Tracing on, live mount, disk-tier epoch"
    contenders = rig.each_build(traced) | {"untraced": partial(epoch, rig.build)}
    yield from compare(rig, Comparison(TABLE, title, "files/s", contenders, "untraced", Aim(0.9)))


def write(rig: Rig, _: None) -> Iterator[Row]:
    def warmfs(build: Build) -> float:
        with (
            rig.empty_directory() as backing,
            rig.empty_directory() as cache,
            rig.warmfs(build, backing, cache) as mount,
        ):
            return rig.write(mount.path, backing)

    def bindfs() -> float:
        with rig.empty_directory() as backing, rig.bindfs(backing) as path:
            return rig.write(path, backing)

    def local() -> float:
        with rig.empty_directory() as backing:
            return rig.write(backing, backing)

    title = "Sequential write to a local disk, live mount"
    contenders = rig.each_build(warmfs) | {"bindfs": bindfs, LOCAL: local}
    yield from compare(rig, Comparison(TABLE, title, "MB/s", contenders, "bindfs", Aim(0.9)))


def fast_source(rig: Rig, dataset: Dataset) -> Iterator[Row]:
    read = partial(cold_epoch, rig, dataset)

    def warmfs(build: Build) -> float:
        with rig.new_machine(build, dataset.root) as mount:
            rate = read(mount.path)
            rig.expect_served(mount, "source", dataset.size)
            return rate

    def bindfs() -> float:
        with rig.bindfs(dataset.root) as path:
            return read(path)

    title = "First epoch, when the source is the local disk"
    contenders: Contenders = {**rig.each_build(warmfs), LOCAL: partial(read, dataset.root), "bindfs": bindfs}
    yield from compare(rig, Comparison(TABLE, title, "files/s", contenders, LOCAL, Aim(0.5)))


def prefetch(rig: Rig, dataset: Dataset, *, tier: str) -> Iterator[Row]:
    def warmfs(build: Build) -> float:
        with contextlib.ExitStack() as stack:
            flags = []
            if tier == "http":
                url = stack.enter_context(servers.nginx(stack.enter_context(rig.empty_directory())))
                flags = [f"--remote={url}", "--disk-size=0"]
            source = stack.enter_context(rig.cold_source(dataset))
            mount = stack.enter_context(rig.new_machine(build, source.path, *flags))
            start = time.monotonic()
            mount.prefetch()
            seconds = time.monotonic() - start
            rig.expect_served(mount, "source", dataset.size)
            rig.expect(mount.stats()["tiers"][tier]["bytes_written"] >= dataset.size, "not all was stored")
            return dataset.files / seconds

    def bare() -> float:
        with rig.cold_source(dataset) as source:
            return rig.first_epoch(source.path, dataset)

    place = "an empty nginx, `--disk-size 0`" if tier == "http" else "the disk tier"
    title = f"`prefetch` into {place}, against {READERS} plain readers"
    yield from compare(rig, Comparison(TABLE, title, "files/s", rig.each_build(warmfs) | {BARE: bare}, BARE, Aim(3)))


RCLONE = ("rclone",)

CASES = {
    "first": Case(partial(first, keeps="1s"), Rig.small_files, RCLONE),
    "first-kept": Case(partial(first, keeps="60s"), Rig.small_files, RCLONE),
    "prefetch": Case(partial(prefetch, tier="disk"), Rig.small_files),
    "prefetch-http": Case(partial(prefetch, tier="http"), Rig.small_files),
    "http": Case(http, Rig.small_files),
    "large-first": Case(large_first, Rig.large_file, RCLONE),
    "write": Case(write, lambda _: None),
    "warm": Case(partial(warm, is_live=False), Rig.small_files, RCLONE),
    "live": Case(partial(warm, is_live=True), Rig.small_files),
    "disk": Case(disk, Rig.small_files, RCLONE),
    "large-disk": Case(large_disk, Rig.large_file, RCLONE),
    "trace": Case(trace, Rig.small_files),
    "fast-source": Case(fast_source, Rig.small_files),
}
