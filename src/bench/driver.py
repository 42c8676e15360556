"""Runs a data loader for `warmfs bench --python`, and tells python.rs what happens and when.

The binary embeds this file and passes it to the user's interpreter, so it keeps to Python 3.8's standard library.
"""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import json
import math
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

MAX_DEPTH = 24
SCALARS = {bool, int, float, str, bytes, type(None)}


class RefusedError(Exception):
    """A mistake that one line explains better than a traceback."""


class Channel:
    """The socket to warmfs, moved from standard input to where the loader will not read it."""

    def __init__(self) -> None:
        self.socket = socket.socket(fileno=os.dup(0))
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        self.encode = json.JSONEncoder(ensure_ascii=False).encode

    def send(self, event: str, content: object = None) -> None:
        self.socket.sendall(self.encode({event: content}).encode(errors="replace") + b"\n")

    def send_and_wait(self, event: str, content: object) -> None:
        self.send(event, content)
        self.socket.recv(1)


def describe(value: Any, ancestors: tuple[int, ...] = ()) -> dict[str, Any]:
    """The spec of a batch, in the form that spec.rs reads."""
    name = type(value).__name__
    if type(value) in SCALARS or len(ancestors) >= MAX_DEPTH or id(value) in ancestors:
        return {"type": name}
    ancestors += (id(value),)
    if isinstance(value, Mapping):
        return {"type": "dict", "fields": {str(key): describe(item, ancestors) for key, item in value.items()}}
    if isinstance(value, (list, tuple)):
        return describe_sequence(value, ancestors)
    # Arrays are known by these two attributes, whatever their library. Ragged ones raise when asked for a shape.
    with contextlib.suppress(Exception):
        dtype, shape = str(value.dtype), [int(size) for size in value.shape]
        if min(shape, default=0) >= 0:
            return {"type": "array", "shape": shape, "dtype": dtype}
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        return {"type": name, "fields": {key: describe(item, ancestors) for key, item in fields.items()}}
    return {"type": name}


def describe_sequence(values: list[Any] | tuple[Any, ...], ancestors: tuple[int, ...]) -> dict[str, Any]:
    name = "list" if isinstance(values, list) else "tuple"
    types = set(map(type, values))
    # Lists of tokens are long, and describing each token would cost more than loading it.
    are_scalars = len(types) == 1 and types <= SCALARS
    items = [describe(item, ancestors) for item in (values[:1] if are_scalars else values)]
    if len(values) > 2 and items.count(items[0]) == len(items):
        return {"type": name, "length": len(values), "item": items[0]}
    return {"type": name, "items": items * len(values) if are_scalars else items}


def resolve(reference: str) -> Callable[[], Any]:
    module_name, _, attributes = reference.partition(":")
    try:
        found: Any = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            way_out = f"install that for {sys.executable}, or name your environment's Python with --interpreter"
        elif module_name.endswith(".py") or "/" in module_name:
            way_out = "name it as `import` does: jobs.train for jobs/train.py"
        else:
            way_out = f"run from the directory that holds it, or give an --interpreter other than {sys.executable}"
        raise RefusedError(f"cannot import {module_name}: {error}; {way_out}") from None
    for attribute in attributes.split("."):
        found = getattr(found, attribute, None)
    if not callable(found):
        raise RefusedError(f"the module {module_name} has no function {attributes}")
    function: Callable[[], Any] = found
    return function


def read_profiler(name: str, profiler: Callable[[], Any]) -> float:
    value = profiler()
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, (str, bytes)) and math.isfinite(float(value)):
            return int(value) if isinstance(value, int) else float(value)
    raise RefusedError(f"the profiler {name} must return a finite number, not {value!r:.80}")


def length_of(loader: Any) -> int | None:
    """Only the progress bar needs it, so a loader may refuse in any way it likes."""
    with contextlib.suppress(Exception):
        return len(loader)
    return None


class Run:
    def __init__(self, channel: Channel, settings: dict[str, Any]) -> None:
        self.channel = channel
        self.settings = settings
        self.profilers: dict[str, Callable[[], Any]] = {}
        self.last_spec: dict[str, Any] | None = None
        self.epoch = 0
        self.step = 0

    def place(self) -> str:
        return f"in epoch {self.epoch}, step {self.step}" if self.epoch else "while it was imported and built"

    def measure(self) -> None:
        build = resolve(self.settings["function"])
        self.profilers = {name: resolve(name) for name in self.settings["profilers"]}
        start_ns = time.monotonic_ns()
        loader = build()
        build_ns = time.monotonic_ns() - start_ns
        if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
            raise RefusedError(f"{self.settings['function']} must return an iterable, not {type(loader).__name__}")
        self.channel.send_and_wait("built", {"build_ns": build_ns, "length": length_of(loader)})

        for epoch in range(1, self.settings["epochs"] + 1):
            self.epoch, self.step = epoch, 1
            self.channel.send("epoch_began", time.monotonic_ns())
            if epoch > 1 and isinstance(loader, Iterator):
                # A generator has only one epoch in it.
                loader = build()
            self.iterate(loader)

    def iterate(self, loader: Any) -> None:
        iterator = iter(loader)
        self.channel.send("iterator_ready", time.monotonic_ns())
        limit = self.settings["steps_per_epoch"]
        for batch in iterator:
            self.report_step(time.monotonic_ns(), batch)
            if self.step == limit:
                break
            self.step += 1
        self.channel.send_and_wait("epoch_ended", time.monotonic_ns())

    def report_step(self, time_ns: int, batch: Any) -> None:
        step: dict[str, Any] = {"time_ns": time_ns}
        spec = describe(batch)
        if spec != self.last_spec:
            step["spec"] = self.last_spec = spec
        frequency = self.settings["sampling_frequency"]
        if self.settings["is_profiled"] and (self.step == 1 or (frequency and self.step % frequency == 0)):
            step["profile"] = {name: read_profiler(name, profiler) for name, profiler in self.profilers.items()}
            self.channel.send_and_wait("step", step)
        else:
            self.channel.send("step", step)


def interrupt_once(*_: object) -> None:
    # Ctrl-C comes from the terminal and again from warmfs. The second must not break into the loader's cleanup.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise KeyboardInterrupt


def main() -> None:
    channel = Channel()
    settings = json.loads(sys.argv.pop())
    sys.path.insert(0, os.getcwd())
    run = Run(channel, settings)
    signal.signal(signal.SIGINT, interrupt_once)
    ending: tuple[str, object] = ("finished", None)
    try:
        run.measure()
    except KeyboardInterrupt:
        ending = ("interrupted", None)
    except RefusedError as error:
        ending = ("failed", {"summary": str(error), "traceback": ""})
    except BaseException as error:  # noqa: BLE001 - whatever the user's code raises is reported, even SystemExit
        summary = f"{settings['function']} raised {type(error).__name__} {run.place()}"
        ending = ("failed", {"summary": summary, "traceback": users_traceback(error)})
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with contextlib.suppress(OSError):
        channel.send(*ending)


def users_traceback(error: BaseException) -> str:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))


if __name__ == "__main__":
    main()
