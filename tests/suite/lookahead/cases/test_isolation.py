"""Whatever a dataset does before its open, the job sees it done once."""

import contextlib
import ctypes
import fcntl
import itertools
import logging
import multiprocessing
import os
import signal
import socket
import sqlite3
import subprocess
import time
from unittest import mock

import filelock
import torch
from support import COUNT, NAMES, SCRATCH, Calling, Case, children, hinted, wait_until
from test_datasets import read
from torch.utils.data import DataLoader

import warmfs
from warmfs import _isolation

EACH_ONCE = [str(index) for index in range(COUNT)]


class SideEffects(Case):
    def run_epoch(self, effect):
        def sample(index):
            effect(index)
            read(index)

        self.assertEqual(len(list(warmfs.lookahead(DataLoader(Calling(sample), 8)))), COUNT // 8)

    def test_a_file_that_each_sample_appends_to(self):
        def append(index):
            with open(SCRATCH / "appended", "a") as file:
                print(index, file=file)

        self.run_epoch(append)
        self.assertEqual((SCRATCH / "appended").read_text().split(), EACH_ONCE)
        self.assertEqual(hinted(), NAMES)

    def test_a_log_that_is_open_and_a_buffer_that_is_not_flushed(self):
        logger = logging.getLogger("samples")
        logger.propagate = False
        logger.addHandler(logging.FileHandler(SCRATCH / "logged"))
        with open(SCRATCH / "buffered", "w") as buffered:
            buffered.write("start\n")
            self.run_epoch(lambda index: (logger.error(index), print(index, file=buffered, flush=True)))
        self.assertEqual((SCRATCH / "logged").read_text().split(), EACH_ONCE)
        self.assertEqual((SCRATCH / "buffered").read_text().split(), ["start", *EACH_ONCE])
        self.assertEqual(hinted(), NAMES)

    def test_the_position_of_a_file_that_is_open(self):
        (SCRATCH / "bytes").write_bytes(bytes(range(COUNT)))
        seen = []
        with open(SCRATCH / "bytes", "rb", buffering=0) as file:
            self.run_epoch(lambda _: seen.extend(file.read(1)))
        self.assertEqual(seen, list(range(COUNT)))
        self.assertEqual(hinted(), NAMES)

    def test_counters_in_shared_memory(self):
        counter, counts = multiprocessing.Value("i"), torch.zeros(COUNT).share_memory_()

        def count(index):
            with counter.get_lock():
                counter.value += 1
            counts[index] += 1

        self.run_epoch(count)
        self.assertEqual((counter.value, counts.tolist()), (COUNT, [1] * COUNT))
        self.assertEqual(hinted(), NAMES)

    def test_a_shared_lock_that_the_job_takes_right_after_the_fork(self):
        lock, job, unshare = multiprocessing.Lock(), os.getpid(), _isolation._unshare_memory

        def unshare_late(address):
            time.sleep(0.1)
            unshare(address)

        def sample(index):
            with lock:
                if os.getpid() == job and index == 0:
                    wait_until(lambda: hinted() == NAMES)
                read(index)

        Case.holds_job = False
        patient_job = mock.patch("warmfs._child._COPY_SECONDS", 60)
        with patient_job, mock.patch("warmfs._isolation._unshare_memory", unshare_late):
            self.assertEqual(len(list(warmfs.lookahead(DataLoader(Calling(sample), 8)))), COUNT // 8)

    def test_locks_on_files(self):
        job, path = os.getpid(), SCRATCH / "locked"

        def lock_in_the_child(_index):
            if os.getpid() != job:
                with open(path) as file, filelock.FileLock(path, timeout=0):
                    for lock in fcntl.flock, fcntl.lockf:
                        lock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)

        with open(path, "w") as held:
            # A real lock would be refused.
            for lock in fcntl.flock, fcntl.lockf:
                lock(held, fcntl.LOCK_EX)
            self.run_epoch(lock_in_the_child)
        self.assertEqual(hinted(), NAMES)

    def test_much_shared_memory(self):
        counts = torch.zeros(1 << 20).share_memory_()
        self.run_epoch(lambda index: counts[index].add_(1))
        self.assertEqual(counts.sum(), COUNT)
        self.assert_said_once("shared memory")

    def test_sockets_old_and_new(self):
        with contextlib.ExitStack() as stack:
            server = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=4 * COUNT))
            ours, theirs = map(stack.enter_context, socket.socketpair())

            def send(_index):
                os.write(theirs.fileno(), b"x")
                socket.create_connection(server.getsockname()).close()

            self.run_epoch(send)
            self.assertEqual(len(ours.recv(4 * COUNT)), COUNT)
            server.setblocking(False)
            for _ in range(COUNT):
                server.accept()[0].close()
            self.assertRaises(BlockingIOError, server.accept)
        self.assert_said_once("a dry run of its dataset fails with OSError")

    def test_what_libraries_and_programs_do_in_c(self):
        job, top = os.getpid(), SCRATCH / "effects"
        top.mkdir()
        (top / "kept").touch()
        signals = []
        self.addCleanup(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, lambda *_: signals.append(1)))
        effects = [
            lambda: ctypes.CDLL(None).fopen(bytes(top / "opened"), b"w"),
            lambda: torch.save(1, str(top / "saved")),
            lambda: sqlite3.connect(top / "database").execute("create table samples (id)"),
            lambda: subprocess.run(["touch", top / "touched"], check=False),
            lambda: os.mkdir(top / "made"),
            lambda: os.rename(top / "kept", top / "renamed"),
            lambda: os.unlink(top / "kept"),
            lambda: os.kill(job, signal.SIGUSR1),
        ]

        def try_all_in_the_child(index):
            for effect in effects if os.getpid() != job and index < 2 else []:
                with contextlib.suppress(Exception):
                    effect()

        self.run_epoch(try_all_in_the_child)
        self.assertEqual((os.listdir(top), signals), (["kept"], []))
        self.assertEqual(hinted(), NAMES)

    def test_a_signal_to_the_whole_job_runs_no_handler_in_the_child(self):
        self.addCleanup(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, lambda *_: os._exit(1)))
        _batches, child = self.begin_endless_epoch()
        os.kill(child, signal.SIGTERM)
        with open(f"/proc/{child}/status") as status:
            pending = next(line for line in status if line.startswith("ShdPnd"))
        self.assertEqual(int(pending.split()[1], 16), 1 << signal.SIGTERM - 1)

    def test_a_child_that_is_killed_costs_the_job_nothing(self):
        batches, child = self.begin_endless_epoch()
        os.kill(child, signal.SIGKILL)
        self.assertEqual([next(batches).item() for _ in range(3)], [1, 2, 3])
        self.assertEqual(self.said(), [])

    def test_a_child_that_is_slow_to_die_leaves_no_zombie(self):
        batches, child = self.begin_endless_epoch()
        with mock.patch("warmfs._child._STOP_SECONDS", 0):
            os.kill(child, signal.SIGSTOP)
            del batches
            wait_until(lambda: not children())

    def begin_endless_epoch(self):
        wait_until(lambda: not children())
        batches = iter(warmfs.lookahead(DataLoader(Calling(read), sampler=itertools.cycle(range(COUNT)))))
        next(batches)
        (child,) = children()
        return batches, child
