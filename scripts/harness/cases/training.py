"""The first epoch of a real ImageFolder job, and the share of it in which the accelerator works."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from .. import data, programs, servers
from ..data import Dataset
from ..programs import Argument
from ..results import BARE, COPIES, LOCAL, WARMFS
from ..rig import FILLING_READERS, Build, Rig
from ..session import JOBS, TORCH_PYTHON, HarnessError
from .case import Case, Contenders

PLOT_TITLE = "An unchanged ImageFolder job, whose source takes 10 ms a call"
DELAY = "10ms"
IMAGES = 5120
WORKERS = 3
BATCH_SIZE = 32
# The local disk keeps up with this, and the source gives about a seventh of it.
STEP_S = 0.06

WHOLE = 0
# Enough of an epoch whose pace is steady. The workers deliver together, so it is a multiple of their number.
FEW_STEPS = 3 * WORKERS

LOOKAHEAD = "--lookahead"
AIM = "within 5 points of the local disk, 1.05 copies"


def command(root: Path, steps: int = WHOLE, step_s: float = STEP_S) -> list[Argument]:
    flags: list[Argument] = ["--workers", WORKERS, "--batch-size", BATCH_SIZE, "--step-time", str(step_s)]
    # Not -I, which would hide what --lookahead adds to the environment.
    return [TORCH_PYTHON, "-s", "-B", JOBS / "train.py", root, *flags, "--steps", steps]


def utilisation(images: int, *job: Argument) -> float:
    epoch = json.loads(programs.run(*job))
    if epoch["images"] != images:
        raise HarnessError(f"the epoch had {epoch['images']} images, and not {images}")
    return 100 * float(epoch["utilisation"])


def first_steps(dataset: Dataset, root: Path, *flags: str) -> float:
    return utilisation(min(dataset.files, FEW_STEPS * BATCH_SIZE), *command(root, FEW_STEPS), *flags)


def local(rig: Rig, dataset: Dataset) -> float:
    rig.load(dataset)
    return utilisation(dataset.files, *command(dataset.root))


def bare(rig: Rig, dataset: Dataset) -> float:
    with rig.cold_source(dataset, DELAY) as source:
        return first_steps(dataset, source.path)


def rclone(rig: Rig, dataset: Dataset) -> float:
    with (
        rig.empty_directory() as cache,
        rig.cold_source(dataset, DELAY) as source,
        rig.rclone(source.path, cache) as path,
    ):
        # The job's own scan would take minutes, as rclone stats one file at a time. No scan is in the figures.
        with ThreadPoolExecutor(FILLING_READERS) as threads:
            list(threads.map(os.listdir, path.iterdir()))
        return first_steps(dataset, path)


def pfio(rig: Rig, dataset: Dataset) -> float:
    with rig.empty_directory() as home, servers.nginx(home) as url, rig.cold_source(dataset, DELAY) as source:
        return first_steps(dataset, source.path, f"--pfio={url}/pfio")


def epoch(rig: Rig, dataset: Dataset, build: Build, cache: Path, flags: Sequence[str], ranks: int = 1) -> float:
    with rig.cold_source(dataset, DELAY) as source:
        job = [*rig.launcher(build, source.path, cache, *flags), *command(source.path), f"--ranks={ranks}"]
        percent = utilisation(-(-dataset.files // ranks), *job)
        rig.trial.counts[COPIES] = source.counts()["bytes_read"] * ranks / dataset.size
        return percent


def on_empty_cache(rig: Rig, dataset: Dataset, *flags: str, ranks: int = 1, build: Build | None = None) -> float:
    with rig.empty_directory() as cache:
        return epoch(rig, dataset, build or rig.build, cache, flags, ranks)


def on_full_cache(rig: Rig, dataset: Dataset) -> float:
    flags = ["--immutable", f"--disk-size={2 * dataset.size}"]
    with rig.empty_directory() as cache:
        other = rig.small_files().root
        programs.run(*rig.launcher(rig.build, other, cache, *flags), rig.build.binary, "bench", other)
        used = sum(path.lstat().st_blocks * 512 for path in cache.rglob("*"))
        rig.expect(used > 1.5 * dataset.size, "the cache was not full")
        return epoch(rig, dataset, rig.build, cache, [LOOKAHEAD, *flags])


def on_small_cache(rig: Rig, dataset: Dataset) -> float:
    return on_empty_cache(
        rig, dataset, LOOKAHEAD, "--immutable", f"--disk-size={dataset.size // 4}", "--memory-size=32M"
    )


def on_local_source(rig: Rig, dataset: Dataset) -> float:
    rig.load(dataset)
    with rig.empty_directory() as cache:
        return utilisation(
            dataset.files, *rig.launcher(rig.build, dataset.root, cache, LOOKAHEAD), *command(dataset.root)
        )


def guessing(rig: Rig, dataset: Dataset) -> Iterator[Contenders]:
    yield rig.each_build(lambda build: on_empty_cache(rig, dataset, "--immutable", build=build))


def images(rig: Rig) -> Dataset:
    return data.images(rig.work, rig.shrunk(IMAGES))


def case(title: str, measure: Callable[[Rig, Dataset], float], who: str = WARMFS, aim: str = AIM) -> Case[Dataset]:
    def arrange(rig: Rig, dataset: Dataset) -> Iterator[Contenders]:
        yield {who: partial(measure, rig, dataset)}

    return Case(title, "%", images, arrange, aim=aim if who == WARMFS else "")


def with_flags(*flags: str, ranks: int = 1) -> Callable[[Rig, Dataset], float]:
    return lambda rig, dataset: on_empty_cache(rig, dataset, *flags, ranks=ranks)


CASES = {
    "training-local": case("the local disk", local, LOCAL),
    "training-bare": case("the bare source", bare, BARE),
    "training-rclone": case("rclone", rclone, "rclone"),
    "training-pfio": case("pfio", pfio, "pfio"),
    "training-guessing": Case("warmfs `--immutable`", "%", images, guessing),
    "lookahead": case("warmfs `--lookahead`", with_flags(LOOKAHEAD)),
    "lookahead-immutable": case("warmfs `--lookahead --immutable`", with_flags(LOOKAHEAD, "--immutable")),
    "lookahead-full": case("the same, the cache full of other data", on_full_cache),
    "lookahead-large": case("the same, data four times the cache", on_small_cache),
    "lookahead-rank": case("the same, as one rank of two", with_flags(LOOKAHEAD, "--immutable", ranks=2)),
    "lookahead-local": case("warmfs `--lookahead` on the local disk", on_local_source, aim="0.97 of the local disk"),
}

PLOTTED = [name for name in CASES if name != "lookahead-local"]
