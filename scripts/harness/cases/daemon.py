"""What the daemon itself costs: memory for each known file, the pause after a kill, and the start of `warmfs run`."""

import statistics
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from .. import data, programs
from ..data import MIB, Dataset
from ..programs import Program, Warmfs
from ..results import Comparison, Row, at_most, compare
from ..rig import WARMFS, Build, Rig
from ..session import HarnessError
from .case import Case

TABLE = "The daemon"
KEEPER = "keeper {:.1f} MiB"
PAUSE = "{:,.0f} ms pause after a kill"
STARTS = 10


def stat_all(path: Path, dataset: Dataset) -> None:
    # Only a stat tells a file's size.
    if programs.run("find", path, "-type", "f", "-printf", "%s") != "0" * dataset.files:
        raise HarnessError(f"{path} does not show {dataset.files:,} empty files")


def pause_after_kill(rig: Rig, mount: Warmfs, directory: Path) -> float:
    """Milliseconds from a kill of the worker until a program that starts at that moment has listed `directory`."""
    before = mount.stats()["restarts"]
    mount.kill_worker()
    start = time.monotonic()
    # The kernel may keep a listing, but cannot know that this name is absent.
    with Program(["env", "LC_ALL=C", "ls", "-U", directory / f"absent-{before}", directory]) as program:
        program.wait()
        seconds = time.monotonic() - start
        has_answered = "No such file" in program.log() and program.output().count("\n") > 1
        rig.expect(has_answered and program.log().count("\n") == 1, f"after a kill: {program.log().strip()}")
    rig.expect(mount.stats()["restarts"] == before + 1, "the worker was not restarted once")
    return 1000 * seconds


def memory(rig: Rig, trees: tuple[Dataset, Dataset]) -> Iterator[Row]:
    """The growth of all that the daemon holds, with the memory tier off, on a stat of every file in a local tree."""

    def bytes_per_file(dataset: Dataset, flags: list[str], build: Build) -> float:
        with rig.empty_directory() as cache, rig.warmfs(build, dataset.root, cache, "--memory-size=0", *flags) as mount:
            before, start = mount.memory(), time.monotonic()
            stat_all(mount.path, dataset)
            rig.trial.counts["{:.1f} s"] = time.monotonic() - start
            growth = mount.memory() - before
            if len(mount.processes()) > 1:
                rig.trial.counts[KEEPER] = programs.resident_bytes(mount.daemon.process.pid) / MIB
                directory = next(dataset.root.rglob("d0*")).relative_to(dataset.root)
                rig.trial.counts[PAUSE] = pause_after_kill(rig, mount, mount.path / directory)
            return growth / dataset.files

    stat_all(trees[-1].root, trees[-1])
    aims = {KEEPER: at_most(10), PAUSE: at_most(1000)}
    for kind, flags in (("live", []), ("`--immutable`", ["--immutable"])):
        for dataset in trees:
            title = f"A stat of each of {dataset.files:,} files, {kind}"
            contenders = rig.each_build(partial(bytes_per_file, dataset, flags))
            aim = at_most(400) if dataset is trees[-1] else None
            comparison = Comparison(TABLE, title, "bytes a file", contenders, None, aim, True, aims, rounds=1)
            yield from compare(rig, comparison)


def restart(rig: Rig, dataset: Dataset) -> Iterator[Row]:
    def pause(*flags: str) -> float:
        with rig.empty_directory() as cache, rig.warmfs(rig.build, dataset.root, cache, *flags) as mount:
            rig.read_files(mount.path, dataset)
            return pause_after_kill(rig, mount, mount.path / "d0000")

    for kind, flags in (("live", []), ("`--immutable`", ["--immutable"])):
        title = f"Pause after a kill of the worker, {dataset.files:,} files cached, {kind}"
        contenders = {WARMFS: partial(pause, *flags)}
        yield from compare(rig, Comparison(TABLE, title, "ms", contenders, None, at_most(1000), less_is_better=True))


def run_start(rig: Rig, dataset: Dataset) -> Iterator[Row]:
    def start_time() -> float:
        starts, totals = [], []
        with rig.empty_directory() as cache:
            command = [rig.build.binary, "run", "--immutable", "--quiet", f"--cache-dir={cache}", dataset.root, "--"]
            for _ in range(STARTS):
                start = time.time()
                began = float(programs.run(*map(str, command), "date", "+%s.%N"))
                starts.append(1000 * (began - start))
                totals.append(1000 * (time.time() - start))
            kind = programs.run(*map(str, command), "stat", "--file-system", "--format=%T", dataset.root)
        rig.expect(kind.startswith("fuse"), "the command saw no mount")
        rig.trial.counts["{:.0f} ms until it has ended"] = statistics.median(totals)
        return statistics.median(starts)

    title = "`warmfs run` on a local directory, until the command starts"
    return compare(rig, Comparison(TABLE, title, "ms", {WARMFS: start_time}, None, at_most(200), less_is_better=True))


CASES: dict[str, Case[Dataset] | Case[tuple[Dataset, Dataset]]] = {
    "restart": Case(restart, lambda rig: rig.tiny_files(6_000, 40)),
    "run": Case(run_start, lambda rig: rig.tiny_files(6_000, 40)),
    "memory": Case(memory, lambda rig: data.empty_files(rig.work, rig.memory_files // 10)),
}
