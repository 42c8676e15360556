"""Which warmfs mount a path leads to, found without a call to any of them."""

from __future__ import annotations

import functools
import os
import re
from typing import NamedTuple

_NAMED = "fuse.warmfs"
# A mount that a container runtime made for warmfs has no name. Only its answer to a hint tells it from others.
_UNNAMED = "fuse"


class File(NamedTuple):
    device: str
    # Relative to the root of the filesystem, which a bind mount may not show.
    path: str


class _Mount(NamedTuple):
    """Its paths have no final slash, so the root is the empty string."""

    id: str
    parent: str
    device: str
    root: str
    point: str
    kind: str

    @classmethod
    def parse(cls, line: str) -> _Mount:
        fields = line.split(" ")
        root, point = (_unescape(field).rstrip("/") for field in fields[3:5])
        return cls(fields[0], fields[1], fields[2], root, point, kind=fields[fields.index("-", 6) + 1])

    @property
    def may_be_warmfs(self) -> bool:
        return self.kind in (_NAMED, _UNNAMED)


_UNLISTED = _Mount(id="", parent="", device="", root="", point="", kind="")


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda digits: chr(int(digits[1], 8)), field)


def _read_table() -> list[_Mount]:
    try:
        with open("/proc/self/mountinfo", "rb") as table:
            return [_Mount.parse(os.fsdecode(line)) for line in table]
    except OSError:
        return []


class MountTable:
    """The mounts at the time when it was made."""

    def __init__(self) -> None:
        mounts = _read_table()
        self._candidates = [mount for mount in mounts if mount.may_be_warmfs]
        ids = {mount.id for mount in mounts}
        self._mounted_on: dict[tuple[str, str], _Mount] = {}
        for mount in mounts:
            has_listed_parent = mount.parent in ids and mount.parent != mount.id
            self._mounted_on[mount.parent if has_listed_parent else _UNLISTED.id, mount.point] = mount
        self._resolve_directory = functools.lru_cache(maxsize=1 << 16)(self._resolve)

    @property
    def may_have_warmfs(self) -> bool:
        return bool(self._candidates)

    @property
    def has_warmfs(self) -> bool:
        return any(mount.kind == _NAMED for mount in self._candidates)

    def mount_points(self, device: str) -> list[str]:
        """The places where a filesystem can be reached."""
        points = [mount.point for mount in self._candidates if mount.device == device]
        return [point or "/" for point in points if self._resolve(point)[1].device == device]

    def locate(self, path: str) -> File | None:
        try:
            real, mount = self._resolve(path if path.startswith("/") else f"{os.getcwd()}/{path}")
        except (FileNotFoundError, RecursionError):  # no working directory, or a loop of links
            return None
        if not mount.may_be_warmfs:
            return None
        return File(mount.device, (mount.root + real[len(mount.point) :])[1:])

    def _resolve(self, path: str) -> tuple[str, _Mount]:
        """Follows links up to a warmfs mount. Inside, each would cost a call to the source, so the daemon does it."""
        if not path:
            return "", self._topmost(_UNLISTED, "")
        parent, _, name = path.rpartition("/")
        directory, mount = self._resolve_directory(parent)
        if name in ("", "."):
            return directory, mount
        if name == "..":
            return self._resolve_directory(directory.rpartition("/")[0])
        real = f"{directory}/{name}"
        mount = self._topmost(mount, real)
        if mount.may_be_warmfs:
            return real, mount
        try:
            target = os.readlink(real)
        except (OSError, ValueError):
            return real, mount
        return self._resolve(os.path.join(f"{directory}/", target))

    def _topmost(self, mount: _Mount, path: str) -> _Mount:
        while (mount.id, path) in self._mounted_on:
            mount = self._mounted_on[mount.id, path]
        return mount
