"""The life of the forked child, as the job sees it."""

from __future__ import annotations

import _thread
import atexit
import contextlib
import ctypes
import os
import random
import select
import signal
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from ._finders import NAME_THE_FILES
from ._forecast import Forecast, SamplerFailed
from ._isolation import isolate
from ._mounts import MountTable
from ._notice import CannotHelp, describe
from ._progress import Progress
from ._pytorch import Loader, use_one_thread

# The first hints take a few reads. A child that has not sent them by now may wait for a thread that it lacks.
_BEGIN_SECONDS = 20
# How long a child gets to drop its hints, before it is killed.
_STOP_SECONDS = 0.5
# How long the job stands still at most, while a child copies the memory that they share.
_COPY_SECONDS = 0.25

_unreaped: set[Child] = set()


class Child:
    """`is_early` says that it was forked before the workers, and so has to guess how the sampler will be started."""

    def __init__(self, loader: Loader, mounts: MountTable, order: Callable[[], Iterator[Any]], is_early: bool) -> None:
        self.is_early = is_early
        self.progress = Progress.shared()
        self.progress.drawn = 0 if is_early else 1
        self._parent = os.getpid()
        self._began = time.monotonic()
        self._status: int | None = None
        # A lock that the job took before the child has copied it would stay taken in the copy.
        with _awaiting_isolation():
            self._fork(Forecast(loader, mounts, self.progress), order)

    def _fork(self, forecast: Forecast, order: Callable[[], Iterator[Any]]) -> None:
        # Python seeds this generator anew in a child.
        random_state = random.getstate()
        # The child keeps them blocked: the job's handlers, such as one that saves a checkpoint, must not run there.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._pid = os.fork()
            if self._pid == 0:
                self._live(forecast, order, random_state)
            _unreaped.add(self)
        finally:
            if not self._is_ours():
                os._exit(1)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _live(self, forecast: Forecast, order: Callable[[], Iterator[Any]], random_state: Any) -> NoReturn:
        try:
            isolate(self._parent, ctypes.addressof(self.progress))
            use_one_thread()
            random.setstate(random_state)
            forecast.run(order)
        except CannotHelp as reason:
            # One that is forked after the sampler's first batch may do better.
            if not (self.is_early and isinstance(reason, SamplerFailed)):
                self.progress.give_up(str(reason))
        except BaseException as error:  # noqa: BLE001 - it has nowhere else to go
            self.progress.give_up(f"its helper process fails with {describe(error)}")
        os._exit(0)

    def check_health(self) -> None:
        """Raises CannotHelp if another child would fare no better."""
        if not self._is_ours():
            return
        status = self._status or 0
        if self.progress.has_given_up:
            raise CannotHelp(self.progress.reason.decode(errors="replace"))
        # It is killed if the thread that forked it ends.
        if os.WIFSIGNALED(status) and os.WTERMSIG(status) != signal.SIGKILL:
            cause = signal.strsignal(os.WTERMSIG(status))
            raise CannotHelp(f"a dry run has crashed ({cause}), perhaps in writing to shared memory; {NAME_THE_FILES}")

    def is_stuck(self) -> bool:
        has_sent_hints = self.progress.has_begun or self.progress.has_finished
        return not has_sent_hints and time.monotonic() - self._began > _BEGIN_SECONDS

    def has_ended_too_soon(self) -> bool:
        is_overdue = self.progress.predicted < self.progress.drawn or not self.progress.has_begun
        return is_overdue and not self.progress.has_finished and self._has_ended()

    def stop(self) -> None:
        """Returns at once."""
        if not self._is_ours() or self._has_ended():
            return
        self.progress.should_stop = True
        # The garbage collector may call this at any point, even under one of the `threading` module's locks.
        with contextlib.suppress(RuntimeError):
            _thread.start_new_thread(self._reap, ())

    def _is_ours(self) -> bool:
        """A worker inherits this object too."""
        return os.getpid() == self._parent

    def _reap(self) -> None:
        self._end()
        # On a busy machine it may take long to die, and nobody would come for it later.
        if not self._has_ended():
            with contextlib.suppress(ChildProcessError):
                os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOWAIT)
            self._has_ended()

    def _end(self) -> None:
        if not self._wait():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
            self._wait()

    def _wait(self) -> bool:
        deadline = time.monotonic() + _STOP_SECONDS
        while not self._has_ended() and time.monotonic() < deadline:
            time.sleep(0.005)
        return self._has_ended()

    def _has_ended(self) -> bool:
        if self._status is None:
            try:
                pid, status = os.waitpid(self._pid, os.WNOHANG)
            except ChildProcessError:  # the job has waited for it
                pid, status = self._pid, 0
            if pid:
                self._status = status
                _unreaped.discard(self)
        return self._status is not None


@contextlib.contextmanager
def _awaiting_isolation() -> Iterator[None]:
    """Ends when a child that is forked inside has closed the descriptors that it inherited."""
    read_end, write_end = os.pipe()
    with open(read_end, "rb", buffering=0) as reader:
        with open(write_end, "wb", buffering=0):
            yield
        hangup = select.poll()
        hangup.register(reader, select.POLLHUP)
        hangup.poll(1000 * _COPY_SECONDS)


@atexit.register
def _stop_all() -> None:
    """They would die with the job anyway, but would leave their hints in a mount that outlives it."""
    children = [child for child in _unreaped.copy() if child._is_ours()]
    for child in children:
        child.progress.should_stop = True
    for child in children:
        child._end()
