"""Cold mounts that start together and share a server, each with its own client of the source; and sealed entries."""

import contextlib
import secrets
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from .. import data, programs, servers
from ..data import MIB, Dataset
from ..results import Aim, Comparison, Outcome, Row, at_most, compare, gain, measure, number, problems
from ..rig import BASELINE, READERS, WARMFS, Build, Rig, require_size, whole
from ..session import say
from .case import Case
from .cold import COPIES

TABLE = "A cluster that starts at once"
SIZES = (4, 16)
ALONE = "one alone"
# Without what the kernel, as the source's client, reads ahead of the mounts.
ASKED_FOR = "{:.2f} asked for"

# Given a build's binary and an empty directory, it runs and gives its URL.
Server = Callable[[Path, Path], AbstractContextManager[str]]


@dataclass(frozen=True)
class Job:
    title: str
    dataset: Dataset
    # So slow that the source is the limit, and not the cores that all the machines share here.
    delay: str
    bandwidth: str | None = None
    has_own_order: bool = False


def jobs(rig: Rig) -> list[Job]:
    large, small = data.large_file(rig.work, rig.shrunk(32)), rig.tiny_files(300, 3)
    return [
        Job(f"one file of {large.size // MIB} MiB, 10 ms and 24 MB/s", large, "10ms", "24MB"),
        Job(f"{small.files} files in one order, 25 ms", small, "25ms"),
        Job(f"{small.files} files, each in its own order, 25 ms", small, "25ms", has_own_order=True),
    ]


def start_together(rig: Rig, job: Job, machines: int, url: str, build: Build) -> float:
    """The seconds that the slowest machine took."""
    rig.load(job.dataset)
    # In a new namespace, the server holds nothing.
    flags = (f"--remote={url}", "--remote-private", f"--namespace={secrets.token_hex(8)}")
    with contextlib.ExitStack() as stack:
        sources, mounts, pieces = [], [], {}
        for index in range(machines):
            path = rig.scratch / f"source{index}"
            source = programs.slow_source(rig.slowfs, job.dataset.root, path, job.delay, bandwidth=job.bandwidth)
            sources.append(stack.enter_context(source))
            mount = stack.enter_context(rig.new_machine(build, path, *flags, at=rig.scratch / f"machine{index}"))
            mounts.append(mount)
            pieces[mount.path] = whole(job.dataset.shuffled(index if job.has_own_order else 0))
        readings = rig.read_together(pieces, readers=min(READERS, job.dataset.files))
        for reading in readings:
            require_size(reading.size, job.dataset.size)
        copies = sum(source.counts()["bytes_read"] for source in sources) / job.dataset.size
        rig.expect(copies >= 1, "the server was not empty")
        asked_for = sum(mount.bytes_by_tier()["source"] for mount in mounts) / job.dataset.size
        rig.trial.counts |= {COPIES: copies, ASKED_FOR: asked_for}
        return max(reading.seconds for reading in readings)


def judged(value: float | None, aim: Aim | None) -> str:
    return "failed" if value is None else f"{value:.2f}" + (f" ({aim.verdict(value)})" if aim else "")


def cluster_row(server: str, job: Job, machines: int, outcomes: dict[str, Outcome], *, has_leases: bool) -> Row:
    ours, alone, baseline = outcomes[WARMFS], outcomes[ALONE], outcomes.get(BASELINE)
    slowdown = ours.value / alone.value if ours.value and alone.value else None
    cells = {
        "Server": server,
        "Job, and source": job.title,
        "Mounts": str(machines),
        "Copies read": judged(ours.counts().get(COPIES), at_most(1.15) if has_leases else None),
        "Asked for": judged(ours.counts().get(ASKED_FOR), None),
        "Slowest mount": f"{number(ours.value)} s",
        "Times one alone": judged(slowdown, at_most(1.5) if has_leases else None),
        "Baseline": f"{judged(baseline.counts().get(COPIES), None)} copies, {number(baseline.value)} s"
        if baseline
        else "",
        "Gain": gain(ours.value, baseline.value if baseline else None, less_is_better=True),
        "Problems": problems(outcomes),
    }
    return Row(TABLE, cells, not cells["Problems"])


def cluster(title: str, server: Server, rig: Rig, all_jobs: list[Job], *, has_leases: bool) -> Iterator[Row]:
    with contextlib.ExitStack() as stack:
        # Leases are the work of `warmfs serve`, so only then does each build need its own server.
        urls: dict[Build, str] = {}
        for build in rig.builds():
            is_shared = bool(urls) and not has_leases
            home = stack.enter_context(rig.empty_directory())
            urls[build] = urls[rig.build] if is_shared else stack.enter_context(server(build.binary, home))

        def seconds(job: Job, machines: int, build: Build) -> float:
            return start_together(rig, job, machines, urls[build], build)

        for job in all_jobs:
            say(f"{title}, {job.title}")
            alone = measure(rig, {ALONE: partial(seconds, job, 1, rig.build)}, "s")
            for machines in SIZES:
                outcomes = measure(rig, rig.each_build(partial(seconds, job, machines)), f"s for {machines}")
                yield cluster_row(title, job, machines, outcomes | alone, has_leases=has_leases)


def sealed(rig: Rig, dataset: Dataset) -> Iterator[Row]:
    with rig.empty_directory() as home, servers.nginx(home) as url:
        secret = home / "secret"
        secret.touch(0o600)
        secret.write_text(secrets.token_hex(32))
        filled = set()

        def epoch(name: str, build: Build, *more_flags: str) -> float:
            flags = (f"--remote={url}/{name}", *more_flags)
            if name not in filled:
                rig.fill_remote(build, dataset, *flags)
                filled.add(name)
            rig.load(dataset)
            with rig.source(dataset) as source, rig.new_machine(build, source.path, *flags) as mount:
                reading = rig.read_files(mount.path, dataset)
                rig.expect_served(mount, "http", dataset.size)
                return reading.pieces / reading.seconds

        contenders = {
            WARMFS: partial(epoch, "sealed", rig.build, f"--secret-file={secret}"),
            "no secret": partial(epoch, "plain", rig.build),
        }
        if rig.baseline:
            contenders["baseline, no secret"] = partial(epoch, BASELINE, rig.baseline)
        title = f"New machine, warm nginx, {dataset.files:,} files of 20-200 KB, `--secret-file`"
        yield from compare(rig, Comparison("Sealed entries", title, "files/s", contenders, "no secret", Aim(0.85)))


def on(title: str, server: Server, *installs: str, has_leases: bool) -> Case[list[Job]]:
    return Case(partial(cluster, title, server, has_leases=has_leases), jobs, installs)


CASES: dict[str, Case[list[Job]] | Case[Dataset]] = {
    "cluster-serve": on("`warmfs serve`", servers.warmfs_serve, has_leases=True),
    "cluster-hash": on("nginx-hash.conf, three servers", servers.nginx_hash, has_leases=True),
    "cluster-nginx": on("nginx", lambda _, home: servers.nginx(home), has_leases=False),
    "cluster-seaweedfs": on("SeaweedFS", lambda _, home: servers.seaweedfs(home), "seaweedfs", has_leases=False),
    "secret": Case(sealed, Rig.small_files),
}
