"""The rate of each tier, and of writing. Mounts are `--immutable` unless a title says otherwise."""

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from .. import data, programs, servers
from ..data import MIB, Dataset
from ..results import BARE, LOCAL
from ..rig import FILLING_READERS, SAMPLE_S, Build, Rig, touch_free_memory
from .case import Case, Contenders

# A warm epoch is over in tens of milliseconds.
WARM_EPOCHS = 9


def warm(flag: str, rig: Rig, dataset: Dataset) -> Iterator[Contenders]:
    caches = {build: rig.filled_cache(build, dataset) for build in rig.builds()}
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(rig.source(dataset))
        paths = {}
        for build, cache in caches.items():
            paths[build.name] = stack.enter_context(rig.warmfs(build, source.path, cache, flag)).path
            rig.bench(paths[build.name], readers=FILLING_READERS)
        rig.warm_together(dataset, list(paths.values()))

        def measure(path: Path) -> float:
            rate = rig.warm_epochs(path, dataset, WARM_EPOCHS)
            rig.expect_unread(source)
            return rate

        yield {name: partial(measure, path) for name, path in {**paths, LOCAL: dataset.root}.items()}


def cold_epoch(rig: Rig, dataset: Dataset, path: Path) -> float:
    rig.drop_caches()
    return rig.first_epoch(path, dataset)


def cold_stream(rig: Rig, dataset: Dataset, path: Path) -> float:
    rig.drop_caches()
    return rig.stream(path, dataset)


Read = Callable[[Rig, Dataset, Path], float]


def from_disk(read: Read, rig: Rig, dataset: Dataset) -> Iterator[Contenders]:
    def warmfs(build: Build) -> float:
        with rig.source(dataset) as source, rig.warmfs(build, source.path, caches[build], "--immutable") as mount:
            rate = read(rig, dataset, mount.path)
            rig.expect_unread(source)
            return rate

    caches = {build: rig.filled_cache(build, dataset) for build in rig.builds()}
    yield rig.each_build(warmfs) | {LOCAL: partial(read, rig, dataset, dataset.root)}


def first_read(read: Read, delay: str, flags: list[str], rig: Rig, dataset: Dataset) -> Iterator[Contenders]:
    def warmfs(build: Build) -> float:
        with (
            rig.empty_directory() as cache,
            rig.cold_source(dataset, delay) as source,
            rig.warmfs(build, source.path, cache, *flags) as mount,
        ):
            return read(rig, dataset, mount.path)

    def bare() -> float:
        with rig.cold_source(dataset, delay) as source:
            return read(rig, dataset, source.path)

    yield rig.each_build(warmfs) | {BARE: bare}


def walk_and_read(rig: Rig, dataset: Dataset, path: Path) -> float:
    return rig.first_epoch(path, dataset)


def stream(rig: Rig, dataset: Dataset, path: Path) -> float:
    return rig.stream(path, dataset)


def two_readers(rig: Rig, dataset: Dataset, path: Path) -> float:
    return rig.read_files(path, dataset, readers=2).seconds


def http(rig: Rig, dataset: Dataset) -> Iterator[Contenders]:
    """A new machine, with no walk, whose nginx holds everything."""

    def load(name: str) -> None:
        rig.bench(home / "store" / name)
        # Or the server's disk would be writing out what was stored in the middle of a measurement.
        os.sync()
        touch_free_memory(2 * dataset.size)

    def flags(build: Build) -> list[str]:
        return ["--disk-size=0", *rig.remote_flags(f"{url}/{build.name}")]

    def warmfs(build: Build, *more_flags: str) -> float:
        load(build.name)
        with rig.source(dataset) as source, rig.new_machine(build, source.path, *flags(build), *more_flags) as mount:
            reading = rig.read_files(mount.path, dataset)
            rig.expect_served(mount, "http", dataset.size)
            return reading.pieces / reading.seconds

    def pfio() -> float:
        load("pfio")
        with rig.source(dataset) as source:
            reading = rig.read_files(source.path, dataset, limit_s=SAMPLE_S, pfio=f"{url}/pfio")
            rig.expect_unread(source)
            return reading.pieces / reading.seconds

    with rig.empty_directory() as home, servers.nginx(home) as url:
        with rig.source(dataset, "0s") as source:
            for build in rig.builds():
                # `prefetch` waits for its PUTs, where a job's reads may drop some.
                with rig.new_machine(build, source.path, *flags(build)) as mount:
                    mount.prefetch()
            if rig.has_peers:
                rig.read_files(source.path, dataset, pfio=f"{url}/pfio")
        trusting = partial(warmfs, rig.build, "--trust-listings")
        yield rig.each_build(warmfs) | {"`--trust-listings`": trusting, "pfio": pfio}


def trace(rig: Rig, dataset: Dataset) -> Iterator[Contenders]:
    def epoch(build: Build, *flags: str) -> float:
        cache = rig.filled_cache(build, dataset)
        with (
            rig.source(dataset) as source,
            rig.warmfs(build, source.path, cache, "--ttl=1h", "--memory-size=0", *flags) as mount,
        ):
            # Names stay cached, or the source's delay would hide the cost of tracing.
            rig.bench(mount.path, readers=FILLING_READERS)
            rig.drop_caches(names_too=False)
            rate = float(rig.bench(mount.path)["files_per_s"])
            rig.expect_unread(source)
            return rate

    def traced() -> float:
        with rig.empty_directory() as directory:
            rate = epoch(rig.build, f"--trace={directory / 'trace.json'}")
            report = json.loads(programs.run(rig.build.binary, "report", directory / "trace.json", "--json"))
        rig.expect(report["dropped_events"] == 0, "the trace dropped events")
        rig.expect(report["operations"]["fs:read"]["count"] >= dataset.files, "the trace lacks reads")
        return rate

    yield {rig.build.name: traced, "untraced": partial(epoch, rig.build)}


def write(rig: Rig, _: None) -> Iterator[Contenders]:
    def warmfs(build: Build) -> float:
        with (
            rig.empty_directory() as backing,
            rig.empty_directory() as cache,
            rig.warmfs(build, backing, cache) as mount,
        ):
            return rig.write(mount.path, backing)

    def bindfs() -> float:
        with rig.empty_directory() as backing, programs.bindfs(backing, rig.scratch / "bindfs") as path:
            return rig.write(path, backing)

    yield rig.each_build(warmfs) | {"bindfs": bindfs}


def fast_source(rig: Rig, dataset: Dataset) -> Iterator[Contenders]:
    def warmfs(build: Build) -> float:
        with rig.new_machine(build, dataset.root) as mount:
            return cold_epoch(rig, dataset, mount.path)

    yield rig.each_build(warmfs) | {LOCAL: partial(cold_epoch, rig, dataset, dataset.root)}


def prefetch(tier: str, rig: Rig, dataset: Dataset) -> Iterator[Contenders]:
    def warmfs(build: Build) -> float:
        with contextlib.ExitStack() as stack:
            flags = []
            if tier == "http":
                url = stack.enter_context(servers.nginx(stack.enter_context(rig.empty_directory())))
                flags = [*rig.remote_flags(url), "--disk-size=0"]
            source = stack.enter_context(rig.cold_source(dataset))
            mount = stack.enter_context(rig.new_machine(build, source.path, *flags))
            start = time.monotonic()
            mount.prefetch()
            seconds = time.monotonic() - start
            rig.expect(mount.stats()["tiers"][tier]["bytes_written"] >= dataset.size, "not all was stored")
            return dataset.files / seconds

    def bare() -> float:
        with rig.cold_source(dataset) as source:
            return rig.first_epoch(source.path, dataset)

    yield rig.each_build(warmfs) | {BARE: bare}


def medium_files(rig: Rig) -> Dataset:
    return data.sized_files(rig.work, rig.shrunk(100), 1, 3 * MIB, 3 * MIB)


def of_small_files(
    title: str, arrange: Callable[[Rig, Dataset], Iterator[Contenders]], reference: str, aim: str = ""
) -> Case[Dataset]:
    return Case(title, "files/s", Rig.small_files, arrange, reference, aim)


CASES: dict[str, Case[Any]] = {
    "first": of_small_files("First epoch, cold", partial(first_read, walk_and_read, "2ms", ["--immutable"]), BARE),
    "medium-first": Case(
        "Files of 3 MiB, 2 readers, cold, no flags",
        "s",
        medium_files,
        partial(first_read, two_readers, "2ms", []),
        BARE,
        "at most 1",
    ),
    "large-first": Case(
        "Large file, first read, 10 ms source",
        "MB/s",
        Rig.large_file,
        partial(first_read, stream, "10ms", ["--immutable"]),
        BARE,
        "4",
    ),
    "prefetch": of_small_files("`prefetch` into the disk tier", partial(prefetch, "disk"), BARE, "3"),
    "prefetch-http": of_small_files("`prefetch` into an empty nginx", partial(prefetch, "http"), BARE, "3"),
    "http": of_small_files("New machine, nginx on loopback, `--disk-size 0`", http, "pfio", "1.2"),
    "write": Case("Writing a large file to a local disk, no flags", "MB/s", lambda _: None, write, "bindfs"),
    "warm": of_small_files("Warm epoch, in RAM", partial(warm, "--immutable"), LOCAL),
    "warm-ttl": of_small_files("Warm epoch, in RAM, only `--ttl 1h`", partial(warm, "--ttl=1h"), LOCAL),
    "disk": of_small_files("New mount, from the disk tier", partial(from_disk, cold_epoch), LOCAL),
    "large-disk": Case(
        "Large file from the disk tier", "MB/s", Rig.large_file, partial(from_disk, cold_stream), LOCAL, "0.9"
    ),
    "trace": of_small_files("Tracing an epoch from the disk tier, `--ttl 1h`", trace, "untraced"),
    "fast-source": of_small_files("First epoch, when the source is the local disk", fast_source, LOCAL),
}
