"""The child's work: it walks its copy of the sampler ahead of the job, and hints the files of each sample."""

from __future__ import annotations

import contextlib
import itertools
import os
import random
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from ._finders import NAME_THE_FILES, Declared, Discovered
from ._hints import PAUSE_SECONDS, Hints, Range
from ._mounts import MountTable
from ._notice import CannotHelp, describe
from ._progress import HORIZON, Progress
from ._pytorch import Loader

# Samples whose hints are sent together.
_CHUNK = 64
# The first chunk is what the workers read while the child studies the dataset.
_OPENING = 256
# Samples from all over the dataset, which are tried before its first ones are taken to speak for all.
_DISTANT = 32
# Batches that are drawn together, since changing generators costs as much as several dry runs.
_DRAW = 16
# A tenth of what a worker gets when the processors are busy. Stopping a sample at its open takes less than that.
_NICENESS = 10
# A child that has fallen behind this often gives up, if its dry runs are slow. Quick ones have only lacked a processor.
_MOST_OVERTAKINGS = 3
_SLOW_SAMPLE_SECONDS = 0.0005
# Samples that open nothing run in full, so they may take only this much processor time in a row.
_MOST_FRUITLESS_SECONDS = 0.5


class _Stopped(BaseException):
    """The job has left the epoch."""


class SamplerFailed(CannotHelp):
    pass


class Forecast:
    def __init__(self, loader: Loader, mounts: MountTable, progress: Progress) -> None:
        self._loader = loader
        self._mounts = mounts
        self._progress = progress
        self._hints = Hints(mounts, self._pause)
        self._overtakings = 0

    def run(self, order: Callable[[], Iterator[Any]]) -> None:
        try:
            self._hint_all(self._samples(order))
            self._progress.has_finished = True
            # The daemon keeps a list only while it hears of it, and the job may pause for a validation.
            self._hints.wait_until_read()
        except _Stopped:
            pass
        finally:
            self._hints.drop()

    def _hint_all(self, samples: Iterator[object]) -> None:
        opening = list(itertools.islice(samples, _OPENING))
        if not opening:
            return
        finder = self._finder()
        distant = self._loader.spread_indices(opening[0], _DISTANT) or opening[:: _OPENING // _DISTANT]
        for ranges in finder.begin(opening, distant):
            self._send(ranges)
        self._progress.has_begun = True
        # Not before, since the job is waiting for those.
        with contextlib.suppress(OSError):
            os.nice(_NICENESS)
        slow_lead = 0
        last_find = time.process_time()
        while chunk := list(itertools.islice(samples, _CHUNK)):
            began = time.monotonic()
            ranges = finder.find(chunk)
            is_slow = time.monotonic() - began > _SLOW_SAMPLE_SECONDS * len(chunk)
            slow_lead += 1 if is_slow else -1
            if slow_lead > 0 and self._overtakings >= _MOST_OVERTAKINGS:
                raise CannotHelp(f"finding a sample's files takes too long to keep ahead of the job; {NAME_THE_FILES}")
            if ranges:
                self._send(ranges)
                last_find = time.process_time()
            elif time.process_time() - last_find > _MOST_FRUITLESS_SECONDS:
                return

    def _finder(self) -> Declared | Discovered:
        if self._loader.paths is not None:
            return Declared(self._mounts, self._loader.paths)
        self._loader.become_worker()
        return Discovered(self._mounts, self._loader.load)

    def _send(self, ranges: list[Range]) -> None:
        # Neighbouring samples often share a file.
        for wanted in dict.fromkeys(ranges):
            self._hints.add(wanted)
        self._hints.send()

    def _samples(self, order: Callable[[], Iterator[Any]]) -> Iterator[object]:
        """Leaves out the batches that the job has read already."""
        was_behind = False
        for number, batch in enumerate(self._batches(order)):
            self._check_stop()
            is_behind = number < self._progress.drawn - self._loader.batches_in_flight
            if is_behind and not was_behind:
                self._overtakings += 1
            was_behind = is_behind
            if not is_behind:
                yield from self._loader.indices(batch)

    def _batches(self, order: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        """Between draws the dataset runs, which must not move the generators that the sampler sees."""
        batches = None
        while True:
            while self._progress.predicted + _DRAW > self._progress.drawn + HORIZON:
                self._pause()
                self._hints.offer()
            drawn = []
            try:
                if batches is None:
                    batches = order()
                for batch in itertools.islice(batches, _DRAW):
                    self._progress.predict(batch)
                    # A sampler may fill the same list again.
                    drawn.append(batch.copy() if isinstance(batch, list) else batch)
            except Exception as error:
                raise SamplerFailed(f"a copy of its sampler fails with {describe(error)}") from error
            if not drawn:
                return
            with _generators_preserved():
                yield from drawn

    def _pause(self) -> None:
        self._progress.has_begun = True
        self._check_stop()
        time.sleep(PAUSE_SECONDS)
        self._check_stop()

    def _check_stop(self) -> None:
        if self._progress.should_stop:
            raise _Stopped


@contextlib.contextmanager
def _generators_preserved() -> Iterator[None]:
    torch = sys.modules["torch"]
    numpy_random = sys.modules.get("numpy.random")
    python_state = random.getstate()
    torch_state = torch.get_rng_state()
    numpy_state = numpy_random.get_state() if numpy_random else None
    yield
    random.setstate(python_state)
    torch.set_rng_state(torch_state)
    if numpy_random:
        numpy_random.set_state(numpy_state)
