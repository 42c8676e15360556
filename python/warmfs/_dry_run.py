"""Runs a dataset's own code to see which files a sample opens."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ._hints import is_path
from ._mounts import File, MountTable
from ._readers import Readers


class _Stop(BaseException):
    """No `Exception`, which a dataset might take for a damaged file."""


@dataclass
class Visit:
    """A path in a mount that a sample has opened, or has only asked about."""

    path: str
    is_opened: bool = False


@dataclass
class Outcome:
    # In the order of their first use.
    visits: dict[File, Visit] = field(default_factory=dict)
    error: BaseException | None = None
    was_stopped: bool = False
    # A bare `except` has caught the stop, and tried another file.
    went_on: bool = False


class DryRun:
    def __init__(self, mounts: MountTable, load: Callable[[Any], object]) -> None:
        self._mounts = mounts
        self._load = load
        self._outcome: Outcome | None = None
        self._stand_ins: Sequence[str | None] | None = None
        self.readers = Readers(
            on_open=lambda path: self._visit(path, is_open=True),
            on_stat=lambda path: self._visit(path, is_open=False),
            on_lstat=self._deny_link,
        )

    def in_full(self, index: object) -> Outcome:
        """Lets the sample read its real files."""
        return self._run(index, None)

    def cut_short(self, index: object, stand_ins: Sequence[str | None]) -> Outcome:
        """Stops the sample at the path that has the last stand-in. Until then it gets those in place of its own."""
        return self._run(index, stand_ins)

    def _run(self, index: object, stand_ins: Sequence[str | None] | None) -> Outcome:
        outcome = self._outcome = Outcome()
        self._stand_ins = stand_ins
        try:
            self._load(index)
        except _Stop:
            pass
        except (Exception, SystemExit) as error:  # noqa: BLE001 - the real loader will raise it, if it is real
            outcome.error = error
        finally:
            self._outcome = None
        return outcome

    def _deny_link(self, path: Any) -> Any:
        """`realpath`, which Pillow calls, would ask the source about each part of each path. The daemon follows links."""
        is_in_mount = self._outcome is not None and is_path(path) and self._mounts.locate(os.fsdecode(path))
        return "/" if is_in_mount else path

    def _visit(self, path: Any, is_open: bool) -> Any:
        outcome = self._outcome
        if outcome is None or not is_path(path):
            return path
        name = os.fsdecode(path)
        file = self._mounts.locate(name)
        if file is None:
            return path
        visit = outcome.visits.setdefault(file, Visit(name))
        visit.is_opened |= is_open
        if self._stand_ins is None:
            return path
        if outcome.was_stopped:
            outcome.went_on = True
            return self._stand_ins[-1] or path
        if len(outcome.visits) == len(self._stand_ins):
            outcome.was_stopped = True
            raise _Stop
        return self._stand_ins[list(outcome.visits).index(file)] or path
