"""The one line that says why the job gets no help."""

from __future__ import annotations

import contextlib
import sys

_said: set[str] = set()


class CannotHelp(Exception):
    """Its text is the reason, for the user."""


def say_once(text: str) -> None:
    if text in _said or sys.stderr is None:
        return
    _said.add(text)
    line = "".join(character if character.isprintable() else " " for character in text)
    # A closed standard error must not fail the job.
    with contextlib.suppress(OSError, ValueError):
        sys.stderr.write(f"warmfs: {line}\n")
        sys.stderr.flush()


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:300]
