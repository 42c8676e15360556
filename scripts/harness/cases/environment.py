"""Starting programs from a Python environment on a slow source, which is cached at its own path."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from .. import data, programs, servers
from ..data import SETTLING_S, Dataset
from ..programs import Argument, Program, SlowSource
from ..results import BARE, LOCAL, SENT, STATS
from ..rig import Rig
from ..session import TORCH_PYTHON, HarnessError
from .case import Case, Contenders
from .workloads import BEST_FLAGS, COLD, DELAY, IMMUTABLE, SECOND, Job

ENVIRONMENT = TORCH_PYTHON.parents[1]
TORCH = "import torch, torchvision"
TRANSFORMERS = "import transformers"
FORMATS = "import cv2, h5py, pyarrow.parquet, zarr"
NUMPY = "import numpy"
MACHINES = 8


def command(statement: str) -> list[Argument]:
    """It prints when it was done, since leaving is no part of a start."""
    return [TORCH_PYTHON, "-I", "-B", "-c", f"{statement}; import time; print(time.monotonic())"]


def execute(statement: str, _: Path, launcher: Sequence[Argument]) -> tuple[float, int]:
    os.sync()
    start = time.monotonic()
    return float(programs.run(*launcher, *command(statement))) - start, 0


def version() -> int:
    """Changes with each package that is installed."""
    return max(path.stat().st_mtime_ns for path in ENVIRONMENT.glob("lib/python3*/site-packages"))


def compile_environment(rig: Rig) -> None:
    """So that no contender has bytecode to make."""
    marker = rig.work / f"environment-{version()}.compiled"
    if not marker.exists():
        programs.run(TORCH_PYTHON, "-I", "-c", f"{TORCH}; {TRANSFORMERS}; {FORMATS}; {NUMPY}")
        time.sleep(SETTLING_S)
        (rig.work / f"environment-{version()}.compiled").touch()


def image(rig: Rig) -> Dataset | None:
    compile_environment(rig)
    if not rig.has_peers:
        return None
    root = rig.work / f"environment-{version()}"
    return data.written_by(root, ["mksquashfs", ENVIRONMENT, root / "image", "-comp", "lz4", "-no-progress"])


@contextlib.contextmanager
def slow_environment(rig: Rig, delay: str) -> Iterator[SlowSource]:
    backing = rig.scratch / "environment"
    backing.mkdir(exist_ok=True)
    with programs.bound(ENVIRONMENT, backing), programs.slow_source(rig.slowfs, backing, ENVIRONMENT, delay) as source:
        yield source


def import_job(rig: Rig, statement: str) -> Job:
    job = Job(rig, partial(slow_environment, rig), partial(execute, statement), counts_stats=True)
    # This brings the local copy into RAM, which is also the slow source's.
    job.seconds(ENVIRONMENT)
    return job


def start_together(job: Job, statement: str) -> float:
    """The seconds of the slowest of several new machines. Each has its own client of the source."""
    rig = job.rig
    with contextlib.ExitStack() as stack:
        # Machines cannot share their checks through nginx.
        url = stack.enter_context(servers.warmfs_serve(rig.build.binary, stack.enter_context(rig.empty_directory())))
        flags = [*IMMUTABLE, *job.fill_server(rig.build, url)]
        sources, commands = [], []
        for index in range(MACHINES):
            client = programs.slow_source(rig.slowfs, ENVIRONMENT, rig.scratch / f"client{index}", DELAY)
            sources.append(stack.enter_context(client))
            cache = stack.enter_context(rig.empty_directory())
            bind = ["unshare", "--mount", "sh", "-ec", 'mount --bind "$1" "$2"; shift 2; exec "$@"', "sh"]
            launcher = rig.launcher(rig.build, ENVIRONMENT, cache, *flags)
            commands.append([*bind, sources[-1].path, ENVIRONMENT, *launcher, *command(statement)])
        start = time.monotonic()
        machines = [stack.enter_context(Program(each)) for each in commands]
        for machine in machines:
            if machine.wait() != 0:
                raise machine.failure("failed")
        counts = [source.counts() for source in sources]
        rig.trial.counts[SENT] = sum(each["bytes_read"] for each in counts) / 1e6
        rig.trial.counts[STATS] = sum(each["stat"] for each in counts)
        return max(float(machine.output()) for machine in machines) - start


def starting(statement: str, rig: Rig, packed: Dataset | None, *, has_variants: bool) -> Iterator[Contenders]:
    job = import_job(rig, statement)

    def squashfuse(*, is_cold: bool) -> float:
        """A second job finds the image still mounted, and what the first has read in RAM."""
        if packed is None:
            raise HarnessError("there is no image")
        with (
            rig.cold_source(packed, DELAY) as source,
            programs.mounted(ENVIRONMENT, "squashfuse_ll", "-f", source.path / "image", ENVIRONMENT),
        ):
            for _ in range(1 if is_cold else 2):
                before = source.counts()["bytes_read"]
                seconds = job.seconds(ENVIRONMENT)
            rig.trial.counts[SENT] = (source.counts()["bytes_read"] - before) / 1e6
            return seconds

    with rig.empty_directory() as home, servers.nginx(home) as url:
        contenders: dict[str, Callable[[], float]] = {
            LOCAL: partial(job.seconds, ENVIRONMENT),
            BARE: job.bare,
            **job.in_each_state(home, url, IMMUTABLE),
            f"squashfuse, {COLD}": partial(squashfuse, is_cold=True),
            f"squashfuse, {SECOND}": partial(squashfuse, is_cold=False),
        }
        if has_variants:
            trusting = partial(job.on_new_machine, rig.build, url, [*IMMUTABLE, "--trust-listings"])
            contenders[f"{BEST_FLAGS}, new machine with `--trust-listings`"] = trusting
            contenders[f"{BEST_FLAGS}, {MACHINES} new machines at once"] = partial(start_together, job, statement)
        yield contenders


CASES = {
    "import-torch": Case(f"`{TORCH}`", "s", image, partial(starting, TORCH, has_variants=True)),
    "import-transformers": Case(f"`{TRANSFORMERS}`", "s", image, partial(starting, TRANSFORMERS, has_variants=False)),
    "import-formats": Case(f"`{FORMATS}`", "s", image, partial(starting, FORMATS, has_variants=False)),
}
