"""Uses a mount until a file appears, and holds every answer against the source.

Usage: load.py ROLE MOUNT SOURCE STOP_FILE TOLERANCE

The source has `big`, and files below `d00`. TOLERANCE names what may fail: `nothing`, `changes` (with EIO), or
`old-kernel`. It prints a dot for each step, and an `x` for each that failed in such a way.
"""

import contextlib
import errno
import fcntl
import itertools
import mmap
import os
import random
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

role, tolerance = sys.argv[1], sys.argv[5]
mount, source, stop = map(Path, sys.argv[2:5])
seeded = random.Random(role)
IN_ANY_CALL = {errno.ESTALE, errno.ENOLCK} if tolerance == "old-kernel" else set()
IN_A_CHANGE = IN_ANY_CALL | (set() if tolerance == "nothing" else {errno.EIO})


def steps() -> Iterator[int]:
    for step in itertools.takewhile(lambda _: not stop.exists(), itertools.count()):
        yield step
        os.write(1, b".")


@contextlib.contextmanager
def tolerating(codes: set[int]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in codes:
            raise
        os.write(1, b"x")


def forget(descriptor: int) -> None:
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def read() -> None:
    files = {path.name: path.read_bytes() for path in (source / "d00").iterdir()}
    os.chdir(mount / "d00")
    held = {name: os.open(name, os.O_RDONLY) for name in sorted(files)[::2]}
    inodes = {name: os.stat(name).st_ino for name in files}
    for step in steps():
        name = seeded.choice(list(files))
        assert os.stat(name).st_ino == inodes[name], name
        with contextlib.suppress(FileNotFoundError):
            raise AssertionError(os.stat(f"absent{step}"))
        with tolerating(IN_ANY_CALL), open(held.get(name, name), "rb", 0, closefd=name not in held) as file:
            forget(file.fileno())
            assert os.pread(file.fileno(), 1 << 20, 0) == files[name], name


def read_mapping() -> None:
    content, descriptor = (source / "big").read_bytes(), os.open(mount / "big", os.O_RDONLY)
    mapping = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
    for _ in steps():
        mapping.madvise(mmap.MADV_DONTNEED)
        forget(descriptor)
        start = seeded.randrange(len(content))
        assert mapping[start : start + 100_000] == content[start : start + 100_000], start


def list_directory() -> None:
    names = sorted(os.listdir(source / "d00"))
    for _ in steps():
        with tolerating(IN_ANY_CALL):
            assert sorted(os.listdir(mount / "d00")) == names


def append() -> None:
    descriptor, acknowledged = os.open(mount / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), set()
    for step in steps():
        with tolerating(IN_A_CHANGE):
            assert os.write(descriptor, b"%15d\n" % step) == 16
            acknowledged.add(step)
    # Until then, an NFS client may keep the writes from its server.
    os.close(descriptor)
    found = [int(line) for line in (source / "log").read_bytes().splitlines()]
    assert found == sorted(set(found)), "a write was made twice"
    assert acknowledged <= set(found), "a write was lost"


def change_names() -> None:
    """Any of these would fail with EEXIST or ENOENT if it were made twice."""
    for step in steps():
        here, there = mount / f"n{step}", source / f"n{step}"
        with tolerating(IN_A_CHANGE):
            here.mkdir()
            try:
                with open(here / "new", "xb", 0) as file:
                    file.write(b"%d" % step)
            except FileExistsError:
                # On ESTALE the kernel repeats the whole of an open, even one that has made its file.
                if tolerance != "old-kernel":
                    raise
                continue
            (here / "new").rename(here / "old")
            assert (here / "old").read_bytes() == (there / "old").read_bytes() == b"%d" % step
            (here / "old").unlink()
            here.rmdir()
            assert not there.exists()


def read_renamed() -> None:
    (source / "here").mkdir()
    (source / "here/file").write_bytes(b"content")
    os.chdir(mount / "here")
    for _ in steps():
        old, new = ("here", "there") if (source / "here").exists() else ("there", "here")
        # After a rename that failed, the mount may show the old name for the TTL.
        with tolerating(IN_A_CHANGE), contextlib.suppress(FileNotFoundError):
            (mount / old).rename(mount / new)
        with tolerating(IN_ANY_CALL):
            assert Path("file").read_bytes() == b"content"


def write_mapping() -> None:
    content = bytearray(1 << 18)
    (mount / "mapped").write_bytes(content)
    mapping = mmap.mmap(os.open(mount / "mapped", os.O_RDWR), 0)
    for _ in steps():
        start = seeded.randrange(len(content) - 20_000)
        mapping[start : start + 20_000] = content[start : start + 20_000] = seeded.randbytes(20_000)
        mapping.flush()
        assert (source / "mapped").read_bytes() == content, "the source lacks what was flushed"
        assert mapping[:] == content


def lock() -> None:
    def is_free(name: str) -> bool:
        # Both kinds, since an NFS server holds its client's flock as an fcntl lock.
        with open(source / name, "r+b") as file, contextlib.suppress(BlockingIOError):
            for call in calls:
                call(file.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False

    calls: list[Callable[[int, int], object]] = [fcntl.flock, fcntl.lockf]
    files = {(call, f"{call.__name__}{index}"): -1 for call in calls for index in range(3)}
    files = {(call, name): os.open(mount / name, os.O_RDWR | os.O_CREAT) for call, name in files}
    held: dict[str, bool | None] = {name: False for _, name in files}
    for _ in steps():
        (call, name), descriptor = seeded.choice(list(files.items()))
        assert held[name] != is_free(name), f"{name} should be {'held' if held[name] else 'free'}"
        wanted, held[name] = not held[name], None
        with tolerating(IN_ANY_CALL):
            call(descriptor, fcntl.LOCK_EX if wanted else fcntl.LOCK_UN)
            held[name] = wanted


def read_unlinked() -> None:
    files: list[tuple[int, bytes]] = []
    for step in steps():
        path, content = mount / f"u{step}", seeded.randbytes(10_000)
        with tolerating(IN_A_CHANGE):
            path.write_bytes(content)
            descriptor = os.open(path, seeded.choice([os.O_RDONLY, os.O_RDWR]))
            files.append((descriptor, content))
            path.unlink()
        with tolerating(IN_ANY_CALL):
            for descriptor, content in seeded.sample(files, min(3, len(files))):
                forget(descriptor)
                assert os.pread(descriptor, 20_000, 0) == content
            if len(files) > 50:
                os.close(files.pop(seeded.randrange(50))[0])


globals()[role]()
