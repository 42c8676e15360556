"""`warmfs run --lookahead`: waits until the job imports PyTorch. Every interpreter runs this, so it imports nothing."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_AWAITED = "torch.utils.data"


class _ImportWatcher:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _AWAITED:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                watched: Any = _WatchedLoader(spec.loader)
                spec.loader = watched
                return spec
        return None


class _WatchedLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _follow_all_loaders()


def _follow_all_loaders() -> None:
    try:
        from ._loaders import follow_all_loaders
    except Exception as error:  # noqa: BLE001 - the job's own import must not fail
        print(f"warmfs: no lookahead: its Python package cannot be loaded ({error!r})", file=sys.stderr)
    else:
        follow_all_loaders()


def watch_for_pytorch() -> None:
    if _AWAITED in sys.modules:
        _follow_all_loaders()
    elif not any(isinstance(finder, _ImportWatcher) for finder in sys.meta_path):
        sys.meta_path.insert(0, _ImportWatcher())
