"""Tells warmfs which files a job reads next, so that they are there in time.

Outside a warmfs mount or run these functions do nothing, so one script serves both.
"""

from __future__ import annotations

# `warmfs run --lookahead` has every interpreter import this file as it starts, so all else is imported on use.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any, TypeVar

    from ._hints import Hint

    Loader = TypeVar("Loader")

__all__ = ["hint", "lookahead"]


def lookahead(loader: Loader, paths: Callable[[Any], Hint | Iterable[Hint] | None] | None = None) -> Loader:
    """Has a PyTorch DataLoader announce its files in each epoch, and returns that same loader.

    A forked copy of the process walks the sampler ahead of the job. It finds a sample's files by running
    `dataset[index]` until they are opened, or else by calling `paths(index)`, which returns a path, a
    `(path, offset, length)`, or several of either. Batches, their order and all random numbers stay the same.
    """
    if paths is not None and not callable(paths):
        raise TypeError(f"paths must be a function from an index to its files, not {type(paths).__name__}")
    from ._loaders import follow_loader

    follow_loader(loader, paths)
    return loader


def hint(iterable: Iterable[Hint]) -> None:
    """Announces paths, or `(path, offset, length)` ranges, in the order in which the job will read them.

    It returns at once. A thread takes items as the job's reads make room, so `iterable` may be endless, but must
    not be an iterator that the job uses too. A length of 0 means the rest of the file.

    Up to 16 lists are kept going at a time. One more leaves the one that has stood still the longest to expire.
    """
    from ._announce import announce

    announce(iterable)
