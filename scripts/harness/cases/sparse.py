"""Reading parts of a large file, in no order."""

import os
import random
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from .. import data
from ..data import LARGE_NAME, MIB, Dataset
from ..results import BARE, LOCAL, SENT
from ..rig import Build, Piece, Rig, drop_pages
from .case import Case, Contenders

ROW_SIZE = 2000
TENSOR_SIZE = 2 * MIB
MODEL_NAME = "model.safetensors"
IN_ORDER = "read in order"


def random_rows(dataset: Dataset, count: int) -> list[Piece]:
    seeded = random.Random(0)
    return [(LARGE_NAME, seeded.randrange(dataset.size - ROW_SIZE), ROW_SIZE) for _ in range(count)]


def seconds_for(rig: Rig, path: Path, pieces: Sequence[Piece], *, mapped: bool = False) -> float:
    [reading] = rig.read_together({path: pieces}, readers=1, mapped=mapped)
    return reading.seconds


def scattered_rows(rig: Rig, dataset: Dataset) -> Iterator[Contenders]:
    rows = random_rows(dataset, rig.shrunk(600))

    def bare() -> float:
        with rig.cold_source(dataset) as source:
            seconds = seconds_for(rig, source.path, rows)
            rig.trial.counts[SENT] = source.counts()["bytes_read"] / 1e6
            return seconds

    def warmfs(build: Build) -> float:
        with rig.empty_directory() as cache:
            times = []
            for template in (SENT, "{:,.0f} MB for a second job"):
                with rig.cold_source(dataset) as source, rig.warmfs(build, source.path, cache) as mount:
                    times.append(seconds_for(rig, mount.path, rows))
                    rig.trial.counts[template] = source.counts()["bytes_read"] / 1e6
            return times[0]

    yield rig.each_build(warmfs) | {BARE: bare}


def model(rig: Rig) -> Dataset:
    """Only its name and size matter to a reader that maps it."""
    return data.large_file(rig.work, max(16, rig.shrunk(256)), MODEL_NAME)


def tensors(rig: Rig, dataset: Dataset) -> Iterator[Contenders]:
    in_order = [(MODEL_NAME, offset, TENSOR_SIZE) for offset in range(0, dataset.size, TENSOR_SIZE)]
    header = (MODEL_NAME, 0, 4096)

    def rate(pieces: Sequence[Piece], build: Build, *, mapped: bool) -> float:
        with rig.cold_source(dataset, "10ms") as source, rig.new_machine(build, source.path) as mount:
            return dataset.size / 1e6 / seconds_for(rig, mount.path, [header, *pieces], mapped=mapped)

    shuffled = random.Random(0).sample(in_order, len(in_order))
    ours = rig.each_build(partial(rate, shuffled, mapped=True))
    yield ours | {IN_ORDER: partial(rate, in_order, rig.build, mapped=False)}


def rows_from_disk(rig: Rig, dataset: Dataset) -> Iterator[Contenders]:
    rows = random_rows(dataset, rig.shrunk(3000))

    def warmfs(build: Build) -> float:
        cache = rig.filled_cache(build, dataset)
        drop_pages(cache)
        with rig.source(dataset) as source, rig.warmfs(build, source.path, cache, "--immutable") as mount:
            rate = len(rows) / seconds_for(rig, mount.path, rows)
            rig.expect_unread(source)
            return rate

    def local() -> float:
        os.sync()
        drop_pages(dataset.root)
        return len(rows) / seconds_for(rig, dataset.root, rows)

    yield rig.each_build(warmfs) | {LOCAL: local}


CASES: dict[str, Case[Any]] = {
    "rows": Case(
        "600 scattered rows of 2 KB, no flags, 2 ms source", "s", Rig.large_file, scattered_rows, BARE, "at most 1.15"
    ),
    "tensors": Case("A mapped model's tensors in no order, 10 ms source", "MB/s", model, tensors, IN_ORDER, "0.8"),
    "rows-disk": Case(
        "Random reads of 2 KB from the disk tier", "reads/s", Rig.large_file, rows_from_disk, LOCAL, "0.5"
    ),
}
