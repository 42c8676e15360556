"""The calls that Python does not offer. Unlike `fcntl.ioctl` with a large buffer, they let other threads run."""

from __future__ import annotations

import ctypes
import os

_libc = ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: int, returns_address: bool = False) -> int:
    """Every argument is a machine word, so pass a buffer by its address."""
    function = _libc[name]
    function.restype = ctypes.c_ssize_t if returns_address else ctypes.c_int
    result: int = function(*map(ctypes.c_size_t, arguments))
    if result == -1:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")
    return result


def prctl(option: int, first: int, second: int = 0) -> None:
    call("prctl", option, first, second, 0, 0)


def memory_file() -> int:
    """Builds of Python for old systems, such as conda's, lack `os.memfd_create`."""
    name = ctypes.create_string_buffer(b"warmfs")
    return call("memfd_create", ctypes.addressof(name), 0)
