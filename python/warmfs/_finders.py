"""Two ways from samples to their files: the user's `paths` function, and dry runs of the dataset."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from . import _libc
from ._dry_run import DryRun, Outcome, Visit
from ._hints import Range, is_path, locate_hint
from ._mounts import File, MountTable
from ._notice import CannotHelp, describe
from ._patterns import Pattern

NAME_THE_FILES = "name the files with warmfs.lookahead(loader, paths=...)"

# How many samples it takes to tell what a dataset does.
_EXAMPLES = 64
# A file above this size is hinted only if a sample reads a good part of it.
_LARGE_FILE = 16 << 20
# Stand-ins are held open, in memory.
_MOST_STAND_INS = 64
_MISSING = "/proc/self/no such file"


class Declared:
    def __init__(self, mounts: MountTable, paths: Callable[[Any], Any]) -> None:
        self._mounts = mounts
        self._paths = paths

    def begin(self, indices: list[object], distant: list[object]) -> Iterator[list[Range]]:
        ranges = self.find(indices)
        if not ranges and not self.find(distant):
            raise CannotHelp("its paths function names no file in a warmfs mount")
        yield ranges

    def find(self, indices: list[object]) -> list[Range]:
        try:
            located = [locate_hint(self._mounts, hint) for index in indices for hint in _each(self._paths(index))]
        except Exception as error:
            raise CannotHelp(f"its paths function fails with {describe(error)}") from error
        return [wanted for wanted in located if wanted is not None]


def _each(hints: Any) -> Iterable[object]:
    if hints is None:
        return []
    is_range = isinstance(hints, (tuple, list)) and len(hints) == 3 and hasattr(hints[1], "__index__")
    return [hints] if is_path(hints) or is_range else hints


class _Step(NamedTuple):
    """What to do at a sample's first path in a mount, at its second, and so on."""

    is_hinted: bool
    stand_in: str | None = None


class Discovered:
    """Runs each sample only as far as its last file, which one sample that is run in full has shown.

    The files before the last are replaced by copies of that sample's, so nothing waits for the source. Where their
    names follow a pattern, a sample is stopped at its first file and nothing is decoded either.
    """

    def __init__(self, mounts: MountTable, load: Callable[[Any], object]) -> None:
        self._dry_run = DryRun(mounts, load)
        self._steps = [_Step(is_hinted=True)]
        self._pattern: Pattern | None = None
        # The dataset catches the exception that stops it, and goes on to another file.
        self._is_stubborn = False

    def begin(self, indices: list[object], distant: list[object]) -> Iterator[list[Range]]:
        """Gives the first file of each sample at once, and the others when it has learned how to find them."""
        examples, rest = indices[:_EXAMPLES], indices[_EXAMPLES:]
        first_files, error = self._first_files(examples)
        early = [Range(file) for _, file in first_files]
        has_several_samples = _count_samples(first_files) > 1
        if len(set(early)) < 2 and not self._is_stubborn:
            # In an unshuffled order they may all lie in one shard, or in a part that is in memory.
            first_files += self._first_files(distant)[0]
        if not first_files and error is not None:
            raise CannotHelp(f"a dry run of its dataset fails with {describe(error)}; {NAME_THE_FILES}")
        if not first_files:
            raise CannotHelp(f"its samples were not seen to open files in a warmfs mount; if they do, {NAME_THE_FILES}")
        is_shared = _count_samples(first_files) > 1 and len({file for _, file in first_files}) == 1
        shared_file = first_files[0][1] if is_shared else None
        if shared_file is None:
            yield early
        if shared_file is None and rest and not self._is_stubborn:
            more = self.find(rest)
            yield more
            early += more

        self._learn_steps(*first_files[0], shared_file)
        if len(self._steps) == 1 and shared_file is None and not self._is_stubborn:
            return
        samples = [files for files in map(self._files_by_steps, examples) if files]
        if sum(step.is_hinted for step in self._steps) > 1 and has_several_samples:
            self._pattern = Pattern.learn(samples)
        ranges = [Range(file) for files in samples for file in files] + (self.find(rest) if rest else [])
        sent = set(early)
        yield [wanted for wanted in ranges if wanted not in sent]

    def find(self, indices: list[object]) -> list[Range]:
        if self._pattern and self._files(indices[0]) != self._files_by_steps(indices[0]):
            self._pattern = None
        return [Range(file) for index in indices for file in self._files(index)]

    def _files(self, index: object) -> list[File]:
        if self._pattern:
            first_hinted = [step.is_hinted for step in self._steps].index(True)
            first = self._run(index, self._steps[: first_hinted + 1])
            files = self._pattern.files(first[0]) if first else []
            if files is not None:
                return files
        return self._files_by_steps(index)

    def _files_by_steps(self, index: object) -> list[File]:
        return self._run(index, self._steps)

    def _run(self, index: object, steps: list[_Step]) -> list[File]:
        outcome = self._dry_run.cut_short(index, [step.stand_in for step in steps])
        return [file for file, step in zip(outcome.visits, steps) if step.is_hinted]

    def _first_files(self, indices: list[object]) -> tuple[list[tuple[object, File]], BaseException | None]:
        """Of the samples that have one. Also gives what the last sample raised."""
        found: list[tuple[object, File]] = []
        outcome = self._dry_run.cut_short(indices[0], [None])
        if not outcome.visits:
            # The sample may have imported its reader only now, or hold it under another name.
            self._dry_run.readers.wrap_imported()
            self._dry_run.readers.wrap_aliases()
        for index in indices:
            outcome = self._dry_run.cut_short(index, [None])
            if outcome.visits:
                found.append((index, next(iter(outcome.visits))))
            if outcome.went_on:
                # Until there is a stand-in, each such sample would wait for the source.
                self._is_stubborn = True
                break
        return found, outcome.error

    def _learn_steps(self, index: object, first_file: File, shared_file: File | None) -> None:
        outcome, bytes_read = self._measure(index)
        repeatable = set(outcome.visits)
        if list(outcome.visits) != [first_file]:
            # A second run leaves out what the dataset loads only once, and shows what it picks at random.
            again, bytes_read_again = self._measure(index)
            if again.visits:
                outcome, bytes_read = again, bytes_read_again
        hinted = []
        refusal = "its samples were not seen to open files of their own"
        for file, visit in outcome.visits.items():
            if not visit.is_opened:
                continue
            if file == shared_file:
                refusal = f"its samples all read one file, {visit.path}"
            elif file not in repeatable:
                refusal = "its samples pick their files at random"
            elif _size(visit.path) > max(_LARGE_FILE, 4 * bytes_read):
                refusal = f"its samples read small parts of large files, such as {visit.path}"
            else:
                hinted.append(file)
        if not hinted:
            raise CannotHelp(f"{refusal}; if you know what each reads, {NAME_THE_FILES}")
        self._steps = []
        for file, visit in outcome.visits.items():
            is_last = file == hinted[-1]
            has_stand_in = (not is_last or self._is_stubborn) and len(self._steps) < _MOST_STAND_INS
            self._steps.append(_Step(file in hinted, _stand_in(visit) if has_stand_in else None))
            if is_last:
                break

    def _measure(self, index: object) -> tuple[Outcome, float]:
        before = _bytes_read()
        outcome = self._dry_run.in_full(index)
        after = _bytes_read()
        return outcome, float("inf") if before is None or after is None else after - before


def _count_samples(first_files: list[tuple[object, File]]) -> int:
    return len({repr(index) for index, _ in first_files})


def _bytes_read() -> int | None:
    try:
        with open("/proc/self/io", "rb") as counters:
            return int(counters.readline().split()[1])
    except OSError:
        return None


def _size(path: str) -> int:
    try:
        return os.stat(path).st_size
    except OSError:
        return 0


def _stand_in(visit: Visit) -> str | None:
    """A local path that answers as this one does."""
    try:
        status = os.stat(visit.path)
        if stat.S_ISDIR(status.st_mode):
            return None if visit.is_opened else "/"
        if not stat.S_ISREG(status.st_mode) or status.st_size > _LARGE_FILE:
            return None
        with open(visit.path, "rb") as original:
            content = original.read()
        copy = _libc.memory_file()
        with open(copy, "wb", closefd=False) as writer:
            writer.write(content)
    except FileNotFoundError:
        return _MISSING
    except OSError:
        return None
    return f"/proc/self/fd/{copy}"
