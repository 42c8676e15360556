"""A filter of system calls that leaves a process able to compute and to read files, and to do nothing else.

Python's audit hooks would not do: they miss whatever a library does in C.
"""

from __future__ import annotations

import ctypes
import errno
import os
import struct
import sys
from collections.abc import Sequence

from . import _libc
from ._hints import COMMAND
from ._notice import CannotHelp

# The kernel's AUDIT_ARCH of each machine, in the order of the numbers below.
_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}

# Writing is allowed since every descriptor that could take it is the process's own.
# fmt: off
_ALLOWED = {
    "read": (0, 63), "pread64": (17, 67), "readv": (19, 65), "write": (1, 64), "writev": (20, 66),
    "lseek": (8, 62), "close": (3, 57), "dup": (32, 23), "dup2": (33, None), "dup3": (292, 24),
    "memfd_create": (319, 279), "getdents64": (217, 61), "getcwd": (79, 17), "chdir": (80, 49),

    "stat": (4, None), "lstat": (6, None), "fstat": (5, 80), "newfstatat": (262, 79), "statx": (332, 291),
    "statfs": (137, 43), "fstatfs": (138, 44), "readlink": (89, None), "readlinkat": (267, 78),
    "access": (21, None), "faccessat": (269, 48), "faccessat2": (439, 439),

    "brk": (12, 214), "mmap": (9, 222), "mremap": (25, 216), "munmap": (11, 215), "mprotect": (10, 226),
    "madvise": (28, 233),

    "futex": (202, 98), "set_robust_list": (273, 99), "rseq": (334, 293), "sched_yield": (24, 124),
    "sched_getaffinity": (204, 123), "sched_setaffinity": (203, 122), "setpriority": (141, 140),
    "getpriority": (140, 141), "exit": (60, 93), "exit_group": (231, 94),

    "rt_sigaction": (13, 134), "rt_sigprocmask": (14, 135), "rt_sigreturn": (15, 139), "sigaltstack": (131, 132),
    "restart_syscall": (219, 128),

    "nanosleep": (35, 101), "clock_nanosleep": (230, 115), "select": (23, None), "pselect6": (270, 72),
    "poll": (7, None), "ppoll": (271, 73), "clock_gettime": (228, 113), "clock_getres": (229, 114),
    "gettimeofday": (96, 169), "times": (100, 153),

    "getpid": (39, 172), "getppid": (110, 173), "gettid": (186, 178), "getuid": (102, 174), "geteuid": (107, 175),
    "getgid": (104, 176), "getegid": (108, 177), "uname": (63, 160), "sysinfo": (99, 179), "getcpu": (309, 168),
    "getrusage": (98, 165), "prlimit64": (302, 261), "getrandom": (318, 278),
}
# fmt: on
_OPEN, _OPENAT, _CLONE, _IOCTL, _FCNTL = (2, None), (257, 56), (56, 220), (16, 29), (72, 25)
# A lock would hold up the job, and has nothing to guard here. The package filelock also resets the file that it locks.
_PRETENDED = {"flock": (73, 32), "ftruncate": (77, 46), "fchmod": (91, 52)}
# F_SETLK, F_SETLKW, and their twins for open files.
_LOCKING_COMMANDS = (6, 7, 37, 38)

WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_CLONE_THREAD = 0x10000
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _MODE_FILTER = 22, 38, 2

# Classic BPF, over a `struct seccomp_data`.
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16
_ALLOW = 0x7FFF0000
# The call is skipped, and returns 0.
_PRETEND = 0x50000
_READ_ONLY = 0x50000 | errno.EROFS
# On this error libraries fall back on older calls, such as from clone3 to clone.
_REFUSE = 0x50000 | errno.ENOSYS


class _Program(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))


def _instruction(code: int, value: int, else_skip: int = 0) -> bytes:
    return struct.pack("HBBI", code, 0, else_skip, value)


def _by_argument(index: int, test: int, values: Sequence[int], then: int, otherwise: int) -> list[bytes]:
    instructions = [_instruction(_LOAD, _ARGUMENTS + 8 * index)]
    for value in values:
        instructions += [_instruction(test, value, else_skip=1), _instruction(_RETURN, then)]
    return [*instructions, _instruction(_RETURN, otherwise)]


def _compile(machine: str) -> list[bytes]:
    rules = [
        (_OPEN, _by_argument(1, _IF_ANY_BIT, [WRITING_FLAGS], _READ_ONLY, _ALLOW)),
        (_OPENAT, _by_argument(2, _IF_ANY_BIT, [WRITING_FLAGS], _READ_ONLY, _ALLOW)),
        (_CLONE, _by_argument(0, _IF_ANY_BIT, [_CLONE_THREAD], _ALLOW, _REFUSE)),
        (_IOCTL, _by_argument(1, _IF_EQUAL, [COMMAND], _ALLOW, 0x50000 | errno.ENOTTY)),
        (_FCNTL, _by_argument(1, _IF_EQUAL, _LOCKING_COMMANDS, _PRETEND, _ALLOW)),
        *((numbers, [_instruction(_RETURN, _PRETEND)]) for numbers in _PRETENDED.values()),
        *((numbers, [_instruction(_RETURN, _ALLOW)]) for numbers in _ALLOWED.values()),
    ]
    column = list(_ARCHITECTURES).index(machine)
    body = [_instruction(_LOAD, _NUMBER)]
    for numbers, verdict in rules:
        number = numbers[column]
        if number is not None:
            body += [_instruction(_IF_EQUAL, number, else_skip=len(verdict)), *verdict]
    return [
        _instruction(_LOAD, _ARCHITECTURE),
        _instruction(_IF_EQUAL, _ARCHITECTURES[machine], else_skip=len(body)),
        *body,
        _instruction(_RETURN, _REFUSE),
    ]


def forbid_side_effects() -> None:
    machine = os.uname().machine
    if machine not in _ARCHITECTURES or sys.maxsize < 1 << 32:
        raise CannotHelp(f"it needs a 64-bit Python on {' or '.join(_ARCHITECTURES)}; warmfs.hint does not")
    instructions = _compile(machine)
    program = _Program(len(instructions), b"".join(instructions))
    try:
        _libc.prctl(_PR_SET_NO_NEW_PRIVS, 1)
        _libc.prctl(_PR_SET_SECCOMP, _MODE_FILTER, ctypes.addressof(program))
    except OSError as error:
        raise CannotHelp(f"it needs seccomp filters ({error.strerror}); warmfs.hint does not") from None
