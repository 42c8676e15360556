"""Wraps the functions through which a dataset names a file. Only the child is ever changed so."""

from __future__ import annotations

import contextlib
import gc
import sys
import types
from typing import Any, Callable

Redirect = Callable[[Any], Any]

# Each is a module, and the way from there to a function whose first argument, after any `self`, is a path.
_OPENERS = (
    ("builtins", "open"),
    ("io", "open"),
    ("os", "open"),
    # These open files in C, where no audit hook sees it.
    ("av", "open"),
    ("cv2", "imread"),
    ("cv2", "VideoCapture"),
    ("decord", "VideoReader.__init__"),
    ("h5py", "File.__init__"),
    ("pyarrow.parquet", "ParquetFile.__init__"),
    ("pyarrow.parquet", "read_table"),
    ("rasterio", "open"),
    ("safetensors", "safe_open"),
    ("safetensors.numpy", "load_file"),
    ("safetensors.torch", "load_file"),
    ("SimpleITK", "ReadImage"),
    ("soundfile", "SoundFile.__init__"),
    ("torchaudio", "load"),
    ("torchvision.io", "read_video"),
)
_PATH_KEYWORDS = ("file", "filename", "name", "path", "source", "uri")


class Readers:
    """Each `Redirect` gets what the dataset passed as a path, and returns what to use in its place."""

    def __init__(self, on_open: Redirect, on_stat: Redirect, on_lstat: Redirect) -> None:
        self._on_open = on_open
        self._wrapped: set[tuple[int, str]] = set()
        # By the id of the original, which the wrapper keeps alive.
        self._library_wrappers: dict[int, tuple[object, object]] = {}
        for name, redirect in ("stat", on_stat), ("access", on_stat), ("lstat", on_lstat):
            self._wrap(sys.modules["os"], name, redirect)
        self.wrap_imported()
        sys.addaudithook(self._audit)

    def wrap_imported(self) -> None:
        for module, way in _OPENERS:
            *attributes, name = way.split(".")
            owner = sys.modules.get(module)
            for attribute in attributes:
                owner = getattr(owner, attribute, None)
            if owner is not None:
                self._wrap(owner, name, self._on_open, is_library=module not in ("builtins", "io", "os"))
        if "torchvision.io" in sys.modules:
            # Every reader of images comes down to this one.
            self._wrap(sys.modules["torch"].ops.image, "read_file", self._on_open)

    def wrap_aliases(self) -> None:
        """Reaches `from cv2 import imread` and `self.loader = cv2.imread`. It visits every object, so it is slow."""
        if not self._library_wrappers:
            return
        gc.unfreeze()
        referrers = gc.get_referrers(*(original for original, _ in self._library_wrappers.values()))
        gc.freeze()
        for referrer in referrers:
            names = referrer if isinstance(referrer, dict) else getattr(referrer, "__dict__", None)
            if isinstance(names, dict) and not isinstance(referrer, types.FunctionType):
                for name, value in list(names.items()):
                    if id(value) in self._library_wrappers:
                        names[name] = self._library_wrappers[id(value)][1]

    def _wrap(self, owner: object, name: str, redirect: Redirect, is_library: bool = False) -> None:
        if (id(owner), name) in self._wrapped:
            return
        position = 1 if name == "__init__" else 0
        # Another version of a library may lack the function, or have it in a type that cannot be changed.
        with contextlib.suppress(AttributeError, RuntimeError, TypeError):
            original = getattr(owner, name)
            wrapper = _redirecting(original, position, redirect)
            setattr(owner, name, wrapper)
            self._wrapped.add((id(owner), name))
            if is_library and position == 0:
                self._library_wrappers[id(original)] = original, wrapper

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Sees the opens that go around the wrappers, though it cannot redirect them."""
        if event != "open":
            return
        caller = sys._getframe(1).f_code.co_filename
        is_import = caller.startswith(("<frozen importlib", "<frozen zipimport"))
        if not is_import:
            self._on_open(arguments[0])


def _redirecting(function: Callable[..., Any], position: int, redirect: Redirect) -> Callable[..., Any]:
    def wrapper(*arguments: Any, **options: Any) -> Any:
        if len(arguments) > position:
            return function(*arguments[:position], redirect(arguments[position]), *arguments[position + 1 :], **options)
        for keyword in options.keys() & _PATH_KEYWORDS:
            options[keyword] = redirect(options[keyword])
        return function(*arguments, **options)

    return wrapper
