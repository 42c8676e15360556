"""What the cases share. $MOUNT is a live mount of $SOURCE, and $SCRATCH an ordinary directory.

Hints go to the real daemon. They are also copied to a log, and the job is held at each batch until its child has
nothing to do, so that the log is the same however busy the machine is.
"""

import contextlib
import io
import os
import random
import time
import unittest
import warnings
from pathlib import Path

import numpy
import torch
from torch.utils.data import Dataset

from warmfs import _forecast, _hints, _isolation, _loaders, _notice

SOURCE, MOUNT, SCRATCH = (Path(os.environ[name]) for name in ("SOURCE", "MOUNT", "SCRATCH"))
LOG = SCRATCH / "hints"
COUNT = 96
log_descriptor = None


def after(owner, name, addition):
    original = getattr(owner, name)

    def both(*arguments):
        original(*arguments)
        addition(*arguments)

    setattr(owner, name, both)


def open_log(_null):
    global log_descriptor
    log_descriptor = os.open(LOG, os.O_WRONLY | os.O_APPEND)


def log(kind, text=""):
    os.write(log_descriptor, f"{os.getpid()}\t{kind}\t{text}\n".encode())


def log_hint(_hints, wanted):
    log("hint", wanted.file.path + (f" {wanted.offset}+{wanted.length}" if wanted.length else ""))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.005)


def wait_for_child(follower, _iterator, _batch):
    child = follower._child
    if child is not None and Case.holds_job:
        wait_until(lambda: child._has_ended() or f"{child._pid}\tidle" in LOG.read_text())


after(_isolation, "_replace_descriptors", open_log)
after(_hints.Hints, "add", log_hint)
after(_forecast.Forecast, "_pause", lambda _: log("idle"))
after(_loaders._Follower, "batch_drawn", wait_for_child)
_forecast.PAUSE_SECONDS = 0.01


def hinted():
    lines = (line.split("\t") for line in LOG.read_text().splitlines())
    return [text for _, kind, text in lines if kind == "hint"]


def children():
    """This process's helpers, dead or alive."""
    found = []
    for status in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            pid, name, _, parent = status.read_text().split()[:4]
            if name == "(warmfs-ahead)" and int(parent) == os.getpid():
                found.append(int(pid))
    return found


def make(template, content=lambda index: str(index).encode()):
    """Creates a file for each index, and gives their names relative to the source."""
    names = [template.format(index) for index in range(COUNT)]
    for index, name in enumerate(names):
        if not (SOURCE / name).exists():
            (SOURCE / name).parent.mkdir(parents=True, exist_ok=True)
            (SOURCE / name).write_bytes(content(index))
    return names


NAMES = make("plain/{}")


def draw_from_every_generator():
    return random.random(), float(numpy.random.rand()), torch.rand(1).item()


def seed_every_generator(seed):
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)


class Augmented(Dataset):
    """Draws before its open and after it."""

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        before = draw_from_every_generator()
        return NAMES[index], repr((before, (MOUNT / NAMES[index]).read_bytes(), draw_from_every_generator()))


class Calling(Dataset):
    def __init__(self, read):
        self.read = read

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        self.read(index)
        return index


class Case(unittest.TestCase):
    holds_job = True

    def setUp(self):
        warnings.simplefilter("ignore")
        Case.holds_job = True
        LOG.write_text("")
        _notice._said.clear()
        self.stderr = io.StringIO()
        redirection = contextlib.redirect_stderr(self.stderr)
        redirection.__enter__()
        self.addCleanup(redirection.__exit__, None, None, None)

    def said(self):
        return [line for line in self.stderr.getvalue().splitlines() if line.startswith("warmfs:")]

    def assert_said_once(self, words):
        self.assertEqual(len(self.said()), 1, self.said())
        self.assertIn(words, self.said()[0])
