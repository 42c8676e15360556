"""What the benchmark needs to know of a case."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from ..results import Row
from ..rig import Rig

Data = TypeVar("Data")


@dataclass(frozen=True)
class Case(Generic[Data]):
    measure: Callable[[Rig, Data], Iterator[Row]]
    # Generates the case's files, unless they are there already.
    data: Callable[[Rig], Data]
    # The parts of scripts/setup that it needs.
    installs: tuple[str, ...] = ()

    def run(self, rig: Rig) -> Iterator[Row]:
        return self.measure(rig, self.data(rig))
