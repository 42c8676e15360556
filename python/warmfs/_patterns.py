"""Names a sample's other files after its first, as `masks/17.png` after `images/17.jpg`."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ._mounts import File

# Ways to cut a path into words, coarsest first: into directories, stem and suffix; at punctuation; around numbers.
_CUTS = (re.compile(r"(/|\.(?=[^./]*$))"), re.compile(r"([\W_])"), re.compile(r"(\d+|[\W_])"))


class Pattern:
    """Each word of each other path is a constant, or the number of a word in the first path."""

    def __init__(self, cut: re.Pattern[str], word_count: int, others: list[tuple[str, list[str | int]]]) -> None:
        self._cut = cut
        self._word_count = word_count
        self._others = others

    @staticmethod
    def learn(samples: Sequence[list[File]]) -> Pattern | None:
        """A pattern that every sample follows."""
        if len({len(files) for files in samples}) != 1:
            return None
        for cut in _CUTS:
            first = _columns(cut, [files[0] for files in samples])
            others = []
            for files in list(zip(*samples))[1:]:
                columns = _columns(cut, files)
                if not first or not columns or any(column not in first and len(set(column)) > 1 for column in columns):
                    break
                # Copying is the better guess: in a sorted order, the first samples all lie in one directory.
                words = [first.index(column) if column in first else column[0] for column in columns]
                others.append((files[0].device, words))
            else:
                return Pattern(cut, len(first), others)
        return None

    def files(self, first: File) -> list[File] | None:
        known = self._cut.split(first.path)
        if len(known) != self._word_count:
            return None
        files = [first]
        for device, words in self._others:
            files.append(File(device, "".join(known[word] if isinstance(word, int) else word for word in words)))
        return files


def _columns(cut: re.Pattern[str], files: Sequence[File]) -> list[tuple[str, ...]]:
    """The words at each place. None at all if the paths have different numbers of them."""
    rows = [cut.split(file.path) for file in files]
    return list(zip(*rows)) if len({len(row) for row in rows}) == 1 else []
