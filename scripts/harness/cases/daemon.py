"""What the daemon itself costs: its start, its memory, the pause after a kill, and several machines at once."""

import contextlib
import re
import statistics
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from .. import data, programs, servers
from ..data import Dataset
from ..programs import Program, Warmfs
from ..results import COPIES
from ..rig import Build, Rig, require_size, whole
from ..session import HarnessError
from .case import Case, Contenders

STARTS = 10
IDLE_S = 5
MACHINES = 4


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


def memory(flags: list[str], rig: Rig, dataset: Dataset) -> Iterator[Contenders]:
    """The growth of all that the daemon holds, with the memory tier off, on a stat of every file in a local tree."""

    def bytes_per_file(build: Build) -> float:
        with rig.empty_directory() as cache, rig.warmfs(build, dataset.root, cache, "--memory-size=0", *flags) as mount:
            before = mount.memory()
            stat_all(mount.path, dataset)
            growth = mount.memory() - before
            rig.trial.counts["{:,.0f} ms pause after a kill"] = pause_after_kill(rig, mount, mount.path / "d0000000")
            return growth / dataset.files

    yield rig.each_build(bytes_per_file)


def run_start(rig: Rig, dataset: Dataset) -> Iterator[Contenders]:
    def milliseconds(build: Build) -> float:
        starts = []
        with rig.empty_directory() as cache:
            launcher = rig.launcher(build, dataset.root, cache, "--immutable")
            for _ in range(STARTS):
                start = time.time()
                starts.append(1000 * (float(programs.run(*launcher, "date", "+%s.%N")) - start))
            kind = programs.run(*launcher, "stat", "--file-system", "--format=%T", dataset.root)
        rig.expect(kind.startswith("fuse"), "the command saw no mount")
        return statistics.median(starts)

    yield rig.each_build(milliseconds)


def idle_run(rig: Rig, dataset: Dataset) -> Iterator[Contenders]:
    def system_calls(build: Build) -> float:
        launcher = rig.launcher(build, dataset.root, caches[build], "--immutable")
        summary = rig.scratch / "strace"
        programs.run("strace", "-f", "-c", "-U", "calls", "-o", summary, *launcher, "sleep", IDLE_S)
        script = (
            """sleep "$1"; cat /proc/"$("$2" stats --json "$3" | sed -n 's/.*"pid": \\([0-9]*\\).*/\\1/p')"/status"""
        )
        status = programs.run(*launcher, "sh", "-ec", script, "sh", IDLE_S, build.binary, dataset.root)
        rig.trial.counts["{:.0f} MiB"] = int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024
        return int(summary.read_text().split()[-2])

    caches = {build: rig.filled_cache(build, dataset) for build in rig.builds()}
    yield rig.each_build(system_calls)


def cluster(rig: Rig, dataset: Dataset) -> Iterator[Contenders]:
    """Cold mounts that share `warmfs serve`. Each has its own client of the source, and its own order."""

    def slowest(build: Build) -> float:
        rig.load(dataset)
        with contextlib.ExitStack() as stack:
            url = stack.enter_context(servers.warmfs_serve(build.binary, stack.enter_context(rig.empty_directory())))
            flags = [*rig.remote_flags(url), "--namespace=cluster"]
            sources, pieces = [], {}
            for index in range(MACHINES):
                path = rig.scratch / f"client{index}"
                sources.append(stack.enter_context(programs.slow_source(rig.slowfs, dataset.root, path, "25ms")))
                mount = stack.enter_context(rig.new_machine(build, path, *flags, at=rig.scratch / f"machine{index}"))
                pieces[mount.path] = whole(dataset.shuffled(index))
            readings = rig.read_together(pieces)
            for reading in readings:
                require_size(reading.size, dataset.size)
            counts = [source.counts() for source in sources]
            rig.trial.counts[COPIES] = sum(each["bytes_read"] for each in counts) / dataset.size
            rig.trial.counts["{:.1f} stats a file"] = sum(each["stat"] for each in counts) / dataset.files
            return max(reading.seconds for reading in readings)

    yield rig.each_build(slowest)


def empty_files(rig: Rig) -> Dataset:
    return data.empty_files(rig.work, rig.shrunk(100_000))


def idle_case(entries: int) -> Case[Dataset]:
    def files(rig: Rig) -> Dataset:
        return data.sized_files(rig.work, rig.shrunk(entries), rig.shrunk(entries // 1000), 10, 100)

    title = f"A run that is idle for {IDLE_S} s, on a cache of {entries:,} entries"
    return Case(title, "system calls", files, idle_run, aim="under 5,000, and 30 MiB", is_slow=True)


def few_files(rig: Rig) -> Dataset:
    return rig.tiny_files(300, 3)


CASES: dict[str, Case[Any]] = {
    "run": Case("`warmfs run`, until the command starts", "ms", few_files, run_start, aim="under 50 ms"),
    "memory": Case("A stat of each of 100,000 files, no flags", "bytes a file", empty_files, partial(memory, [])),
    "memory-immutable": Case("The same, `--immutable`", "bytes a file", empty_files, partial(memory, ["--immutable"])),
    "cluster": Case(f"{MACHINES} machines read 300 files through one server, 25 ms source", "s", few_files, cluster),
    "idle-50k": idle_case(50_000),
    "idle-500k": idle_case(500_000),
}
