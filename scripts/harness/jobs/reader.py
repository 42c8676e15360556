"""Reads listed files with no directory walk, for one machine or several at once: `reader.py PLAN.json`.

The plan has `machines`, each with a `root` and `pieces` of [name, offset, length]; a length of 0 is the whole file.
Each machine's `readers` processes share its pieces, and all begin together. They stop early after `limit_s`, if that
is given. `mapped` copies the pieces out of a mapping, and `pfio` is a URL to read through with pfio's HTTPCachedFS.
It prints each machine's pieces, bytes and seconds. Starting the processes is not timed.
"""

import json
import math
import mmap
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable
from functools import cache
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import Any

READ_SIZE = 1 << 20


def piece_reader(root: str, plan: Any) -> Callable[[str, int, int], int]:
    buffers = [bytearray(READ_SIZE)]

    @cache
    def descriptor(name: str) -> int:
        return os.open(f"{root}/{name}", os.O_RDONLY)

    @cache
    def mapping(name: str) -> mmap.mmap:
        return mmap.mmap(descriptor(name), 0, access=mmap.ACCESS_READ)

    def copy(name: str, offset: int, length: int) -> int:
        return len(mapping(name)[offset : offset + length])

    def read(name: str, offset: int, length: int) -> int:
        if length:
            return len(os.pread(descriptor(name), length, offset))
        file, size = os.open(f"{root}/{name}", os.O_RDONLY), 0
        while got := os.readv(file, buffers):
            size += got
        os.close(file)
        return size

    if not plan["pfio"]:
        return copy if plan["mapped"] else read

    from pfio.v2 import HTTPCachedFS, Local  # type: ignore[import-untyped, import-not-found, unused-ignore]

    filesystem = HTTPCachedFS(plan["pfio"], Local(root))

    def read_with_pfio(name: str, _offset: int, _length: int) -> int:
        with filesystem.open(name, "rb") as file:
            return len(file.read())

    return read_with_pfio


def work(root: str, pieces: list[Any], plan: Any, barrier: Barrier, results: Connection) -> None:
    try:
        read = piece_reader(root, plan)
    except BaseException:
        barrier.abort()
        raise
    barrier.wait()
    start = time.monotonic()
    deadline = start + (plan["limit_s"] or math.inf)
    count = size = 0
    for piece in pieces:
        size += read(*piece)
        count += 1
        if time.monotonic() > deadline:
            break
    results.send((count, size, start, time.monotonic()))


def main() -> None:
    # An ordinary exit ends the readers too.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    plan = json.loads(Path(sys.argv[1]).read_text())
    context, readers = multiprocessing.get_context("fork"), plan["readers"]
    barrier = context.Barrier(readers * len(plan["machines"]))

    def start(machine: Any, index: int) -> Connection:
        ours, theirs = context.Pipe(duplex=False)
        arguments = (machine["root"], machine["pieces"][index::readers], plan, barrier, theirs)
        context.Process(target=work, args=arguments, daemon=True).start()
        theirs.close()
        return ours

    totals = []
    for pipes in [[start(machine, index) for index in range(readers)] for machine in plan["machines"]]:
        counts, sizes, starts, ends = zip(*(pipe.recv() for pipe in pipes), strict=True)
        totals.append({"pieces": sum(counts), "size": sum(sizes), "seconds": max(ends) - min(starts)})
    print(json.dumps(totals))


if __name__ == "__main__":
    main()
