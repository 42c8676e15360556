"""Cuts a forked child off from all that it shares with the job, so that it can run the job's code to no effect."""

from __future__ import annotations

import builtins
import contextlib
import ctypes
import fcntl
import gc
import io
import mmap
import os
import re
import resource
import signal
import stat
import sys
from typing import Any

from . import _libc
from ._seccomp import WRITING_FLAGS, forbid_side_effects

_PR_SET_PDEATHSIG, _PR_SET_NAME = 1, 15
_MREMAP_TO_FIXED_ADDRESS = 3
_SHARED_AND_WRITABLE = re.compile(rb"^(\w+)-(\w+) rw.s \S+ \S+ \S+ *(.*)", re.MULTILINE)
# Locks and counters are smaller. What is larger holds data, which would be dear to copy and is seldom written.
_LARGEST_COPY = 1 << 20


def isolate(parent: int, shared_address: int) -> None:
    """Only the mapping at `shared_address` stays shared. The caller has blocked every signal."""
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(0)
    name = ctypes.create_string_buffer(b"warmfs-ahead")
    _libc.prctl(_PR_SET_NAME, ctypes.addressof(name))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # A collection would run the finalizers of the job's garbage, and copy every page that it visits.
    gc.freeze()
    # First, since the job goes on once the descriptors are closed.
    _unshare_memory(shared_address)
    null = os.open(os.devnull, os.O_RDWR)
    _replace_descriptors(null)
    _discard_writes(null)
    forbid_side_effects()


def _replace_descriptors(null: int) -> None:
    """A file that is open for reading gets a position of its own. All else becomes /dev/null."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        try:
            is_for_reading = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
        except OSError:  # the listing's own
            continue
        if not (is_for_reading and descriptor > 2 and _reopen(descriptor)):
            os.dup2(null, descriptor)


def _reopen(descriptor: int) -> bool:
    try:
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            return False
        position = os.lseek(descriptor, 0, os.SEEK_CUR)
        own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
    except OSError:
        return False
    os.dup2(own, descriptor)
    os.close(own)
    with contextlib.suppress(OSError):
        os.lseek(descriptor, position, os.SEEK_SET)
    return True


def _unshare_memory(shared_address: int) -> None:
    """Small mappings are copied. Others become read-only, so that a write ends this process and reaches no other."""
    with open("/proc/self/maps", "rb") as maps:
        mappings = _SHARED_AND_WRITABLE.findall(maps.read())
    for first, last, path in mappings:
        start = int(first, 16)
        size = int(last, 16) - start
        if start == shared_address:
            continue
        is_device = path.startswith((b"/dev/", b"anon_inode:")) and not path.startswith((b"/dev/shm/", b"/dev/zero"))
        if is_device or size > _LARGEST_COPY:
            _libc.call("mprotect", start, size, mmap.PROT_READ)
            continue
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        copy = _libc.call("mmap", 0, size, protection, flags, -1, 0, returns_address=True)
        ctypes.memmove(copy, start, size)
        _libc.call("mremap", copy, size, size, _MREMAP_TO_FIXED_ADDRESS, start, returns_address=True)


def _discard_writes(null: int) -> None:
    """The filter would refuse them, and a dataset that logs a sample before it reads it would get no further."""
    real_open, real_os_open = builtins.open, os.open

    def open_file(file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        if not isinstance(file, int) and mode.strip("rbt"):
            file = os.dup(null)
        return real_open(file, mode, *arguments, **options)

    def open_descriptor(path: Any, flags: int, *arguments: Any, **options: Any) -> int:
        return os.dup(null) if flags & WRITING_FLAGS else real_os_open(path, flags, *arguments, **options)

    vars(builtins)["open"] = vars(io)["open"] = open_file
    vars(os)["open"] = open_descriptor
    # A notebook's streams are no descriptors, and wait for threads that a fork does not have.
    sys.stdout = sys.stderr = real_open(null, "w", errors="replace", closefd=False)
