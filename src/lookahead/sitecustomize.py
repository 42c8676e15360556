"""Runs as each interpreter of `warmfs run --lookahead` starts. Any Python must be able to read it, even Python 2."""

import os
import sys

if sys.hexversion >= 0x03080000:
    from warmfs._startup import watch_for_pytorch

    watch_for_pytorch()

# This file hides the environment's own, so that one is imported in its place.
_entry = os.path.dirname(__file__)
_places = [place for place, entry in enumerate(sys.path) if entry == _entry]
_this = sys.modules.pop(__name__)
sys.path[:] = [entry for entry in sys.path if entry != _entry]
try:
    if _places:
        __import__(__name__)
except ImportError as error:
    if getattr(error, "name", __name__) != __name__:
        raise
finally:
    sys.modules.setdefault(__name__, _this)
    for _place in _places:
        sys.path.insert(_place, _entry)
