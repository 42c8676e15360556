"""Reads a directory through pfio, and prints the trace of its second epoch.

Arguments: the directory, then the caches in front of it, nearest first: a URL, or a directory for pfio's file cache.
"""

import contextlib
import json
import os
import sys
import time
import types

spans = []


@contextlib.contextmanager
def record(tag, trace=False):
    began = time.monotonic_ns()
    yield
    if trace:
        duration = time.monotonic_ns() - began
        spans.append({"name": tag, "ph": "X", "ts": began / 1000, "dur": duration / 1000, "pid": 1, "tid": 1})


# pfio records through pytorch-pfn-extras, which would bring all of PyTorch.
sys.modules["pytorch_pfn_extras.profiler"] = types.SimpleNamespace(record=record, record_iterable=None)

from pfio.cache import FileCache, HTTPCache
from pfio.v2 import Local

directory, *places = sys.argv[1:]
names = sorted(os.listdir(directory))
source = Local(directory, trace=True)


def open_cache(place):
    if place.startswith("http:"):
        return HTTPCache(len(names), place, trace=True)
    return FileCache(len(names), dir=place, trace=True)


def read(index, caches):
    if caches:
        return caches[0].get_and_cache(index, lambda index: read(index, caches[1:]))
    with source.open(names[index], "rb") as file:
        return file.read()


caches = [open_cache(place) for place in places]
for _epoch in range(2):
    spans.clear()
    for index in range(len(names)):
        assert read(index, caches)
json.dump(spans, sys.stdout)
