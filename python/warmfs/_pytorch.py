"""All that is known of PyTorch's internals. The package never imports PyTorch: it uses the one that the job has."""

from __future__ import annotations

import contextlib
import functools
import itertools
import numbers
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

# Where an iterator keeps its listener.
_LISTENER = "_warmfs_listener"


class Listener(Protocol):
    """Hears from one iterator, which persistent workers use for many epochs. Its methods must not raise."""

    def workers_starting(self, iterator: Any) -> None: ...

    def batch_drawn(self, iterator: Any, batch: object) -> None: ...

    def epoch_restarted(self) -> None: ...


def hook_iterators(listen: Callable[[Any, Any], Listener | None]) -> None:
    """Calls `listen` with each new iterator and its loader.

    `_next_index` lies below the wrappers of accelerate and Lightning, and after all sharding. The real sampler is only
    watched: drawing from it early would change a shuffle, or the position that a StatefulDataLoader saves.
    """
    internals = sys.modules["torch.utils.data.dataloader"]
    base = internals._BaseDataLoaderIter
    with_workers = internals._MultiProcessingDataLoaderIter
    real_init, real_reset, real_next_index = base.__init__, base._reset, base._next_index

    @functools.wraps(real_init)
    def init(iterator: Any, loader: Any, *arguments: Any, **options: Any) -> None:
        real_init(iterator, loader, *arguments, **options)
        listener = listen(iterator, loader)
        if listener is not None:
            setattr(iterator, _LISTENER, listener)
            if type(iterator) is with_workers:
                listener.workers_starting(iterator)

    @functools.wraps(real_reset)
    def reset(iterator: Any, *arguments: Any, **options: Any) -> Any:
        listener = getattr(iterator, _LISTENER, None)
        if listener is not None:
            listener.epoch_restarted()
        return real_reset(iterator, *arguments, **options)

    @functools.wraps(real_next_index)
    def next_index(iterator: Any, *arguments: Any, **options: Any) -> Any:
        batch = real_next_index(iterator, *arguments, **options)
        listener = getattr(iterator, _LISTENER, None)
        if listener is not None:
            listener.batch_drawn(iterator, batch)
        return batch

    base.__init__, base._reset, base._next_index = init, reset, next_index


def is_iterable_style(dataset: object) -> bool:
    return isinstance(dataset, sys.modules["torch.utils.data"].IterableDataset)


def order_from_start(iterator: Any) -> Callable[[], Iterator[Any]]:
    """Once its workers run, an iterator begins its sampler anew."""
    return functools.partial(iter, iterator._index_sampler)


def order_from(iterator: Any, batch: object) -> Callable[[], Iterator[Any]]:
    rest = iterator._sampler_iter
    # The sampler's iterator need not be iterable itself.
    return lambda: itertools.chain([batch], map(next, itertools.repeat(rest)))


def use_one_thread() -> None:
    """OpenMP's threads do not survive a fork, and waiting for them would never end."""
    sys.modules["torch"].set_num_threads(1)


class Loader:
    """What the child needs of a DataLoader."""

    def __init__(self, iterator: Any, loader: Any, paths: Callable[[Any], Any] | None) -> None:
        self.paths = paths
        self._dataset = loader.dataset
        self._is_batched = loader.batch_sampler is not None
        self._collate = loader.collate_fn
        self._workers = loader.num_workers
        self._init_worker = loader.worker_init_fn
        self._seed = iterator._base_seed
        # Drawn from the sampler, and perhaps not read yet.
        self.batches_in_flight = self._workers * loader.prefetch_factor if self._workers else 1

    def indices(self, batch: Any) -> Iterable[object]:
        if self._is_batched:
            return list(batch)
        is_batch_for_dataset = isinstance(batch, list) and self.paths is None
        return [[index] for index in batch] if is_batch_for_dataset else [batch]

    def spread_indices(self, like: object, count: int) -> list[object]:
        """Indices from all over the dataset, in the form of `like`. None at all unless that is a position in it."""
        is_wrapped = isinstance(like, list) and len(like) == 1
        position = like[0] if isinstance(like, list) and is_wrapped else like
        try:
            length = len(self._dataset)
        except Exception:  # noqa: BLE001 - a dataset need not have one
            return []
        if not isinstance(position, numbers.Integral) or not 0 <= int(position) < length:
            return []
        positions = sorted({(length - 1) * step // count for step in range(1, count + 1)})
        return [[position] if is_wrapped else position for position in positions]

    def load(self, index: object) -> None:
        """Does for one sample what a worker does for a batch."""
        if not self._is_batched:
            data = self._dataset[index]
        elif getattr(self._dataset, "__getitems__", None):
            data = self._dataset.__getitems__([index])
        else:
            data = [self._dataset[index]]
        # The user's own may be the one that opens the files.
        if not getattr(self._collate, "__module__", "").startswith("torch."):
            self._collate(data)

    def become_worker(self) -> None:
        if not self._workers:
            return
        # If this fails and it matters, the dry runs will show it.
        with contextlib.suppress(Exception):
            worker: Any = sys.modules["torch.utils.data._utils.worker"]
            worker._worker_info = worker.WorkerInfo(
                id=0, num_workers=self._workers, seed=self._seed, dataset=self._dataset
            )
            if self._init_worker is not None:
                self._init_worker(0)
