"""`import torch, torchvision` from an environment on a slow source, which is cached at its own path."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

from .. import programs, servers
from ..data import SETTLING_S
from ..programs import SlowSource
from ..results import BARE, LOCAL, Comparison, Row, at_most, compare
from ..rig import Build, Rig
from ..session import TORCH_PYTHON
from .case import Case
from .cold import STATS, TABLE

ENVIRONMENT = TORCH_PYTHON.parents[1]
STATEMENT = "import torch, torchvision"
TITLE = f"`{STATEMENT}`"


def import_time() -> float:
    os.sync()
    start = time.monotonic()
    programs.run(TORCH_PYTHON, "-I", "-B", "-c", STATEMENT)
    return time.monotonic() - start


def compile_environment(_: Rig) -> Path:
    """So that no contender has bytecode to make."""
    marker = ENVIRONMENT / "compiled"
    if not marker.exists():
        programs.run(TORCH_PYTHON, "-I", "-c", STATEMENT)
        marker.touch()
        time.sleep(SETTLING_S)
    return ENVIRONMENT


@contextlib.contextmanager
def slow_environment(rig: Rig) -> Iterator[SlowSource]:
    """The environment at its own path, 2 ms away."""
    backing = rig.scratch / "environment"
    backing.mkdir(exist_ok=True)
    with programs.bound(ENVIRONMENT, backing), programs.slow_source(rig.slowfs, backing, ENVIRONMENT, "2ms") as source:
        yield source


def through_warmfs(rig: Rig, build: Build, tier: str, *flags: str) -> float:
    with slow_environment(rig) as source, rig.new_machine(build, ENVIRONMENT, *flags, at=ENVIRONMENT) as mount:
        seconds = import_time()
        counts, stats = source.counts(), mount.stats()
        rig.trial.counts |= {"{:,.0f} MB from the source": counts["bytes_read"] / 1e6, STATS: counts["stat"]}
        rig.count_read_ahead(mount)
        served = {name: totals["bytes_read"] for name, totals in stats["tiers"].items()}
        rig.expect(served[tier] > 0, f"the {tier} tier served nothing")
        # Each machine guesses differently, so read-ahead may go to the source for what the job never reads.
        waited_for = served["source"] - stats.get("read_ahead", {}).get("bytes_fetched", 0)
        rig.expect(tier == "source" or waited_for <= served[tier] / 20, f"the source served {waited_for:,} bytes")
        return seconds


def first_import(rig: Rig, _: Path) -> Iterator[Row]:
    def bare() -> float:
        with slow_environment(rig):
            return import_time()

    import_time()
    contenders = rig.each_build(lambda build: through_warmfs(rig, build, "source")) | {BARE: bare}
    title = f"{TITLE}, the environment on a 2 ms source"
    yield from compare(rig, Comparison(TABLE, title, "s", contenders, BARE, at_most(0.5), less_is_better=True))


def new_machine(rig: Rig, _: Path) -> Iterator[Row]:
    with rig.empty_directory() as home, servers.nginx(home) as url:

        def through(tier: str, build: Build) -> float:
            return through_warmfs(rig, build, tier, f"--remote={url}/{build.name}", "--remote-private")

        # The first machine runs the same job. That also brings the local copy into RAM.
        for build in rig.builds():
            through("source", build)
        contenders = rig.each_build(lambda build: through("http", build)) | {LOCAL: import_time}
        title = f"{TITLE} on a new machine, with a warm nginx"
        yield from compare(rig, Comparison(TABLE, title, "s", contenders, LOCAL, at_most(1.5), less_is_better=True))


CASES = {
    "import": Case(first_import, compile_environment, ("torch",)),
    "import-remote": Case(new_machine, compile_environment, ("torch",)),
}
