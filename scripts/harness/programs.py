"""Starting and stopping the programs that are measured: warmfs, the slow source, and the peers."""

import contextlib
import json
import os
import re
import select
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from .session import TOOLS, HarnessError, uninterrupted

Argument = str | int | Path

PATIENCE_S = 60
RUN_LIMIT_S = 900

RCLONE = TOOLS / "rclone/bin/rclone"
RCLONE_FLAGS = (
    *("--vfs-cache-mode", "full", "--vfs-cache-max-age", "8760h", "--dir-cache-time", "8760h"),
    *("--attr-timeout", "8760h", "--poll-interval", "0", "--vfs-fast-fingerprint", "--no-checksum"),
    *("--vfs-read-ahead", "128M", "--max-read-ahead", "1M"),
)


def run(*command: Argument) -> str:
    """Runs a program that must succeed, and gives its standard output."""
    with Program(command) as program:
        if program.wait() != 0:
            raise program.failure("failed")
        return program.output()


class Program:
    """A running program, stopped when its `with` block ends."""

    def __init__(self, command: Sequence[Argument], mountpoint: Path | None = None) -> None:
        self.command = [str(part) for part in command]
        self.mountpoint = mountpoint
        # A mount may lie over another, as when a directory is cached at its own path.
        self.mounts_below = mounts_at(mountpoint) if mountpoint else 0
        # Unlike pipes, files in memory need no thread to drain them.
        self.stdout, self.stderr = os.memfd_create("stdout"), os.memfd_create("stderr")
        # In its own session, Ctrl-C does not reach it before those that depend on it. It still ends if we are killed.
        self.process = subprocess.Popen(
            ["setpriv", "--pdeathsig", "TERM", *self.command],
            stdin=subprocess.DEVNULL,
            stdout=self.stdout,
            stderr=self.stderr,
            start_new_session=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with uninterrupted():
            self.stop()
            os.close(self.stdout)
            os.close(self.stderr)

    def wait(self, seconds: float = RUN_LIMIT_S) -> int:
        """Gives the exit status as soon as there is one. `Popen.wait` would poll, and be up to 50 ms late."""
        if self.process.returncode is None:
            with open(os.pidfd_open(self.process.pid), "rb", buffering=0) as process:
                select.select([process], [], [], seconds)
        return self.process.wait(0)

    def stop(self, how: signal.Signals = signal.SIGTERM) -> int:
        """Gives the exit status."""
        self.process.send_signal(signal.SIGCONT)
        self.process.send_signal(how)
        try:
            self.wait(PATIENCE_S / 4)
        except subprocess.TimeoutExpired:
            os.killpg(self.process.pid, signal.SIGKILL)
        if self.mountpoint and self.is_mounted():
            subprocess.run(["umount", "--force", "--lazy", "--no-canonicalize", self.mountpoint], check=False)
        return self.process.wait(PATIENCE_S)

    def is_mounted(self) -> bool:
        return self.mountpoint is not None and mounts_at(self.mountpoint) > self.mounts_below

    def output(self) -> str:
        return contents(self.stdout)

    def log(self) -> str:
        return contents(self.stderr)

    def failure(self, what: str) -> HarnessError:
        return HarnessError(f"`{' '.join(self.command)}` {what}\n{self.log()[-2000:]}".rstrip())

    def wait_until(self, condition: Callable[[], bool], interval_s: float = 0.005) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while not condition():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise self.failure("is not ready")
            time.sleep(interval_s)


def contents(descriptor: int) -> str:
    # The program shares the file's position, which must not move.
    return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")


def mounts_at(path: Path) -> int:
    """Never touches the mount, which would warm it."""
    escaped = b"".join(b"\\%03o" % byte if byte in b" \t\n\\" else bytes([byte]) for byte in bytes(path))
    return sum(line.split(b" ")[1] == escaped for line in Path("/proc/self/mounts").read_bytes().splitlines())


@contextlib.contextmanager
def mounted(mountpoint: Path, *command: Argument) -> Iterator[Program]:
    mountpoint.mkdir(exist_ok=True)
    with Program(command, mountpoint) as program:
        program.wait_until(program.is_mounted)
        # This returns once the filesystem answers.
        os.statvfs(mountpoint)
        yield program


class Warmfs:
    """A running mount. `daemon` is the keeper, whose child, the worker, answers the requests."""

    def __init__(self, binary: Path, path: Path, daemon: Program) -> None:
        self.binary, self.path, self.daemon = binary, path, daemon

    def stats(self) -> Any:
        return json.loads(run(self.binary, "stats", self.path, "--json"))

    def bytes_by_tier(self) -> dict[str, int]:
        return {name: tier["bytes_read"] for name, tier in self.stats()["tiers"].items()}

    def prefetch(self) -> None:
        run(self.binary, "prefetch", self.path)

    def worker(self) -> int:
        return int(self.stats()["pid"])

    def processes(self) -> set[int]:
        return {self.daemon.process.pid, self.worker()}

    def kill_worker(self) -> None:
        os.kill(self.worker(), signal.SIGKILL)

    def memory(self) -> int:
        """What the processes hold, but for the program's code. A table that they share counts whole, and once."""
        processes, tables = self.processes(), {}
        for descriptor in (path for process in processes for path in Path(f"/proc/{process}/fd").iterdir()):
            with contextlib.suppress(FileNotFoundError):
                # The standard streams are ours.
                if int(descriptor.name) > 2 and os.readlink(descriptor).startswith("/memfd:"):
                    status = descriptor.stat()
                    tables[status.st_ino] = status.st_blocks * 512
        return sum(resident_bytes(process, "RssAnon") for process in processes) + sum(tables.values())

    def descriptors(self) -> int:
        return sum(len(os.listdir(f"/proc/{process}/fd")) for process in self.processes())


def resident_bytes(process: int, kind: str = "VmRSS") -> int:
    if not (found := re.search(rf"^{kind}:\s*(\d+) kB", Path(f"/proc/{process}/status").read_text(), re.MULTILINE)):
        raise HarnessError(f"process {process} has ended")
    return int(found[1]) * 1024


@contextlib.contextmanager
def warmfs(binary: Path, source: Path, mountpoint: Path, cache: Path, *flags: Argument) -> Iterator[Warmfs]:
    with mounted(mountpoint, binary, "mount", "-f", source, mountpoint, "--cache-dir", cache, *flags) as daemon:
        yield Warmfs(binary, mountpoint, daemon)
        # After SIGTERM a writable mount would wait for its users, of whom we are one.
        if daemon.stop(signal.SIGINT) != 0:
            raise daemon.failure(f"ended with status {daemon.process.returncode}")


class SlowSource:
    def __init__(self, path: Path, program: Program) -> None:
        self.path, self.program = path, program

    def counts(self) -> dict[str, int]:
        """The calls of each kind, and `bytes_read`, since it was mounted."""
        lines = self.program.output().count("\n")
        self.program.process.send_signal(signal.SIGUSR1)
        self.program.wait_until(lambda: self.program.output().count("\n") > lines)
        # Each line has the counts since the line before.
        totals: Counter[str] = Counter()
        for line in self.program.output().splitlines()[1:]:
            totals.update(json.loads(line))
        return totals


@contextlib.contextmanager
def slow_source(
    slowfs: Path, backing: Path, mountpoint: Path, delay: str, bandwidth: str | None = None
) -> Iterator[SlowSource]:
    """A new mount, and so a cold one. Like a network client, it keeps names and attributes for a second."""
    flags = ["--delay", delay, "--attr-timeout", "1s", *(["--bandwidth", bandwidth] if bandwidth else [])]
    with mounted(mountpoint, slowfs, backing, mountpoint, *flags) as program:
        program.wait_until(lambda: "ready\n" in program.output())
        yield SlowSource(mountpoint, program)


@contextlib.contextmanager
def rclone(source: Path, mountpoint: Path, cache: Path) -> Iterator[Path]:
    with mounted(mountpoint, RCLONE, "mount", source, mountpoint, "--config", "", "--cache-dir", cache, *RCLONE_FLAGS):
        yield mountpoint


@contextlib.contextmanager
def bindfs(source: Path, mountpoint: Path) -> Iterator[Path]:
    with mounted(mountpoint, "bindfs", "-f", "-o", "big_writes", source, mountpoint):
        yield mountpoint


@contextlib.contextmanager
def bound(path: Path, mountpoint: Path) -> Iterator[Path]:
    run("mount", "--bind", path, mountpoint)
    try:
        yield mountpoint
    finally:
        with uninterrupted():
            run("umount", "--lazy", mountpoint)
