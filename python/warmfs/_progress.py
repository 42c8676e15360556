"""What the job and its child tell each other. It is shared memory, so a batch costs the job no system call."""

from __future__ import annotations

import ctypes
import mmap
from typing import Any

# How many batches the child may be ahead.
HORIZON = 4096
_REASON_SIZE = 2048


class Progress(ctypes.Structure):
    # The job writes these.
    drawn: int
    confirmed: int
    should_stop: bool
    # The child writes these.
    predicted: int
    has_begun: bool
    has_finished: bool
    has_given_up: bool
    reason: bytes
    fingerprints: ctypes.Array[ctypes.c_int64]

    _fields_ = (
        ("drawn", ctypes.c_int64),
        ("confirmed", ctypes.c_int64),
        ("should_stop", ctypes.c_bool),
        ("predicted", ctypes.c_int64),
        ("has_begun", ctypes.c_bool),
        ("has_finished", ctypes.c_bool),
        ("has_given_up", ctypes.c_bool),
        ("reason", ctypes.c_char * _REASON_SIZE),
        ("fingerprints", ctypes.c_int64 * HORIZON),
    )

    @classmethod
    def shared(cls) -> Progress:
        return cls.from_buffer(mmap.mmap(-1, ctypes.sizeof(cls)))

    def predict(self, batch: object) -> None:
        self.fingerprints[self.predicted % HORIZON] = _fingerprint(batch)
        self.predicted += 1

    def draw(self, batch: object) -> bool:
        """Counts a real batch. False if the child has predicted another."""
        if self.drawn < self.predicted:
            if self.fingerprints[self.drawn % HORIZON] != _fingerprint(batch):
                return False
            self.confirmed += 1
        self.drawn += 1
        return True

    def give_up(self, reason: str) -> None:
        self.reason = reason.encode(errors="replace")[: _REASON_SIZE - 1]
        self.has_given_up = True


def _fingerprint(index: Any) -> int:
    """Equal for equal indices in both processes. An object of the user's own counts for nothing: it may hash by id."""
    if isinstance(index, (int, str, bytes)):
        return hash(index)
    if isinstance(index, (list, tuple)):
        return hash(tuple(map(_fingerprint, index)))
    if hasattr(index, "tolist"):
        return _fingerprint(index.tolist())
    return 0
