"""Decides which loaders get a child and when, and checks each child against the batches that the job really draws."""

from __future__ import annotations

import contextlib
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from . import _pytorch
from ._child import Child
from ._finders import NAME_THE_FILES
from ._mounts import MountTable
from ._notice import CannotHelp, describe, say_once

# After the first few, forks may take this share of the time. It matters to a job that begins an epoch for each step.
_FREE_FORKS = 4
_FORK_SHARE = 0.02
# A child that was right for this many batches is worth replacing: an endless sampler may just have reshuffled.
_TRUSTED_BATCHES = 8


class _Paths:
    """A `paths` function. It often refers to its dataset, so only loaders hold it for good, lest that never be freed."""

    def __init__(self, function: Callable[[Any], Any] | None) -> None:
        self.function = function

    def __reduce__(self) -> tuple[Any, ...]:
        """A loader must stay fit for pickling."""
        return type(None), ()


class _Dataset:
    """What lasts from epoch to epoch. It goes by dataset, since accelerate and Lightning build the loader anew."""

    def __init__(self, loader: Any, paths: Callable[[Any], Any] | None) -> None:
        self.name = type(loader.dataset).__name__
        # The loader that is built in this one's place takes it over.
        self._unclaimed_paths: _Paths | None = _Paths(paths)
        self._paths = weakref.ref(self._unclaimed_paths)
        loader._warmfs_paths = self._unclaimed_paths
        self.is_given_up = False
        self.may_start_early = True
        self._created = time.monotonic()
        self._forks = 0
        self._fork_seconds = 0.0

    def claim_paths(self, loader: Any) -> Callable[[Any], Any] | None:
        own = getattr(loader, "_warmfs_paths", None)
        paths = loader._warmfs_paths = own or self._paths()
        self._unclaimed_paths = None
        return paths.function if paths else None

    def can_afford_fork(self) -> bool:
        return self._forks < _FREE_FORKS or self._fork_seconds < _FORK_SHARE * (time.monotonic() - self._created)

    def count_fork(self, seconds: float) -> None:
        self._forks += 1
        self._fork_seconds += seconds

    def explain(self, reason: str) -> None:
        _explain(f"no lookahead for the loader of {self.name}: {reason}")

    def give_up(self, reason: str) -> None:
        self.is_given_up = True
        self.explain(reason)


class _Follower:
    """Keeps a child ahead of one iterator."""

    def __init__(self, dataset: _Dataset, loader: _pytorch.Loader) -> None:
        self._dataset = dataset
        self._loader = loader
        self._child: Child | None = None
        self._skips_epoch = False
        self._has_drawn = False

    def workers_starting(self, iterator: Any) -> None:
        """Forking now lets the first files arrive while the workers start."""
        with self._giving_up_on_error():
            if self._dataset.may_start_early:
                self._start(_pytorch.order_from_start(iterator), is_early=True)

    def batch_drawn(self, iterator: Any, batch: object) -> None:
        self._has_drawn = True
        with self._giving_up_on_error():
            if self._child is not None:
                self._check(self._child, batch)
            if self._child is None and not self._skips_epoch and not self._dataset.is_given_up:
                self._start(_pytorch.order_from(iterator, batch), is_early=False)

    def epoch_restarted(self) -> None:
        if self._has_drawn:
            self._end_epoch()

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self._end_epoch()

    def _end_epoch(self) -> None:
        self._skips_epoch = False
        with self._giving_up_on_error():
            if self._child is not None:
                self._child.check_health()
            self._stop()

    def _start(self, order: Callable[[], Iterator[Any]], is_early: bool) -> None:
        if not self._dataset.can_afford_fork():
            return
        mounts = MountTable()
        if not mounts.may_have_warmfs:
            self._skips_epoch = True
            return
        began = time.thread_time()
        try:
            self._child = Child(self._loader, mounts, order, is_early)
        except OSError as error:
            self._skip_epoch(f"the job cannot fork ({error.strerror})")
        self._dataset.count_fork(time.thread_time() - began)

    def _check(self, child: Child, batch: object) -> None:
        is_as_predicted = child.progress.draw(batch)
        has_ended = child.has_ended_too_soon()
        child.check_health()
        if is_as_predicted and not has_ended and not child.is_stuck():
            return
        self._stop()
        if child.progress.confirmed >= _TRUSTED_BATCHES:
            return
        if child.is_early:
            self._dataset.may_start_early = False
        elif not is_as_predicted:
            self._skip_epoch("its order depends on what the job does meanwhile; give the sampler its own generator")
        elif not has_ended:
            self._skip_epoch(f"a dry run of its dataset or sampler does not return; {NAME_THE_FILES}")

    def _skip_epoch(self, reason: str) -> None:
        self._skips_epoch = True
        self._dataset.explain(reason)

    def _stop(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            child.stop()

    @contextlib.contextmanager
    def _giving_up_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 - nothing here may fail the job
            self._stop()
            self._dataset.give_up(str(error) if isinstance(error, CannotHelp) else _unexpected(error))


def _explain(text: str) -> None:
    """Without a mount there was nothing to gain, and nothing is said."""
    if MountTable().has_warmfs:
        say_once(text)


def _unexpected(error: Exception) -> str:
    version = getattr(sys.modules.get("torch"), "__version__", "")
    return f"the internals of PyTorch {version} are not as expected ({describe(error)})"


class _Registry:
    def __init__(self) -> None:
        self.follows_all = False
        self._is_hooked = False
        # By id, since a dataset need not be hashable.
        self._datasets: dict[int, _Dataset] = {}

    def hook(self) -> None:
        if self._is_hooked:
            return
        self._is_hooked = True
        try:
            _pytorch.hook_iterators(self._listen)
        except (AttributeError, KeyError, TypeError) as error:
            _explain(f"no lookahead: {_unexpected(error)}")

    def add(self, loader: Any, paths: Callable[[Any], Any] | None) -> _Dataset:
        key = id(loader.dataset)
        if key not in self._datasets:
            try:
                weakref.finalize(loader.dataset, self._datasets.pop, key, None)
            except TypeError:  # a plain list
                weakref.finalize(loader, self._datasets.pop, key, None)
        dataset = self._datasets[key] = _Dataset(loader, paths)
        return dataset

    def _listen(self, iterator: Any, loader: Any) -> _Follower | None:
        try:
            dataset = self._datasets.get(id(loader.dataset))
            if dataset is None and self.follows_all:
                dataset = self.add(loader, None)
            if dataset is None or dataset.is_given_up:
                return None
            if _pytorch.is_iterable_style(loader.dataset):
                dataset.give_up("an IterableDataset has no sampler to follow; announce its files with warmfs.hint")
                return None
            return _Follower(dataset, _pytorch.Loader(iterator, loader, dataset.claim_paths(loader)))
        except Exception as error:  # noqa: BLE001 - nothing here may fail the job
            _explain(f"no lookahead: {_unexpected(error)}")
            return None


_registry = _Registry()


def follow_loader(loader: Any, paths: Callable[[Any], Any] | None) -> None:
    if "torch.utils.data" in sys.modules and hasattr(loader, "dataset"):
        _registry.add(loader, paths)
        _registry.hook()
    else:
        _explain(f"no lookahead: a {type(loader).__name__} is no PyTorch DataLoader; announce files with warmfs.hint")


def follow_all_loaders() -> None:
    _registry.follows_all = True
    _registry.hook()
