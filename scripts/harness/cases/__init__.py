"""The benchmark's cases, in groups. Those that drop the page cache come last, since the others' data is in it."""

from typing import Any

from . import cluster, cold, daemon, imports, speed, training
from .case import Case

GROUPS: dict[str, dict[str, Case[Any]]] = {
    "pytorch": {**training.CASES, **imports.CASES},
    "cold": cold.CASES,
    "cluster": cluster.CASES,
    "daemon": daemon.CASES,
    "speed": speed.CASES,
}

CASES = {name: case for group in GROUPS.values() for name, case in group.items()}

SMALL_FILE_CASES = ["warm", "live", "disk", "first", "http", "trace", "fast-source", "prefetch"]
