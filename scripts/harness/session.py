"""What a script does first and last: build, become root in a mount namespace of its own, and clean up."""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

REPOSITORY = Path(__file__).resolve().parents[2]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", REPOSITORY / "target")).resolve()
TOOLS = (REPOSITORY / "target/tools").resolve()
TOOLS_PYTHON = TOOLS / "venv/bin/python"
TORCH_PYTHON = TOOLS / "torch/bin/python"
JOBS = Path(__file__).with_name("jobs")
INTERRUPTIONS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}


class HarnessError(Exception):
    """Something that ends the run with one line of explanation."""


class OvertimeError(Exception):
    """A `time_limit` has passed. It is not among `FAILURES`, so that nothing inside the limit carries on after it."""


FAILURES = (HarnessError, OSError, subprocess.SubprocessError)


def say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("expected a whole number, 1 or more")
    return int(text)


def program_path(text: str) -> Path:
    if not (Path(text).is_file() and os.access(text, os.X_OK)):
        raise argparse.ArgumentTypeError(f"{text} is not a program")
    return Path(text).resolve()


def add_common_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--binary", type=program_path, metavar="PATH", help="use this warmfs instead of building one")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)


def build(*selection: str) -> Path:
    """Makes a release build, and gives its directory."""
    subprocess.run(["cargo", "build", "--release", "--locked", *selection], cwd=REPOSITORY, check=True)
    return TARGET / "release"


def build_slowfs(binary: Path | None) -> Path:
    """The slow source that was built beside `binary`, or else a new one."""
    if binary and (beside := binary.parent / "examples/slowfs").exists():
        return beside
    return build("--example", "slowfs") / "examples/slowfs"


def as_root(command: list[str]) -> list[str]:
    return command if os.geteuid() == 0 else ["sudo", "env", f"PATH={os.environ['PATH']}", *command]


def restart_inside(*more_arguments: str) -> NoReturn:
    """Runs this script again as root, where nobody else sees its mounts and none can outlive its processes."""
    script = [sys.executable, "-B", *sys.argv, "--inside", *more_arguments]
    command = as_root(["unshare", "--mount", "--propagation", "private", *script])
    os.execvp(command[0], command)


def isolate_settings(scratch: Path) -> None:
    """Keeps the user's own cache, server, secret and proxy out of it."""
    for name in [name for name in os.environ if name.startswith(("WARMFS_", "PFIO_"))]:
        del os.environ[name]
    os.environ["XDG_CONFIG_HOME"] = str(scratch / "config")
    os.environ["no_proxy"] = os.environ["NO_PROXY"] = "127.0.0.1"


@contextlib.contextmanager
def scratch_directory(parent: Path) -> Iterator[Path]:
    parent.mkdir(parents=True, exist_ok=True)
    path = Path(tempfile.mkdtemp(prefix="scratch-", dir=parent)).resolve()
    path.chmod(0o755)
    try:
        yield path
    finally:
        with uninterrupted():
            shutil.rmtree(path)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C back until a piece of cleaning up is done."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, {*INTERRUPTIONS, signal.SIGALRM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


@contextlib.contextmanager
def time_limit(seconds: int) -> Iterator[None]:
    def expire(*_: object) -> None:
        raise OvertimeError(f"not done after {seconds}s")

    outer_handler = signal.signal(signal.SIGALRM, expire)
    outer_seconds = signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(outer_seconds)
        signal.signal(signal.SIGALRM, outer_handler)


def exit_with(script: Callable[[], bool]) -> NoReturn:
    """Runs `script`, which says whether all was well. A signal unwinds it, once."""

    def interrupt(*_: object) -> None:
        for number in INTERRUPTIONS:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    for number in INTERRUPTIONS:
        signal.signal(number, interrupt)
    # A mount without a token shares only what others may read.
    os.umask(0o022)
    try:
        sys.exit(0 if script() else 1)
    except KeyboardInterrupt:
        sys.exit(130)
    except FAILURES as error:
        sys.exit(f"{Path(sys.argv[0]).name}: {error}")
