"""The benchmark's rows, in groups. Each group is one table. Those that drop the page cache come last."""

from typing import Any

from . import daemon, defaults, environment, sparse, speed, training, workloads
from .case import Case

GROUPS: dict[str, dict[str, Case[Any]]] = {
    "training": training.CASES,
    "workloads": workloads.CASES,
    "environment": environment.CASES,
    "defaults": defaults.CASES,
    "sparse": sparse.CASES,
    "daemon": daemon.CASES,
    "speed": speed.CASES,
}

CASES = {name: case for group in GROUPS.values() for name, case in group.items()}
