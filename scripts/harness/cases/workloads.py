"""Real jobs under `warmfs run`, each with its own library: cold, as a second job, and on a new machine."""

import contextlib
import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from .. import data, programs, servers
from ..data import Dataset
from ..programs import Argument, SlowSource
from ..results import BARE, BASELINE, LOCAL, SENT, STATS
from ..rig import Build, Rig, drop_pages
from ..session import JOBS, TORCH_PYTHON, HarnessError
from . import training
from .case import Case, Contenders

DELAY = "2ms"
BANDWIDTH = "200MB"

NO_FLAGS, BEST_FLAGS = "no flags", "best flags"
COLD, SECOND, NEW_MACHINE = STATES = ("cold", "second job", "new machine")

IMMUTABLE = ("--immutable",)


@dataclass
class Job:
    """One program on one directory, and the ways to run it."""

    rig: Rig
    # Mounts the directory anew, behind this delay.
    source: Callable[[str], AbstractContextManager[SlowSource]]
    # Given the directory and what stands before the command, it gives the seconds and a digest of what was read.
    execute: Callable[[Path, Sequence[Argument]], tuple[float, int]]
    counts_stats: bool = False
    digest: int | None = None
    filled_servers: set[str] = field(default_factory=set)

    def seconds(self, path: Path, launcher: Sequence[Argument] = ()) -> float:
        seconds, digest = self.execute(path, launcher)
        if self.digest not in (None, digest):
            raise HarnessError("it read other bytes than the contender before it")
        self.digest = digest
        return seconds

    @contextlib.contextmanager
    def counted_source(self) -> Iterator[Path]:
        with self.source(DELAY) as source:
            yield source.path
            counts = source.counts()
            self.rig.trial.counts[SENT] = counts["bytes_read"] / 1e6
            if self.counts_stats:
                self.rig.trial.counts[STATS] = counts["stat"]

    def bare(self) -> float:
        with self.counted_source() as path:
            return self.seconds(path)

    def through(self, build: Build, cache: Path, flags: Sequence[Argument], *, is_cold: bool) -> float:
        if is_cold:
            shutil.rmtree(cache, ignore_errors=True)
        with self.counted_source() as path:
            return self.seconds(path, self.rig.launcher(build, path, cache, *flags))

    def on_new_machine(self, build: Build, url: str, flags: Sequence[Argument]) -> float:
        remote = self.fill_server(build, f"{url}/{build.name}")
        with self.rig.empty_directory() as cache:
            return self.through(build, cache, [*flags, *remote], is_cold=False)

    def fill_server(self, build: Build, url: str) -> list[str]:
        """Has a first machine run the job, unless one has. Gives the flags that name the server."""
        remote = self.rig.remote_flags(url)
        if url not in self.filled_servers:
            with self.rig.empty_directory() as cache, self.source("0s") as source:
                self.seconds(source.path, self.rig.launcher(build, source.path, cache, *IMMUTABLE, *remote))
            self.filled_servers.add(url)
        return remote

    def in_each_state(self, home: Path, url: str, best: Sequence[str]) -> Contenders:
        """`home` is for the caches. A second job finds what the cold one before it has left."""
        ways = [(NO_FLAGS, self.rig.build, ()), (BEST_FLAGS, self.rig.build, tuple(best))]
        if self.rig.baseline:
            ways.append((BASELINE, self.rig.baseline, IMMUTABLE))
        contenders: dict[str, Callable[[], float]] = {}
        for who, build, flags in ways:
            contenders[f"{who}, {COLD}"] = partial(self.through, build, home / who, flags, is_cold=True)
            contenders[f"{who}, {SECOND}"] = partial(self.through, build, home / who, flags, is_cold=False)
            contenders[f"{who}, {NEW_MACHINE}"] = partial(self.on_new_machine, build, url, flags)
        return contenders


def timed(*command: Argument) -> tuple[float, int]:
    result = json.loads(programs.run(*command))
    return result["seconds"], result["digest"]


def format_command(rig: Rig, action: str, name: str, root: Path) -> list[Argument]:
    return [TORCH_PYTHON, "-I", "-B", JOBS / "formats.py", action, name, root, str(1 / rig.shrink)]


def format_data(name: str, rig: Rig) -> Dataset:
    root = rig.work / f"{name}-shrunk-{rig.shrink}"
    return data.written_by(root, format_command(rig, "write", name, root))


def format_job(rig: Rig, name: str, dataset: Dataset) -> Job:
    def execute(path: Path, launcher: Sequence[Argument]) -> tuple[float, int]:
        return timed(*launcher, *format_command(rig, "read", name, path))

    return Job(rig, lambda delay: rig.cold_source(dataset, delay, bandwidth=BANDWIDTH), execute)


def reading(job: Job, dataset: Dataset, home: Path, url: str, best: Sequence[str]) -> dict[str, Callable[[], float]]:
    def local() -> float:
        drop_pages(dataset.root)
        return job.seconds(dataset.root)

    def rclone(*, is_cold: bool) -> float:
        if is_cold:
            shutil.rmtree(home / "rclone", ignore_errors=True)
        drop_pages(home / "rclone")
        with job.counted_source() as source, job.rig.rclone(source, home / "rclone") as path:
            return job.seconds(path)

    return {
        LOCAL: local,
        BARE: job.bare,
        **job.in_each_state(home, url, best),
        f"rclone, {COLD}": partial(rclone, is_cold=True),
        f"rclone, {SECOND}": partial(rclone, is_cold=False),
    }


def read_format(name: str, rig: Rig, dataset: Dataset) -> Iterator[Contenders]:
    with rig.empty_directory() as home, servers.nginx(home) as url:
        yield reading(format_job(rig, name, dataset), dataset, home, url, IMMUTABLE)


def image_folder(rig: Rig, dataset: Dataset) -> Iterator[Contenders]:
    def execute(path: Path, launcher: Sequence[Argument], *flags: str) -> tuple[float, int]:
        return timed(*launcher, *training.command(path, step_s=0), "--digest", *flags)

    def pfio() -> float:
        with job.counted_source() as path:
            return execute(path, (), f"--pfio={url}/pfio")[0]

    def cold_pfio() -> float:
        shutil.rmtree(home / "store/pfio", ignore_errors=True)
        return pfio()

    job = Job(rig, lambda delay: rig.cold_source(dataset, delay, bandwidth=BANDWIDTH), execute)
    with rig.empty_directory() as home, servers.nginx(home) as url:
        peers = {f"pfio, {COLD}": cold_pfio, f"pfio, {SECOND}": pfio, f"pfio, {NEW_MACHINE}": pfio}
        yield reading(job, dataset, home, url, [*IMMUTABLE, "--lookahead"]) | peers


def checkpoints(rig: Rig, _: None) -> Iterator[Contenders]:
    with rig.empty_directory() as backing, rig.empty_directory() as home:
        job = format_job(rig, "checkpoints", Dataset(backing, 0, 0))
        builds = {NO_FLAGS if build is rig.build else BASELINE: build for build in rig.builds()}
        ours = {
            f"{who}, {COLD}": partial(job.through, build, home / who, (), is_cold=True) for who, build in builds.items()
        }
        yield {LOCAL: partial(job.seconds, backing), BARE: job.bare, **ours}


def format_case(name: str, title: str) -> Case[Dataset]:
    return Case(title, "s", partial(format_data, name), partial(read_format, name))


CASES: dict[str, Case[Any]] = {
    "image-folder": Case("Image folder", "s", lambda rig: data.images(rig.work, rig.shrunk(1024)), image_folder),
    "small-files": format_case("small-files", "Small files, `open()`"),
    "webdataset": format_case("webdataset", "WebDataset"),
    "parquet": format_case("parquet", "Parquet, two columns"),
    "tokens": format_case("tokens", "Mapped token file"),
    "hdf5": format_case("hdf5", "HDF5, random rows"),
    "zarr": format_case("zarr", "zarr, random chunks"),
    "safetensors": format_case("safetensors", "safetensors, four ranks"),
    "checkpoints": Case("Saving checkpoints", "s", lambda _: None, checkpoints),
}
