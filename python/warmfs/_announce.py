"""`warmfs.hint`: a thread that passes an iterable on to the daemons."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ._hints import PAUSE_SECONDS, Hints, is_path, locate_hint, parse_hint
from ._mounts import MountTable
from ._notice import CannotHelp, describe, say_once

_CHUNK = 256
# Nothing slows an endless iterable of paths that lie outside every mount, so it is given up.
_MOST_MISSES = 100_000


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
        _Announcer(mounts, iter(iterable)).start(may_block=not is_sequence)


class _Announcer:
    def __init__(self, mounts: MountTable, items: Iterator[object]) -> None:
        self._mounts = mounts
        self._items = items
        self._hints = Hints(mounts, pause=lambda: time.sleep(PAUSE_SECONDS))
        self._misses_in_a_row = 0

    def start(self, may_block: bool) -> None:
        """Items that are at hand go out before this returns. Others go one by one, since the next may be long."""
        try:
            if not may_block:
                self._take(_CHUNK)
                self._hints.offer()
            threading.Thread(target=self._run, args=[1 if may_block else _CHUNK], name="warmfs", daemon=True).start()
        except (CannotHelp, RuntimeError) as error:
            self._complain(error)
            self._hints.close()

    def _run(self, chunk: int) -> None:
        try:
            while self._take(chunk):
                self._hints.send()
            # A daemon forgets a list that is left alone, and the job may be long in coming to its first read.
            self._hints.wait_until_fetched()
        except Exception as error:  # noqa: BLE001 - the iterable is the job's own code
            self._complain(error)
        finally:
            self._hints.close()

    def _take(self, count: int) -> bool:
        """False at the end."""
        items = list(itertools.islice(self._items, count))
        for item in items:
            wanted = locate_hint(self._mounts, item)
            if wanted is None:
                self._misses_in_a_row += 1
            else:
                self._misses_in_a_row = 0
                self._hints.add(wanted)
        return bool(items) and self._misses_in_a_row < _MOST_MISSES

    def _complain(self, error: Exception) -> None:
        if self._mounts.has_warmfs:
            say_once(f"hints have stopped: {error if isinstance(error, CannotHelp) else describe(error)}")
