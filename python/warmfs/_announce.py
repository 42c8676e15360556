"""`warmfs.hint`: threads that pass an iterable on to the daemons."""

from __future__ import annotations

import contextlib
import itertools
import os
import queue
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ._hints import PAUSE_SECONDS, Hints, Range, is_path, locate_hint, parse_hint
from ._mounts import MountTable
from ._notice import CannotHelp, describe, say_once

_CHUNK = 512
_SILENCE_SECONDS = 5
# Nothing slows an endless iterable of paths that lie outside every mount, so it is given up.
_MOST_MISSES = 100_000
# Nothing tells a list that the job has left from one that it will come back to, so only their number bounds their cost.
_MOST_LISTS = 16

_running: set[_Announcer] = set()
# A child has none of their threads.
os.register_at_fork(after_in_child=_running.clear)


class _Stopped(Exception):
    """A newer list has taken this one's place."""


def announce(iterable: Any) -> None:
    if is_path(iterable):
        iterable = [iterable]
    is_sequence = isinstance(iterable, Sequence)
    if isinstance(iterable, list):
        # The job may shuffle it for its next epoch.
        iterable = iterable.copy()
    if not isinstance(iterable, Iterable):
        raise TypeError(f"warmfs.hint takes an iterable of paths, not {type(iterable).__name__}")
    if is_sequence:
        # A mistake should show where it is made, and with no mount too.
        for hint in itertools.islice(iterable, _CHUNK):
            parse_hint(hint)
    mounts = MountTable()
    if mounts.may_have_warmfs:
        _make_room()
        _Announcer(mounts, iter(iterable)).start(is_at_hand=is_sequence)


def _make_room() -> None:
    latest_first = sorted(_running, key=lambda announcer: announcer.last_progress, reverse=True)
    for announcer in latest_first[_MOST_LISTS - 1 :]:
        announcer.stop()


class _Announcer:
    """One thread takes items and another sends them, so that an iterable that blocks holds back none that it gave."""

    def __init__(self, mounts: MountTable, items: Iterator[object]) -> None:
        self._mounts = mounts
        self._items = items
        self._hints = Hints(mounts, pause=self._pause)
        # None ends it.
        self._taken: queue.Queue[Range | None] = queue.Queue(_CHUNK)
        self._is_stopped = threading.Event()
        self._backlog = 0
        self.last_progress = time.monotonic()

    def start(self, is_at_hand: bool) -> None:
        """The first items of a sequence go out before this returns."""
        try:
            for item in itertools.islice(self._items, _CHUNK if is_at_hand else 0):
                wanted = locate_hint(self._mounts, item)
                if wanted is not None:
                    self._hints.add(wanted)
            self._hints.offer()
            _running.add(self)
            for work in self._take, self._send:
                threading.Thread(target=work, name="warmfs", daemon=True).start()
        except (CannotHelp, RuntimeError) as error:
            self._complain(error)
            self.stop()
            self._hints.close()

    def stop(self) -> None:
        """Has both threads end, whichever of them is waiting for the other."""
        _running.discard(self)
        self._is_stopped.set()
        with contextlib.suppress(queue.Empty):
            while True:
                self._taken.get_nowait()
        self._taken.put(None)

    def _take(self) -> None:
        misses_in_a_row = 0
        try:
            for item in self._items:
                wanted = locate_hint(self._mounts, item)
                misses_in_a_row += 1
                if wanted is not None:
                    misses_in_a_row = 0
                    self._taken.put(wanted)
                if misses_in_a_row == _MOST_MISSES or self._is_stopped.is_set():
                    break
        except Exception as error:  # noqa: BLE001 - the iterable is the job's own code
            self._complain(error)
        self._taken.put(None)

    def _send(self) -> None:
        try:
            for count, wanted in enumerate(iter(self._next_taken, None), start=1):
                self._hints.add(wanted)
                if count % _CHUNK == 0:
                    self._hints.send()
                    # A daemon takes any number of hints for files that it has already, so it would not slow us.
                    self._pause()
            # A daemon forgets a list that is left alone, and the job may be long in coming to its first read.
            self._hints.wait_until_fetched()
        except _Stopped:
            # The daemon goes on with what it has been sent, until it has heard nothing of it for long.
            pass
        except CannotHelp as error:
            self._complain(error)
        finally:
            self.stop()
            self._hints.close()

    def _next_taken(self) -> Range | None:
        while True:
            if self._taken.empty():
                self._hints.send()
            with contextlib.suppress(queue.Empty):
                return self._taken.get(timeout=_SILENCE_SECONDS)

    def _pause(self) -> None:
        backlog = self._hints.backlog()
        if backlog != self._backlog:
            self._backlog = backlog
            self.last_progress = time.monotonic()
        if self._is_stopped.wait(PAUSE_SECONDS):
            raise _Stopped

    def _complain(self, error: Exception) -> None:
        if self._mounts.has_warmfs:
            say_once(f"hints have stopped: {error if isinstance(error, CannotHelp) else describe(error)}")
