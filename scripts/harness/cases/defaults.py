"""What asking the source at every call costs: `warmfs run` with no flags, cold, against the bare source."""

import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from .. import data, programs
from ..data import Dataset
from ..programs import Argument
from ..results import BARE
from ..rig import Rig
from . import environment, workloads
from .case import Case, Contenders
from .workloads import Job

AIM = "at most 1.1"


def against_bare(job: Job) -> Iterator[Contenders]:
    with job.rig.empty_directory() as home:
        ours = job.rig.each_build(lambda build: job.through(build, home / "cache", (), is_cold=True))
        yield ours | {BARE: job.bare}


def tool(command: Callable[[Path], list[Argument]], rig: Rig, dataset: Dataset) -> Iterator[Contenders]:
    def execute(path: Path, launcher: Sequence[Argument]) -> tuple[float, int]:
        start = time.monotonic()
        output = programs.run(*launcher, *command(path))
        return time.monotonic() - start, zlib.crc32(output.encode())

    return against_bare(Job(rig, partial(rig.cold_source, dataset), execute, counts_stats=True))


def git_status(path: Path) -> list[Argument]:
    # The source shows other inode numbers than the index has, which would make git read every file.
    return ["git", "-c", "core.checkStat=minimal", "--no-optional-locks", "-C", path, "status", "--short"]


def tree(rig: Rig) -> Dataset:
    return rig.tiny_files(600, 20)


def repository(rig: Rig) -> Dataset:
    script = """cp -rp "$1/." "$2"; cd "$2"; git init --quiet; git add .
                git -c user.name=a -c user.email=a@example.invalid commit --quiet --message files; touch untracked"""
    root = rig.work / f"repository-{tree(rig).files}"
    return data.written_by(root, ["sh", "-ec", script, "sh", tree(rig).root, root])


def small_files(rig: Rig, dataset: Dataset) -> Iterator[Contenders]:
    job = workloads.format_job(rig, "small-files", dataset)
    job.source = partial(rig.cold_source, dataset)
    return against_bare(job)


def import_numpy(rig: Rig, _: None) -> Iterator[Contenders]:
    return against_bare(environment.import_job(rig, environment.NUMPY))


CASES: dict[str, Case[Any]] = {
    "ls": Case("`ls -lR`, 600 files", "s", tree, partial(tool, lambda path: ["ls", "-lR", path]), BARE, AIM),
    "git-status": Case("`git status`, 600 files", "s", repository, partial(tool, git_status), BARE, AIM),
    "import-numpy": Case("`import numpy`", "s", environment.compile_environment, import_numpy, BARE, AIM),
    "default-files": Case(
        "2,000 small files, `open()`", "s", partial(workloads.format_data, "small-files"), small_files, BARE, AIM
    ),
}
