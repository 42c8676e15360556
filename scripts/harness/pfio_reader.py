"""One shuffled epoch through pfio's HTTPCachedFS: `pfio_reader.py URL DIRECTORY PROCESSES`.

As with `warmfs bench`, starting the readers is not timed, and the walk is timed by itself.
"""

import json
import multiprocessing
import os
import random
import sys
import time
from functools import cache
from typing import Any

from pfio.v2 import HTTPCachedFS, Local  # type: ignore[import-untyped, import-not-found, unused-ignore]

BATCH_SIZE = 32


@cache
def filesystem() -> Any:
    return HTTPCachedFS(sys.argv[1], Local(sys.argv[2]))


def read(name: str) -> int:
    with filesystem().open(name, "rb") as file:
        return len(file.read())


def main() -> None:
    root = sys.argv[2]
    with multiprocessing.get_context("fork").Pool(int(sys.argv[3]), initializer=filesystem) as pool:
        start = time.monotonic()
        names = [f"{parent}/{name}"[len(root) + 1 :] for parent, _, files in os.walk(root) for name in files]
        walked = time.monotonic()
        random.Random(0).shuffle(names)
        size = sum(pool.imap_unordered(read, names, BATCH_SIZE))
        print(json.dumps({"bytes": size, "walk_s": walked - start, "epoch_s": time.monotonic() - walked}))


if __name__ == "__main__":
    main()
