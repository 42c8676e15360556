"""The soak's load: readers, writers and outside changes. Each knows what every byte must be."""

import errno
import os
import random
import time
from dataclasses import dataclass, field
from pathlib import Path

from .data import MIB
from .session import HarnessError

FIXED_SIZES = [0, 1, MIB - 1, MIB, MIB + 1, 5 * MIB + 17, 12 * MIB, 40 * MIB, *range(1000, 300_000, 1000)]
CHANGING_FILES = 60


def compare(path: Path, got: bytes, expected: bytes | bytearray, offset: int = 0, history: str = "") -> None:
    if got != expected:
        pairs = enumerate(zip(got, expected, strict=False))
        same = next((index for index, (ours, theirs) in pairs if ours != theirs), min(len(got), len(expected)))
        raise HarnessError(
            f"{path}: read {len(got)} bytes at {offset} and expected {len(expected)}; "
            f"they differ from byte {offset + same}{history}"
        )


def read_whole(path: Path, seeded: random.Random) -> bytes:
    with path.open("rb", buffering=0) as file:
        # Otherwise the kernel would answer nearly everything.
        if seeded.random() < 0.7:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return file.readall()


class FixedFiles:
    """Files that never change, three times the disk tier in all."""

    def __init__(self, directory: Path, seeded: random.Random) -> None:
        self.files = [(f"d{index % 7}/f{index}", seeded.randbytes(size)) for index, size in enumerate(FIXED_SIZES)]
        for name, content in self.files:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(content)

    def read(self, directory: Path, seeded: random.Random) -> int:
        """Checks one file or a piece of one, and gives the number of bytes."""
        if seeded.random() < 0.8:
            # A few files are hot, so that every tier has hits.
            name, content = seeded.choice(self.files[-20:] if seeded.random() < 0.3 else self.files)
            compare(directory / name, read_whole(directory / name, seeded), content)
            return len(content)
        name, content = seeded.choice(self.files[2:8])
        offset, length = seeded.randrange(len(content)), seeded.randrange(1, 2 * MIB)
        with (directory / name).open("rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), offset, length, os.POSIX_FADV_DONTNEED)
            piece = os.pread(file.fileno(), length, offset)
        compare(directory / name, piece, content[offset : offset + length], offset)
        return len(piece)


@dataclass
class Version:
    content: bytes
    is_in_place: bool
    # When it was wholly in the source.
    written: float = float("inf")


@dataclass
class ChangingFile:
    name: str
    versions: list[Version] = field(default_factory=list)


class ChangingFiles:
    """Files that change in the source, behind the mount's back."""

    def __init__(self, directory: Path, seeded: random.Random) -> None:
        self.directory = directory
        directory.mkdir()
        self.files = [ChangingFile(f"f{index}") for index in range(CHANGING_FILES)]
        for file in self.files:
            file.versions = [Version(seeded.randbytes(seeded.randrange(200_000)), is_in_place=False, written=0)]
            (directory / file.name).write_bytes(file.versions[0].content)

    def change(self, seeded: random.Random) -> int:
        """Rewrites one file, in place or by rename, often keeping its size and mtime. Then rests, to let it settle."""
        file = seeded.choice(self.files)
        path = self.directory / file.name
        before = path.stat()
        size = seeded.choice([before.st_size, before.st_size, seeded.randrange(200_000), seeded.randrange(3 * MIB)])
        version = Version(seeded.randbytes(size), is_in_place=seeded.random() < 0.5)
        file.versions = [*file.versions[-7:], version]
        target = path if version.is_in_place else path.with_suffix(".new")
        target.write_bytes(version.content)
        if seeded.random() < 0.5:
            os.utime(target, ns=(before.st_atime_ns, before.st_mtime_ns))
        target.rename(path)
        version.written = time.monotonic()
        time.sleep(0.2)
        return 0

    def read(self, directory: Path, stale_s: float, seeded: random.Random) -> int:
        """Checks that a file is one whole version, and one that the source held at most `stale_s` before the open."""
        file = seeded.choice(self.files)
        horizon = time.monotonic() - stale_s
        try:
            content = read_whole(directory / file.name, seeded)
        except OSError as error:
            # As on NFS, a file that was replaced under a reader may be gone.
            if error.errno == errno.ESTALE and file.versions[-1].written > horizon:
                return 0
            raise
        versions = file.versions
        recent = [version for version in versions if version.written > horizon]
        if any(version.is_in_place for version in recent):
            # The source itself may have shown any mixture.
            return 0
        if all(content != version.content for version in versions[-len(recent) - 1 :]):
            history = "".join(
                f"\n  {len(version.content)} bytes {'in place' if version.is_in_place else 'by rename'}, "
                f"{horizon + stale_s - version.written:.2f}s before the read"
                f"{', which is what was read' if version.content == content else ''}"
                for version in versions[-3:]
            )
            compare(directory / file.name, content, versions[-1].content, history=f"; its last versions:{history}")
        return len(content)


class Kills:
    """When the last kill of a worker was over. Only a change that began before then may fail."""

    over = 0.0


class Writer:
    """Changes files of its own through the mount, and checks each change there and in the source at once."""

    def __init__(self, mounted: Path, source: Path, kills: Kills) -> None:
        self.mounted, self.source, self.kills = mounted, source, kills
        self.files: dict[str, bytearray] = {}
        self.names_used = 0
        mounted.mkdir()

    def step(self, seeded: random.Random) -> int:
        # Names are never used again, so that what the daemon keeps of a deleted file shows as growth.
        self.names_used += 1
        fresh = f"w{self.names_used}"
        action = "create" if len(self.files) < 20 else seeded.choice(["write", "append", "cut", "rename", "unlink"])
        name = fresh if action == "create" else seeded.choice(list(self.files))
        began = time.monotonic()
        try:
            name = self.change(action, name, fresh, seeded)
        except OSError as error:
            if error.errno != errno.EIO or began > self.kills.over:
                raise
            self.accept_outcome(name, fresh)
        return self.check(name, action, seeded)

    def accept_outcome(self, *names: str) -> None:
        """A change that failed may have been made, or a part of it. The mount must show that at once."""
        for name in names:
            self.files.pop(name, None)
            if (self.source / name).exists():
                self.files[name] = bytearray((self.source / name).read_bytes())

    def change(self, action: str, name: str, fresh: str, seeded: random.Random) -> str:
        """Gives the file's name afterwards."""
        path, content = self.mounted / name, self.files.setdefault(name, bytearray())
        piece = seeded.randbytes(seeded.randrange(1, seeded.choice([100, 100_000, 1_500_000])))
        if action in ("create", "append"):
            with path.open("xb" if action == "create" else "ab") as file:
                file.write(piece)
            content += piece
        elif action == "write":
            offset = seeded.randint(0, len(content))
            with path.open("r+b") as file:
                file.seek(offset)
                file.write(piece)
            content[offset : offset + len(piece)] = piece
        elif action == "cut":
            size = seeded.randint(0, len(content) + 5000)
            os.truncate(path, size)
            content[:] = content[:size].ljust(size, b"\0")
        elif action == "rename":
            path.rename(self.mounted / fresh)
            self.files[fresh] = self.files.pop(name)
            name = fresh
        else:
            path.unlink()
            del self.files[name]
        return name

    def check(self, name: str, action: str, seeded: random.Random) -> int:
        for directory in (self.mounted, self.source):
            if differing := set(os.listdir(directory)) ^ set(self.files):
                raise HarnessError(f"after {action} of {name}, {directory} lists wrongly: {sorted(differing)}")
            if name in self.files:
                content = read_whole(directory / name, seeded)
                compare(directory / name, content, self.files[name], history=f", after {action}")
        return len(self.files.get(name, b""))
