"""Loaders with known behaviour, for the tests of `warmfs bench --python`."""

import dataclasses
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

FORK = multiprocessing.get_context("fork")
yield_times = []


class Array:
    def __init__(self, *shape, dtype="float32"):
        self.shape, self.dtype = shape, dtype


@dataclasses.dataclass
class Box:
    scale: Array


class Sleeper:
    def __init__(self):
        time.sleep(0.05)

    def __iter__(self):
        time.sleep(0.03)
        yield_times.append(time.monotonic())
        return self.batches()

    def batches(self):
        for _ in range(7):
            time.sleep(0.02)
            yield_times.append(time.monotonic())
            yield Array(4, 2)


def clock():
    """A profiler: the seconds since Sleeper gave the batch before this one."""
    return time.monotonic() - yield_times[-2]


def ragged():
    yield from (Array(4), Array(4), Array(3), Array(4))


def uneven():
    return [(Array(4, 3), Array(5))]


def nested():
    batch = {"image": Array(4, 3), "pair": (Array(4, dtype="int64"), None), "names": list("abcd"), 7: Box(Array())}
    batch["odd\udcff\x1b"] = batch
    yield batch
    reordered = dict(reversed(batch.items()))
    reordered["odd\udcff\x1b"] = reordered
    yield reordered


def noisy():
    print("noise")
    os.write(1, b"noise\n")
    subprocess.run("echo noise; cat", shell=True, check=True)
    return [sys.stdin.read()]


def allocate_and_read(connection):
    # A name that the kernel has cut in the middle of a character.
    Path("/proc/self/comm").write_text("\u00e9" * 8, encoding="utf-8")
    connection.send("started")
    connection.recv()
    held = b"x" * (100 << 20)
    with open("/dev/zero", "rb", buffering=0) as zeros:
        for _ in range(480):
            zeros.read(64 << 10)
    connection.send(len(held))
    connection.recv()


def hungry_child():
    ours, theirs = FORK.Pipe()
    child = FORK.Process(target=allocate_and_read, args=(theirs,))
    child.start()
    ours.recv()
    yield "before"
    ours.send("go")
    ours.recv()
    yield "holding"
    ours.send("end")
    child.join()
    yield "after"


def start_children():
    """A forked worker, and an orphan in a session of its own that ignores SIGTERM."""
    worker = FORK.Process(target=time.sleep, args=(120,), daemon=True)
    worker.start()
    orphan = subprocess.check_output(["setsid", "sh", "-c", "trap '' TERM; sleep 120 >&2 & echo $!"])
    Path("pids").write_text(f"{os.getpid()} {worker.pid} {int(orphan)}")


class Failing:
    def __init__(self):
        start_children()
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        yield from (1, 2)
        if self.epoch == 2:
            raise ValueError("bad record")
        yield from (3, 4)


def killed():
    start_children()
    yield 1
    os.kill(os.getpid(), signal.SIGKILL)


def stalling():
    start_children()
    yield from (1, 2)
    try:
        print("stalled")
        for _ in range(1200):
            time.sleep(0.1)
    finally:
        time.sleep(0.2)
        print("cleaned up")


def read_mount():
    return (path.read_bytes() for path in Path(os.environ["DATA"]).glob("*/*"))
