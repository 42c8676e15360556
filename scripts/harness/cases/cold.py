"""Cold reads: what read-ahead gains, what it costs the source, and that it slows no job. Nothing is walked first."""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from .. import data
from ..data import LARGE_NAME, MIB, Dataset
from ..programs import SlowSource
from ..results import BARE, Aim, Comparison, Row, at_most, compare
from ..rig import SAMPLE_S, Build, Rig, require_size
from .case import Case
from .speed import warm_nginx

TABLE = "Cold reads"
COST_TABLE = "Load on the source"

DELAY = "5ms"
NO_READ_AHEAD = "`--read-ahead off`"
COPIES = "{:.2f} copies read"
STATS = "{:,.0f} stats"
TENSOR_SIZE = 2 * MIB
ROW_SIZE = 12_000

# Half of what 8 readers of files of 20 to 200 KB would take at this delay.
SCARCE_BANDWIDTH = "20MB"


def count_calls(rig: Rig, source: SlowSource, size: int) -> None:
    counts = source.counts()
    rig.trial.counts |= {COPIES: counts["bytes_read"] / size, STATS: counts["stat"]}


def settled_counts(source: SlowSource) -> dict[str, int]:
    """Its counts once the mount has left it alone for a while, since read-ahead may go on after a job."""
    counts = source.counts()
    while True:
        time.sleep(0.3)
        if counts == (counts := source.counts()):
            return counts


def epoch_rate(
    rig: Rig, dataset: Dataset, names: Sequence[str], bandwidth: str | None, build: Build, *flags: str
) -> float:
    limit_s = rig.baseline_time_s if build is rig.baseline else None
    with (
        rig.cold_source(dataset, DELAY, bandwidth=bandwidth) as source,
        rig.new_machine(build, source.path, *flags) as mount,
    ):
        reading = rig.read_files(mount.path, dataset, names, limit_s=limit_s)
        if reading.pieces < len(names):
            rig.trial.counts["its first {:.0f} s only"] = reading.seconds
        else:
            count_calls(rig, source, reading.size)
        rig.expect_served(mount, "source", reading.size)
        rig.count_read_ahead(mount)
        return reading.pieces / reading.seconds


def bare_rate(rig: Rig, dataset: Dataset, names: Sequence[str], bandwidth: str | None) -> float:
    with rig.cold_source(dataset, DELAY, bandwidth=bandwidth) as source:
        reading = rig.read_files(source.path, dataset, names, limit_s=SAMPLE_S)
        return reading.pieces / reading.seconds


def first_epoch(rig: Rig, dataset: Dataset) -> Iterator[Row]:
    job = (rig, dataset, dataset.shuffled(), None)
    contenders = rig.each_build(partial(epoch_rate, *job)) | {BARE: partial(bare_rate, *job)}
    directories = len({name.partition("/")[0] for name in dataset.sizes})
    kind = f"files of {dataset.size // dataset.files // MIB} MiB" if dataset.size >= dataset.files * MIB else "files"
    place = f"{directories} directories" if directories > 1 else "one directory"
    title = f"First epoch, {dataset.files:,} {kind} in {place}"
    once = {COPIES: at_most(1.01)}
    yield from compare(rig, Comparison(TABLE, title, "files/s", contenders, BARE, Aim(4), count_aims=once))


def slow_nginx(rig: Rig, dataset: Dataset) -> Iterator[Row]:
    with warm_nginx(rig, dataset, DELAY, 5) as contenders:
        title = f"New machine, {dataset.files:,} files, warm nginx that answers after 5 ms"
        yield from compare(rig, Comparison(TABLE, title, "files/s", contenders, "pfio", Aim(2)))


def model(rig: Rig, dataset: Dataset) -> Iterator[Row]:
    in_order = [(LARGE_NAME, offset, TENSOR_SIZE) for offset in range(0, dataset.size, TENSOR_SIZE)]
    shuffled = random.Random(0).sample(in_order, len(in_order))

    def load(build: Build, *, mapped: bool = True) -> float:
        with rig.cold_source(dataset, "10ms") as source, rig.new_machine(build, source.path) as mount:
            [reading] = rig.read_together({mount.path: shuffled if mapped else in_order}, readers=1, mapped=mapped)
            require_size(reading.size, dataset.size)
            rig.expect_served(mount, "source", dataset.size)
            rig.trial.counts[COPIES] = source.counts()["bytes_read"] / dataset.size
            return reading.size / 1e6 / reading.seconds

    title = f"A {dataset.size // MIB} MiB model, mapped, 2 MiB tensors copied in random order, 10 ms source"
    contenders = rig.each_build(load) | {"read in order": partial(load, rig.build, mapped=False)}
    yield from compare(rig, Comparison(TABLE, title, "MB/s", contenders, "read in order", Aim(0.7)))


def never_slower(rig: Rig, title: str, rate: Callable[..., float], **others: Callable[[], float]) -> Iterator[Row]:
    contenders = rig.each_build(rate) | {NO_READ_AHEAD: partial(rate, rig.build, "--read-ahead=off")} | others
    return compare(rig, Comparison(TABLE, title, "files/s", contenders, NO_READ_AHEAD, Aim(0.95)))


def quick_source(rig: Rig, dataset: Dataset) -> Iterator[Row]:
    def rate(build: Build, *flags: str) -> float:
        rig.load(dataset)
        with rig.new_machine(build, dataset.root, *flags) as mount:
            reading = rig.read_files(mount.path, dataset)
            rig.expect_served(mount, "source", dataset.size)
            rig.count_read_ahead(mount)
            return reading.pieces / reading.seconds

    return never_slower(rig, f"First epoch, {dataset.files:,} files, the source a local directory in RAM", rate)


def scarce_bandwidth(rig: Rig, dataset: Dataset, *, share: float) -> Iterator[Row]:
    names = dataset.shuffled()[: max(1, int(share * dataset.files))]
    job = (rig, dataset, names, SCARCE_BANDWIDTH)
    what = f"First epoch, {len(names):,}" if share == 1 else f"{len(names):,} of {dataset.files:,}"
    title = f"{what} files of 20-200 KB, the source limited to {SCARCE_BANDWIDTH.replace('MB', ' MB/s')}"
    return never_slower(rig, title, partial(epoch_rate, *job), **{BARE: partial(bare_rate, *job)})


def cost(rig: Rig, title: str, unit: str, measure: Callable[[Build], float], limit: float) -> Iterator[Row]:
    contenders = rig.each_build(measure)
    aim = at_most(limit)
    return compare(rig, Comparison(COST_TABLE, title, unit, contenders, None, aim, less_is_better=True, rounds=1))


def calls_for(rig: Rig, dataset: Dataset, names: Sequence[str], build: Build) -> dict[str, int]:
    with rig.cold_source(dataset, DELAY) as source, rig.new_machine(build, source.path) as mount:
        rig.expect_served(mount, "source", rig.read_files(mount.path, dataset, names).size)
        counts = settled_counts(source)
        rig.count_read_ahead(mount)
        return counts


def few_files(rig: Rig, dataset: Dataset) -> Iterator[Row]:
    def copies(names: Sequence[str], build: Build) -> float:
        counts = calls_for(rig, dataset, names, build)
        rig.trial.counts[STATS] = counts["stat"]
        return counts["bytes_read"] / sum(dataset.sizes[name] for name in names)

    for count, limit in ((20, 1), (300, 9)):
        names = dataset.shuffled()[:count]
        title = f"{len(names)} random files of {dataset.files:,}"
        yield from cost(rig, title, "times their bytes", partial(copies, names), limit)


def one_file(rig: Rig, dataset: Dataset) -> Iterator[Row]:
    def stats(build: Build) -> float:
        return calls_for(rig, dataset, dataset.shuffled()[:1], build)["stat"]

    return cost(rig, f"One file in a directory of {dataset.files:,}", "stats", stats, 100)


def random_rows(rig: Rig, dataset: Dataset) -> Iterator[Row]:
    indices = random.Random(0).sample(range(dataset.size // ROW_SIZE), min(rig.shrunk(3000), dataset.size // ROW_SIZE))
    rows = [(LARGE_NAME, index * ROW_SIZE, ROW_SIZE) for index in indices]
    limit = rig.shrunk(100_000_000)

    def copies(flag: str, cache_size: int, build: Build) -> float:
        with rig.cold_source(dataset, DELAY) as source, rig.new_machine(build, source.path, flag) as mount:
            [reading] = rig.read_together({mount.path: rows})
            require_size(reading.size, len(rows) * ROW_SIZE)
            size = settled_counts(source)["bytes_read"]
            rig.trial.counts |= {"{:,.0f} MB read": size / 1e6, "{:,.0f} rows/s": len(rows) / reading.seconds}
            return size / (reading.size + cache_size)

    for option, cache_size, unit in (
        ("--disk-size", limit, "times the rows plus the cache"),
        ("--max-file-size", 0, "times the rows"),
    ):
        title = f"{len(rows):,} random 12 KB rows of a {dataset.size // MIB} MiB file, `{option} {limit / 1e6:g}M`"
        yield from cost(rig, title, unit, partial(copies, f"{option}={limit}", cache_size), 2)


def tiny(count: int, directories: int) -> Callable[[Rig], Dataset]:
    return lambda rig: rig.tiny_files(count, directories)


def medium_files(rig: Rig) -> Dataset:
    return data.sized_files(rig.work, rig.shrunk(400), rig.shrunk(4), 3 * MIB, 3 * MIB)


CASES = {
    "epoch": Case(first_epoch, tiny(20_000, 40)),
    "epoch-wide": Case(first_epoch, tiny(6_000, 600)),
    "epoch-flat": Case(first_epoch, tiny(6_000, 1)),
    "epoch-many": Case(first_epoch, tiny(200_000, 400)),
    "epoch-3mib": Case(first_epoch, medium_files),
    "slow-nginx": Case(slow_nginx, tiny(6_000, 40)),
    "model": Case(model, Rig.large_file),
    "quick-source": Case(quick_source, tiny(6_000, 40)),
    "bandwidth": Case(partial(scarce_bandwidth, share=1), lambda rig: data.small_files(rig.work, rig.shrunk(500))),
    "bandwidth-part": Case(partial(scarce_bandwidth, share=0.1), Rig.small_files),
    "few-files": Case(few_files, tiny(20_000, 40)),
    "one-file": Case(one_file, tiny(6_000, 1)),
    "rows": Case(random_rows, Rig.large_file),
}
