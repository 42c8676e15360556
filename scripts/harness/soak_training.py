"""A real PyTorch DataLoader, whose mount is killed and upgraded for as long as it runs."""

import contextlib
import json
import os
import signal
import time
from pathlib import Path

from . import programs
from .data import SETTLING_S
from .programs import Argument, Program
from .session import JOBS, TORCH_PYTHON, HarnessError

IMAGES = 2000
CLASSES = 10
EPOCHS = 3
RANKS = 2


def job(root: Path, epochs: int, step_s: float) -> list[Argument]:
    flags: list[Argument] = ["--workers", 4, "--batch-size", 32, "--digest", "--step-time", str(step_s)]
    return [TORCH_PYTHON, "-s", "-B", JOBS / "train.py", root, *flags, "--steps", *[0] * epochs]


def digests(output: str) -> list[tuple[int, int]]:
    return [(epoch["images"], epoch["digest"]) for epoch in map(json.loads, output.splitlines())]


def drop_pages(directory: Path) -> None:
    """Otherwise the kernel would serve the later epochs alone."""
    for path in directory.iterdir():
        with path.open("rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def joined_ranks(binary: Path, source: Path, cache: Path, expected: list[tuple[int, int]]) -> bool:
    """Ranks with lookahead, whose shared worker is killed. Between them they must see each image once an epoch."""
    launcher: list[Argument] = [binary, "run", "--job=soak", "--lookahead", f"--cache-dir={cache}", source, "--"]
    with contextlib.ExitStack() as stack:
        commands: list[list[Argument]] = [
            ["env", f"RANK={rank}", *launcher, *job(source, EPOCHS, 0.2), "--ranks", RANKS] for rank in range(RANKS)
        ]
        ranks = [stack.enter_context(Program(command)) for command in commands]
        kills = hinted = 0
        time.sleep(1.5)
        while all(len(rank.output().splitlines()) < EPOCHS - 1 and rank.process.poll() is None for rank in ranks):
            stats = json.loads(programs.run(binary, "stats", source, "--json"))
            hinted += stats["read_ahead"]["hinted_files"]
            os.kill(stats["pid"], signal.SIGKILL)
            kills += 1
            time.sleep(1.5)
        for rank in ranks:
            if rank.wait() != 0:
                raise rank.failure("failed")
        epochs = zip(*(digests(rank.output()) for rank in ranks), strict=True)
        totals = [(sum(images for images, _ in epoch), sum(digest for _, digest in epoch)) for epoch in epochs]
    is_right = kills > 0 and hinted > 0 and totals == expected
    print("ok    " if is_right else "FAILED", f"{RANKS} joined ranks: {hinted:,} files hinted, through {kills} kills")
    return is_right


def run(binary: Path, scratch: Path) -> bool:
    if not TORCH_PYTHON.exists():
        raise HarnessError("PyTorch is missing: run scripts/setup torch")
    source, is_right = scratch / "images", True
    source.mkdir()
    programs.run(TORCH_PYTHON, "-I", JOBS / "images.py", source, IMAGES, CLASSES)
    expected = digests(programs.run(*job(source, 1, 0))) * EPOCHS
    time.sleep(SETTLING_S)
    for kind, flag in (("live", "--grace=0"), ("immutable", "--immutable")):
        with (
            programs.warmfs(binary, source, scratch / kind, scratch / f"{kind}-cache", flag) as mount,
            Program(job(mount.path, EPOCHS, 0.1)) as training,
        ):
            training.wait_until(lambda: mount.bytes_by_tier()["source"] > 0, 0.2)
            rounds = 0
            while training.process.poll() is None:
                mount.kill_worker()
                drop_pages(mount.path / f"class{rounds % CLASSES:03}")
                programs.run(binary, "upgrade", mount.path)
                rounds += 1
                time.sleep(1)
            if training.wait() != 0:
                raise training.failure("failed")
            is_same = rounds > 0 and digests(training.output()) == expected
        summary = f"{EPOCHS} epochs of {IMAGES:,} images as in the source, through {rounds} kills and upgrades"
        print("ok    " if is_same else "FAILED", f"{kind} mount: {summary}")
        is_right &= is_same
    return joined_ranks(binary, source, scratch / "ranks-cache", expected) and is_right
