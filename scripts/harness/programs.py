"""Starting and stopping the programs that are measured: warmfs, the slow source, the peers and nginx."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from .session import HarnessError, uninterrupted

Argument = str | int | Path

PATIENCE_S = 60
RUN_LIMIT_S = 900

RCLONE_FLAGS = (
    *("--vfs-cache-mode", "full", "--vfs-cache-max-age", "8760h", "--dir-cache-time", "8760h"),
    *("--attr-timeout", "8760h", "--poll-interval", "0", "--vfs-fast-fingerprint", "--no-checksum"),
    *("--vfs-read-ahead", "128M", "--max-read-ahead", "1M"),
)

NGINX_CONFIG = """
daemon off; user root; pid nginx.pid; worker_processes auto;
events {{ worker_connections 1000; }}
http {{
    access_log off; log_not_found off; sendfile on; tcp_nopush on; keepalive_requests 1000000;
    client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    server {{
        listen 127.0.0.1:{port}; root store;
        dav_methods PUT; create_full_put_path on; client_max_body_size 0;
    }}
}}
"""


def run(*command: Argument) -> str:
    """Runs a program that must succeed, and gives its standard output."""
    with Program(command) as program:
        if program.process.wait(RUN_LIMIT_S) != 0:
            raise program.failure("failed")
        return program.output()


class Program:
    """A running program, stopped when its `with` block ends."""

    def __init__(self, command: Sequence[Argument], mountpoint: Path | None = None) -> None:
        self.command = [str(part) for part in command]
        self.mountpoint = mountpoint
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

    def stop(self) -> int:
        """Gives the exit status."""
        self.process.send_signal(signal.SIGCONT)
        self.process.terminate()
        try:
            self.process.wait(PATIENCE_S / 2)
        except subprocess.TimeoutExpired:
            os.killpg(self.process.pid, signal.SIGKILL)
        if self.mountpoint and is_mounted(self.mountpoint):
            subprocess.run(["umount", "--force", "--lazy", "--no-canonicalize", self.mountpoint], check=False)
        return self.process.wait(PATIENCE_S)

    def output(self) -> str:
        return contents(self.stdout)

    def log(self) -> str:
        return contents(self.stderr)

    def failure(self, what: str) -> HarnessError:
        return HarnessError(f"`{' '.join(self.command)}` {what}\n{self.log()[-2000:]}".rstrip())

    def wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while not condition():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise self.failure("is not ready")
            time.sleep(0.005)

    def resident_bytes(self) -> int:
        return int(Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    def descriptors(self) -> int:
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))


def contents(descriptor: int) -> str:
    # The program shares the file's position, which must not move.
    return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")


def is_mounted(path: Path) -> bool:
    """Never touches the mount, which would warm it."""
    escaped = b"".join(b"\\%03o" % byte if byte in b" \t\n\\" else bytes([byte]) for byte in bytes(path))
    return any(line.split(b" ")[1] == escaped for line in Path("/proc/self/mounts").read_bytes().splitlines())


@contextlib.contextmanager
def mounted(mountpoint: Path, *command: Argument) -> Iterator[Program]:
    mountpoint.mkdir(exist_ok=True)
    with Program(command, mountpoint) as program:
        program.wait_until(lambda: is_mounted(mountpoint))
        # This returns once the filesystem answers.
        os.statvfs(mountpoint)
        yield program


class Warmfs:
    """A running mount."""

    def __init__(self, binary: Path, path: Path, daemon: Program) -> None:
        self.binary, self.path, self.daemon = binary, path, daemon

    def stats(self) -> Any:
        return json.loads(run(self.binary, "stats", self.path, "--json"))

    def bytes_by_tier(self) -> dict[str, int]:
        return {name: tier["bytes_read"] for name, tier in self.stats()["tiers"].items()}


@contextlib.contextmanager
def warmfs(binary: Path, source: Path, mountpoint: Path, cache: Path, *flags: Argument) -> Iterator[Warmfs]:
    with mounted(mountpoint, binary, "mount", "-f", source, mountpoint, "--cache-dir", cache, *flags) as daemon:
        yield Warmfs(binary, mountpoint, daemon)
        if daemon.stop() != 0:
            raise daemon.failure(f"ended with status {daemon.process.returncode}")


class SlowSource:
    def __init__(self, path: Path, program: Program) -> None:
        self.path, self.program = path, program

    def take_counts(self) -> dict[str, int]:
        """The calls of each kind, and `bytes_read`, since the last time."""
        lines = self.program.output().count("\n")
        self.program.process.send_signal(signal.SIGUSR1)
        self.program.wait_until(lambda: self.program.output().count("\n") > lines)
        return dict(json.loads(self.program.output().splitlines()[-1]))


@contextlib.contextmanager
def slow_source(slowfs: Path, backing: Path, mountpoint: Path, delay: str, keeps: str) -> Iterator[SlowSource]:
    """A new mount, and so a cold one. Like a network client, it keeps names and attributes for a time."""
    with mounted(mountpoint, slowfs, backing, mountpoint, "--delay", delay, "--attr-timeout", keeps) as program:
        program.wait_until(lambda: "ready\n" in program.output())
        yield SlowSource(mountpoint, program)


@contextlib.contextmanager
def rclone(source: Path, mountpoint: Path, cache: Path) -> Iterator[Path]:
    with mounted(
        mountpoint, "rclone", "mount", source, mountpoint, "--config", "", "--cache-dir", cache, *RCLONE_FLAGS
    ):
        yield mountpoint


@contextlib.contextmanager
def bindfs(source: Path, mountpoint: Path) -> Iterator[Path]:
    with mounted(mountpoint, "bindfs", "-f", "-o", "big_writes", source, mountpoint):
        yield mountpoint


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextlib.contextmanager
def nginx(home: Path) -> Iterator[str]:
    """A server on loopback that stores what is PUT. Gives its URL."""
    port = free_port()
    (home / "store").mkdir()
    (home / "nginx.conf").write_text(NGINX_CONFIG.format(port=port))
    with Program(["/usr/sbin/nginx", "-e", "stderr", "-c", "nginx.conf", "-p", home]) as program:
        # nginx writes the file once it listens.
        program.wait_until((home / "nginx.pid").exists)
        yield f"http://127.0.0.1:{port}"
