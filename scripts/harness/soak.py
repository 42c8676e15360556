"""The soak: sets up three mounts and a server, keeps the load running, and judges the end."""

import argparse
import contextlib
import itertools
import json
import math
import random
import signal
import statistics
import threading
import time
from collections.abc import Callable, Generator, Iterator
from functools import partial
from pathlib import Path
from typing import NoReturn

from . import programs, servers, session, soak_training
from .data import MIB, SETTLING_S
from .programs import PATIENCE_S, Program, Warmfs
from .session import FAILURES, TARGET, HarnessError, positive, say
from .soak_jobs import hinted_reads, joined_ranks
from .soak_load import ChangingFiles, FixedFiles, Kills, Writer

DESCRIPTION = """\
Runs a default mount, one with --ttl and an immutable one, which share a small cache with the joined
ranks of short runs, under readers, hints, writers and changes made behind their backs, with tracing
on and a cache server that is killed, frozen and started again. Every byte is checked, and the daemons'
memory and descriptors must stay flat. For a third as long again, their workers are then killed and
upgraded at random moments. It becomes root with sudo."""

DISK_SIZE = 32 * MIB
MEMORY_SIZE = 8 * MIB
TRACE_PERIOD_S = 10
TTL_S = 1
# How long after a change a mount with that TTL may give the old bytes. The kernel rounds it up.
STALE_S = TTL_S + 0.1

# The last quarter of the run may exceed the second by a fifth, and by this much.
SLACK = {"bytes of memory": 4 * MIB, "descriptors": 16}


class Actor(threading.Thread):
    """Repeats one step, which gives the bytes that it checked, until told to stop or until it fails."""

    def __init__(self, name: str, step: Callable[[random.Random], int], seed: int, stop: threading.Event) -> None:
        super().__init__(name=name, daemon=True)
        self.step, self.seeded, self.stop = step, random.Random(seed), stop
        self.steps = self.checked = 0
        self.last_step = time.monotonic()
        self.error: Exception | None = None

    def run(self) -> None:
        try:
            while not self.stop.is_set():
                self.checked += self.step(self.seeded)
                self.steps += 1
                self.last_step = time.monotonic()
        except FAILURES as error:
            self.error = error

    def check(self) -> None:
        if self.error:
            raise HarnessError(f"{self.name}, step {self.steps + 1}: {self.error}")
        if not (self.is_alive() or self.stop.is_set()):
            raise HarnessError(f"{self.name} has died: {self.error}")
        if time.monotonic() - self.last_step > PATIENCE_S:
            raise HarnessError(f"{self.name} has hung for {PATIENCE_S}s")


def come_and_go(command: list[programs.Argument], period_s: float) -> Generator[None, None, None]:
    """A server that serves, freezes, serves and dies, over and over. Each `next` lets it act."""

    def wait(seconds: float) -> Iterator[None]:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            yield

    while True:
        with Program(command) as server:
            for then, share in ((signal.SIGSTOP, 0.4), (signal.SIGCONT, 0.15), (signal.SIGKILL, 0.3)):
                yield from wait(period_s * share)
                if server.process.poll() is not None:
                    raise server.failure("died")
                server.process.send_signal(then)
        yield from wait(period_s * 0.15)


class Soak:
    def __init__(self, binary: Path, scratch: Path, duration_s: int, seed: int) -> None:
        self.binary, self.scratch, self.duration_s = binary, scratch, duration_s
        self.seeded = random.Random(seed)
        self.stop, self.kills = threading.Event(), Kills()
        self.mounts: dict[str, Warmfs] = {}
        self.actors: list[Actor] = []
        self.usage: dict[tuple[str, str], list[int]] = {}
        self.traced_reads = self.dropped_events = 0

    def start(self, stack: contextlib.ExitStack, address: str) -> None:
        source = self.scratch / "source"
        fixed, changing = FixedFiles(source / "fixed", self.seeded), ChangingFiles(source / "changing", self.seeded)
        time.sleep(SETTLING_S)
        flags = [f"--disk-size={DISK_SIZE}", f"--memory-size={MEMORY_SIZE}", f"--remote={address}"]
        for kind, root, flag in (
            ("live", source, "--grace=0"),
            ("ttl", source, f"--ttl={TTL_S}"),
            ("immutable", source / "fixed", "--immutable"),
        ):
            trace = f"--trace={self.scratch / kind}.json"
            mount = programs.warmfs(self.binary, root, self.scratch / kind, self.scratch / "cache", flag, trace, *flags)
            self.mounts[kind] = stack.enter_context(mount)
        live, ttl, immutable = (mount.path for mount in self.mounts.values())
        run: list[programs.Argument] = [
            self.binary,
            "run",
            "--immutable",
            f"--cache-dir={self.scratch / 'cache'}",
            *flags,
        ]
        steps: list[tuple[str, Callable[[random.Random], int]]] = [
            *[("reader of the live mount", partial(fixed.read, live / "fixed"))] * 2,
            *[("reader of the immutable mount", partial(fixed.read, immutable))] * 2,
            *[("reader of changing files", partial(changing.read, live / "changing", 0))] * 2,
            ("reader of the mount with a TTL", partial(fixed.read, ttl / "fixed")),
            ("reader of changing files, with a TTL", partial(changing.read, ttl / "changing", STALE_S)),
            (
                "hinted reader of the live mount",
                partial(hinted_reads, fixed, self.binary, live / "fixed", self.scratch / "live.list", self.kills),
            ),
            (
                "hinted reader of the immutable mount",
                partial(hinted_reads, fixed, self.binary, immutable, self.scratch / "immutable.list", self.kills),
            ),
            ("joined ranks", partial(joined_ranks, fixed, run, source / "fixed")),
            *[("writer", Writer(live / name, source / name, self.kills).step) for name in ("first", "second")],
            ("outside changer", changing.change),
        ]
        self.actors = [Actor(name, step, self.seeded.getrandbits(64), self.stop) for name, step in steps]
        stack.callback(self.stop_actors)
        for actor in self.actors:
            actor.start()

    def stop_actors(self) -> None:
        self.stop.set()
        deadline = time.monotonic() + 10
        for actor in self.actors:
            actor.join(max(0, deadline - time.monotonic()))

    def watch(self, server: Iterator[None]) -> None:
        start = time.monotonic()
        next_rotation = start + TRACE_PERIOD_S
        for _ in itertools.takewhile(lambda _: time.monotonic() - start < self.duration_s, server):
            time.sleep(0.25)
            for kind, mount in self.mounts.items():
                if mount.daemon.process.poll() is not None:
                    raise mount.daemon.failure("died")
                self.usage.setdefault((kind, "bytes of memory"), []).append(mount.memory())
                self.usage.setdefault((kind, "descriptors"), []).append(mount.descriptors())
            for actor in self.actors:
                actor.check()
            if time.monotonic() > next_rotation:
                self.rotate_traces()
                next_rotation = time.monotonic() + TRACE_PERIOD_S
                usage = "; ".join(f"{kind} {values[-1]:,} {what}" for (kind, what), values in self.usage.items())
                say(f"{time.monotonic() - start:.0f}s: {usage}")

    def disrupt(self, server: Iterator[None]) -> Iterator[tuple[bool, str]]:
        """Comes after the watch for leaks, which each new worker would hide."""
        deadline, rounds = time.monotonic() + max(5, self.duration_s / 3), 0
        for _ in itertools.takewhile(lambda _: time.monotonic() < deadline, server):
            for mount in self.mounts.values():
                # A worker that is killed within its first second counts towards the end of the mount.
                time.sleep(self.seeded.uniform(0.5, 1))
                self.kills.over = math.inf
                mount.kill_worker()
                mount.stats()
                self.kills.over = time.monotonic()
                time.sleep(self.seeded.uniform(0, 0.5))
                programs.run(self.binary, "upgrade", mount.path)
            rounds += 1
            for actor in self.actors:
                actor.check()
            if rounds % 4 == 0:
                self.rotate_traces()
        for kind, mount in self.mounts.items():
            restarts, descriptors = mount.stats()["restarts"], mount.descriptors()
            yield 0 < restarts == rounds, f"{kind} mount: {rounds} kills, {rounds} upgrades, {restarts} restarts"
            most = max(self.usage[kind, "descriptors"]) + SLACK["descriptors"]
            yield descriptors <= most, f"{kind} mount: {descriptors} descriptors after them"

    def rotate_traces(self) -> None:
        """Checks each trace and begins another, since ten minutes of one would fill a disk."""
        for kind, mount in self.mounts.items():
            trace = self.scratch / f"{kind}.json"
            programs.run(self.binary, "trace", "stop", mount.path)
            finished = trace.replace(self.scratch / "finished.json")
            programs.run(self.binary, "trace", "start", mount.path, trace)
            report = json.loads(programs.run(self.binary, "report", finished, "--json"))
            self.traced_reads += report["operations"].get("fs:read", {}).get("count", 0)
            self.dropped_events += report["dropped_events"]

    def judge_usage(self) -> Iterator[tuple[bool, str]]:
        """Each finding, and whether it is as it should be."""
        for (kind, what), values in self.usage.items():
            quarter = max(1, len(values) // 4)
            early, late = statistics.median(values[: 2 * quarter][-quarter:]), statistics.median(values[-quarter:])
            yield late <= 1.2 * early + SLACK[what], f"{kind} mount: {early:,.0f} {what}, later {late:,.0f}"
        for kind, mount in self.mounts.items():
            served = mount.bytes_by_tier()
            summary = ", ".join(f"{tier} {size / 1e6:,.0f} MB" for tier, size in served.items())
            yield all(served.values()), f"{kind} mount: served from {summary}"
        for kind in ("live", "immutable"):
            hinted = self.mounts[kind].stats()["read_ahead"]["hinted_files"]
            yield hinted > 0, f"{kind} mount: {hinted:,} files hinted"

    def judge_end(self) -> Iterator[tuple[bool, str]]:
        self.stop_actors()
        for actor in self.actors:
            actor.check()
            summary = f"{actor.name}: {actor.steps:,} steps, {actor.checked / 1e6:,.0f} MB checked"
            yield actor.steps > 0 and not actor.is_alive(), summary
        for kind, mount in self.mounts.items():
            log = mount.daemon.log()
            yield "panicked" not in log, f"{kind} mount: {len(log.splitlines())} lines of log"
        self.rotate_traces()
        yield self.traced_reads > 0, f"traces: {self.traced_reads:,} reads, {self.dropped_events:,} events dropped"
        used = sum(path.lstat().st_blocks * 512 for path in (self.scratch / "cache").rglob("*"))
        yield used <= 1.1 * DISK_SIZE, f"cache: {used / MIB:.1f} of {DISK_SIZE // MIB} MiB"

    def run(self) -> bool:
        address = f"127.0.0.1:{servers.free_port()}"
        serve: list[programs.Argument] = [self.binary, "serve", "--listen", address]
        serve += ["--cache-dir", self.scratch / "server", "--disk-size", 8 * DISK_SIZE]
        with contextlib.ExitStack() as stack:
            server = stack.enter_context(contextlib.closing(come_and_go(serve, min(60, self.duration_s / 2))))
            next(server)
            self.start(stack, address)
            try:
                self.watch(server)
                findings = [*self.judge_usage(), *self.disrupt(server), *self.judge_end()]
            finally:
                for kind, mount in self.mounts.items():
                    say(f"log of the {kind} mount:\n{mount.daemon.log()[-4000:]}")
        for is_right, finding in findings:
            print("ok    " if is_right else "FAILED", finding)
        return all(is_right for is_right, _ in findings)


def run() -> bool:
    parser = argparse.ArgumentParser(description=DESCRIPTION)
    parser.add_argument("--duration", type=positive, default=600, metavar="SECONDS", help="how long to run (600)")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="decides the files and the steps (0)")
    parser.add_argument(
        "--training",
        action="store_true",
        help="instead, kill and upgrade under PyTorch, also as joined ranks with --lookahead",
    )
    session.add_common_arguments(parser)
    arguments = parser.parse_args()
    if not arguments.inside:
        session.restart_inside(f"--binary={arguments.binary or session.build('--bin', 'warmfs') / 'warmfs'}")
    with session.scratch_directory(TARGET) as scratch:
        session.isolate_settings(scratch)
        if arguments.training:
            return soak_training.run(arguments.binary, scratch)
        return Soak(arguments.binary, scratch, arguments.duration, arguments.seed).run()


def main() -> NoReturn:
    session.exit_with(run)
