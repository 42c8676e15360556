"""A real ImageFolder job, and the share of its time in which the accelerator works."""

import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from .. import data, programs, servers
from ..data import Dataset
from ..programs import Argument
from ..results import BARE, LOCAL, Aim, Outcome, Row, gain, measure, problems
from ..rig import BASELINE, FILLING_READERS, WARMFS, Build, Rig
from ..session import JOBS, TORCH_PYTHON, HarnessError
from .case import Case

TABLE = "Training"
DELAY = "10ms"
WORKERS = 3
BATCH_SIZE = 32
# The local disk keeps up with this, and the source gives about a seventh of it.
STEP_S = 0.06

WHOLE = 0
# Enough of an epoch whose pace is steady. The workers deliver together, so these are multiples of their number.
SLOW_STEPS = 4 * WORKERS
QUICK_STEPS = 20 * WORKERS

LATER = "later epochs {:.0%}"
SCAN = "scan {:.1f} s"
NEW_MACHINE = ", new machine"


def job(root: Path, *steps: int, step_s: float = STEP_S) -> list[Argument]:
    flags: list[Argument] = ["--workers", WORKERS, "--batch-size", BATCH_SIZE, "--step-time", str(step_s)]
    return [TORCH_PYTHON, "-I", "-B", JOBS / "train.py", root, *flags, "--steps", *steps]


def train(rig: Rig, dataset: Dataset, root: Path, *steps: int, pfio: str | None = None) -> list[float]:
    """The utilisation of each epoch."""
    output = programs.run(*job(root, *steps), *(["--pfio", pfio] if pfio else []))
    epochs = [json.loads(line) for line in output.splitlines()]
    expected = [min(dataset.files, limit * BATCH_SIZE or dataset.files) for limit in steps]
    if [epoch["images"] for epoch in epochs] != expected:
        raise HarnessError(f"the job should have had epochs of {expected} images: {output}")
    rig.trial.counts.setdefault(SCAN, epochs[0]["scan_s"])
    return [epoch["utilisation"] for epoch in epochs]


def two_epochs(rig: Rig, dataset: Dataset, root: Path, first_steps: int, later_steps: int) -> float:
    first, rig.trial.counts[LATER] = train(rig, dataset, root, first_steps, later_steps)
    return first


def peer_epochs(rig: Rig, dataset: Dataset, root: Path, source: programs.SlowSource, pfio: str | None = None) -> float:
    """A peer fetches a file when it is asked for, so the rest of its first epoch can be read untimed, and faster."""
    [first] = train(rig, dataset, root, SLOW_STEPS, pfio=pfio)
    rig.read_files(root, dataset, readers=FILLING_READERS, pfio=pfio)
    before = source.counts()["bytes_read"]
    [rig.trial.counts[LATER]] = train(rig, dataset, root, QUICK_STEPS, pfio=pfio)
    rig.expect(source.counts()["bytes_read"] == before, "a later epoch read from the source")
    return first


def training(rig: Rig, dataset: Dataset) -> Iterator[Row]:
    def local() -> float:
        rig.load(dataset)
        return two_epochs(rig, dataset, dataset.root, QUICK_STEPS, QUICK_STEPS)

    def bare() -> float:
        with rig.cold_source(dataset, DELAY) as source:
            return two_epochs(rig, dataset, source.path, SLOW_STEPS, SLOW_STEPS)

    def rclone() -> float:
        with (
            rig.empty_directory() as cache,
            rig.cold_source(dataset, DELAY) as source,
            rig.rclone(source.path, cache) as path,
        ):
            # The job's own scan would take minutes, as rclone stats one file at a time. No scan is in the figures.
            with ThreadPoolExecutor(FILLING_READERS) as threads:
                list(threads.map(os.listdir, path.iterdir()))
            first = peer_epochs(rig, dataset, path, source)
            del rig.trial.counts[SCAN]
            return first

    def pfio() -> float:
        with rig.empty_directory() as home, servers.nginx(home) as url, rig.cold_source(dataset, DELAY) as source:
            return peer_epochs(rig, dataset, source.path, source, f"{url}/pfio")

    def warmfs(build: Build, tier: str = "source", *flags: str) -> float:
        with rig.cold_source(dataset, DELAY) as source, rig.new_machine(build, source.path, *flags) as mount:
            first = two_epochs(rig, dataset, mount.path, WHOLE, QUICK_STEPS)
            rig.expect_served(mount, tier, dataset.size)
            return first

    def new_machine(build: Build) -> float:
        with rig.empty_directory() as home, servers.nginx(home) as url:
            rig.fill_remote(build, dataset, f"--remote={url}")
            return warmfs(build, "http", f"--remote={url}")

    contenders = {LOCAL: local, BARE: bare, "rclone": rclone, "pfio": pfio, **rig.each_build(warmfs)}
    contenders |= {build.name + NEW_MACHINE: partial(new_machine, build) for build in rig.builds()}
    outcomes = measure(rig, contenders, "in the first epoch")
    shown = {name: outcome for name, outcome in outcomes.items() if not name.startswith(BASELINE)}
    for name in shown:
        yield training_row(name, outcomes)
    shares = {name: [each.value, each.counts()[LATER]] for name, each in shown.items() if not each.doubts()}
    title = f"An ImageFolder job on {dataset.files:,} JPEG files, whose source takes 10 ms a call"
    programs.run(TORCH_PYTHON, "-I", JOBS / "plot.py", rig.plot, title, json.dumps(shares))


def training_row(name: str, outcomes: dict[str, Outcome]) -> Row:
    def shares(outcome: Outcome) -> list[str]:
        return ["failed"] * 2 if outcome.value is None else [f"{outcome.value:.0%}", f"{outcome.counts()[LATER]:.0%}"]

    ours, its_baseline = outcomes[name], name.replace(WARMFS, BASELINE)
    baseline = outcomes.get(its_baseline) if its_baseline != name else None
    scan_s = ours.counts().get(SCAN)
    cells = {
        "Reading from": name,
        "First epoch": shares(ours)[0],
        "Later epochs": shares(ours)[1],
        "Aim, first epoch": Aim(75).verdict(100 * ours.value) if name.startswith(WARMFS) and ours.value else "",
        "Scan before it": "" if scan_s is None else f"{scan_s:.1f} s",
        "Baseline": ", then ".join(shares(baseline)) if baseline else "",
        "Gain": gain(ours.value, baseline.value if baseline else None),
        "Problems": problems({each: outcomes[each] for each in (name, its_baseline) if each in outcomes}),
    }
    return Row(TABLE, cells, not cells["Problems"])


CASES = {"training": Case(training, lambda rig: data.images(rig.work, rig.shrunk(10_240)), ("torch", "rclone"))}
