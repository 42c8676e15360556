"""What the benchmark needs to know of a row."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Generic, TypeVar

from ..rig import Rig

Data = TypeVar("Data")

# Each makes one measurement. They are called in their order, once in each round.
Contenders = Mapping[str, Callable[[], float]]


@dataclass(frozen=True)
class Case(Generic[Data]):
    title: str
    unit: str
    # Generates the row's files, unless they are there already.
    data: Callable[[Rig], Data]
    # Sets up what the contenders share, yields them once, and cleans up.
    arrange: Callable[[Rig, Data], Iterator[Contenders]]
    # The contender that warmfs is divided by.
    reference: str | None = None
    # What that ratio should be. It is printed with the results, and not published.
    aim: str = ""
    # It takes minutes, so it runs only if it is named.
    is_slow: bool = False

    def contenders(self, rig: Rig) -> AbstractContextManager[Contenders]:
        return contextlib.contextmanager(self.arrange)(rig, self.data(rig))
