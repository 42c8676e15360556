"""Lists of hints in the daemons, reached by an ioctl on their mounts. docs/formats.md has its layout."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import errno
import operator
import os
import struct
from typing import TYPE_CHECKING, NamedTuple

from . import _libc
from ._mounts import File, MountTable
from ._notice import CannotHelp

if TYPE_CHECKING:
    from collections.abc import Callable

    from typing_extensions import TypeAlias

    Path: TypeAlias = "str | bytes | os.PathLike[str] | os.PathLike[bytes]"
    Hint: TypeAlias = "Path | tuple[Path, int, int]"

_FRAME_SIZE = 8192
# _IOWR('W', 0xf6, frame)
COMMAND = 3 << 30 | _FRAME_SIZE << 16 | ord("W") << 8 | 0xF6
_ADD, _DROP = 0, 1
_REQUEST = struct.Struct("<QII")
_RECORD = struct.Struct("<QQH")
_REPLY = struct.Struct("<III")
_PATH_MAX = 4096
# What a request gets if the daemon's worker is replaced while it holds it.
_TRANSIENT_ERRORS = (errno.EINTR, errno.EAGAIN, errno.ESTALE, errno.EIO)

# Hints beyond those fetched. It is far more than a job reads in one pause, and little is wasted if the job stops.
_BACKLOG = 2048
PAUSE_SECONDS = 0.05


class Range(NamedTuple):
    file: File
    offset: int = 0
    # 0 is to the end.
    length: int = 0


def is_path(value: object) -> bool:
    return isinstance(value, (str, bytes, os.PathLike))


def parse_hint(hint: object) -> tuple[str, int, int]:
    if isinstance(hint, (str, bytes, os.PathLike)):
        return os.fsdecode(hint), 0, 0
    if not isinstance(hint, (tuple, list)) or len(hint) != 3 or not is_path(hint[0]):
        raise TypeError(f"a hint is a path or (path, offset, length), not {hint!r:.100}")
    offset, length = operator.index(hint[1]), operator.index(hint[2])
    if offset < 0 or length < 0 or offset + length >= 1 << 63:
        raise ValueError(f"a hint's offset and length must lie within a file, unlike those of {hint!r:.100}")
    return os.fsdecode(hint[0]), offset, length


def locate_hint(mounts: MountTable, hint: object) -> Range | None:
    path, offset, length = parse_hint(hint)
    file = mounts.locate(path)
    return None if file is None else Range(file, offset, length)


class _HintList:
    """One list in one daemon."""

    def __init__(self, mount_points: list[str]) -> None:
        self._mount_point, self._directory = _open_any(mount_points)
        self._id = int.from_bytes(os.urandom(8), "little")
        self._frame = ctypes.create_string_buffer(_FRAME_SIZE)
        self.unsent: collections.deque[bytes] = collections.deque()
        self.unfetched = 0
        self.unread = 0

    def exchange(self) -> None:
        """Offers what is unsent until the list is full. With nothing to offer, it keeps the list alive."""
        while True:
            records = self._next_frame()
            try:
                taken, self.unfetched, self.unread = self._call(_ADD, records)
            except OSError as error:
                if error.errno in _TRANSIENT_ERRORS:
                    return
                raise CannotHelp(f"{self._mount_point} takes no hints ({error.strerror})") from None
            for _ in records[:taken]:
                self.unsent.popleft()
            if taken < len(records) or not self.unsent:
                return

    def drop(self) -> None:
        with contextlib.suppress(OSError):
            self._call(_DROP, [])

    def close(self) -> None:
        os.close(self._directory)

    def _next_frame(self) -> list[bytes]:
        records = []
        room = _FRAME_SIZE - _REQUEST.size
        for record in self.unsent:
            room -= len(record)
            if room < 0:
                break
            records.append(record)
        return records

    def _call(self, operation: int, records: list[bytes]) -> tuple[int, ...]:
        self._frame.raw = _REQUEST.pack(self._id, operation, len(records)) + b"".join(records)
        _libc.call("ioctl", self._directory, COMMAND, ctypes.addressof(self._frame))
        return _REPLY.unpack_from(self._frame)


def _open_any(mount_points: list[str]) -> tuple[str, int]:
    reason = "no directory of it is mounted"
    for point in mount_points:
        try:
            return point, os.open(point, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            reason = str(error)
    raise CannotHelp(f"its mount cannot be reached ({reason})")


class Hints:
    """One order of reads, which may span several mounts. `pause` is called whenever it has to wait for the job."""

    def __init__(self, mounts: MountTable, pause: Callable[[], None]) -> None:
        self._mounts = mounts
        self._pause = pause
        self._lists: dict[str, _HintList] = {}

    def add(self, wanted: Range) -> None:
        device = wanted.file.device
        path = os.fsencode(wanted.file.path)
        if not path or len(path) >= _PATH_MAX or b"\0" in path:
            return
        if device not in self._lists:
            self._lists[device] = _HintList(self._mounts.mount_points(device))
        self._lists[device].unsent.append(_RECORD.pack(wanted.offset, wanted.length, len(path)) + path)

    def offer(self) -> None:
        """Sends what the daemons take now."""
        for hints in self._lists.values():
            hints.exchange()

    def send(self) -> None:
        """Sends all, and returns when the daemons could use more."""
        self._wait_while(lambda hints: hints.unfetched > _BACKLOG)

    def backlog(self) -> int:
        """How many hints the job had yet to come to, at the latest offer."""
        return sum(len(hints.unsent) + hints.unfetched + hints.unread for hints in self._lists.values())

    def wait_until_fetched(self) -> None:
        self._wait_while(lambda hints: hints.unfetched > 0)

    def wait_until_read(self) -> None:
        self._wait_while(lambda hints: hints.unfetched + hints.unread > 0)

    def drop(self) -> None:
        for hints in self._lists.values():
            hints.drop()

    def close(self) -> None:
        while self._lists:
            self._lists.popitem()[1].close()

    def _wait_while(self, is_busy: Callable[[_HintList], bool]) -> None:
        self.offer()
        while any(hints.unsent or is_busy(hints) for hints in self._lists.values()):
            self._pause()
            self.offer()
