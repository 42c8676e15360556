"""The soak's whole jobs: ranks that share one run, and a reader that says what it will read."""

import hashlib
import random
import signal
import time
from contextlib import ExitStack
from pathlib import Path

from .programs import PATIENCE_S, Argument, Program
from .session import HarnessError
from .soak_load import FixedFiles, Kills, compare, read_whole

FILES_OF_A_JOB = 30


def joined_ranks(fixed: FixedFiles, launcher: list[Argument], directory: Path, seeded: random.Random) -> int:
    """Two ranks join a first, which ends or is killed while they read. `launcher` is `warmfs run` and its flags."""
    files = seeded.sample(fixed.files, FILES_OF_A_JOB)
    job: list[Argument] = [*launcher, f"--job=soak-{seeded.getrandbits(64)}", directory, "--", "sh", "-ec"]
    reading = 'readlink /proc/self/ns/mnt; cd "$1"; shift; sleep 0.2; sha256sum "$@"'
    with ExitStack() as stack:
        first = stack.enter_context(Program([*job, "readlink /proc/self/ns/mnt; exec sleep 600"]))
        first.wait_until(lambda: "\n" in first.output())
        ranks = [stack.enter_context(Program([*job, reading, "sh", directory, *dict(files)])) for _ in range(2)]
        first.wait_until(lambda: all("\n" in rank.output() or rank.process.poll() is not None for rank in ranks))
        time.sleep(seeded.uniform(0, 0.3))
        first.process.send_signal(seeded.choice([signal.SIGTERM, signal.SIGKILL]))
        sums = [f"{hashlib.sha256(content).hexdigest()}  {name}" for name, content in files]
        for rank in ranks:
            if rank.wait(PATIENCE_S) != 0:
                raise rank.failure("failed")
            if wrong := set(rank.output().splitlines()) ^ {first.output().strip(), *sums}:
                raise HarnessError(f"a rank had another namespace, or read other bytes: {sorted(wrong)}")
    return len(ranks) * sum(len(content) for _, content in files)


def hinted_reads(
    fixed: FixedFiles, binary: Path, mount: Path, listed: Path, kills: Kills, seeded: random.Random
) -> int:
    """Reads a list that `prefetch --follow` keeps ahead of. Some lists name a missing file, and some are abandoned."""
    files = seeded.sample(fixed.files, FILES_OF_A_JOB)
    names = [name for name, _ in files]
    if seeded.random() < 0.3:
        names.insert(seeded.randrange(len(names)), "missing")
    listed.write_text("".join(f"{name}\n" for name in names))
    if seeded.random() < 0.3:
        files = files[: seeded.randrange(len(files))]
    began = time.monotonic()
    with Program([binary, "prefetch", mount, "--files-from", listed, "--follow"]) as follower:
        time.sleep(0.2)
        for name, content in files:
            compare(mount / name, read_whole(mount / name, seeded), content)
        if follower.process.poll() and "missing" not in names and began > kills.over:
            raise follower.failure("failed")
    return sum(len(content) for _, content in files)
