"""Uses a cache server through pfio. Arguments: its URL, an empty directory, and its token file."""

import random
import sys
from pathlib import Path

from pfio.cache import HTTPCache
from pfio.v2 import HTTPCachedFS, Local

url, directory, token = sys.argv[1:]
randomness = random.Random(1)

cache = HTTPCache(20, f"{url}/prefix", bearer_token_path=token)
for index, length in [(0, 0), (1, 110_000), (2, 5_000_000), (17, 10), (17, 20)]:
    body = randomness.randbytes(length)
    assert cache.put(index, body) is True
    assert cache.get(index) == body
assert cache.get(3) is None

pickled = HTTPCache(20, f"{url}/pickled", bearer_token_path=token, do_pickle=True)
assert pickled.put(17, {"label": 3})
assert pickled.get(17) == {"label": 3}

stranger = HTTPCache(20, f"{url}/prefix")
assert stranger.get(17) is None
assert stranger.put(17, b"refused") is False
assert len(cache.get(17)) == 20

names = ["a.bin", "C#4.wav", "C#5.wav", "why?1", "why?2", "%41", "A"]
files = {name: randomness.randbytes(50_000) for name in names}
with HTTPCachedFS(f"{url}/prefix", Local(directory), bearer_token_path=token) as cached:
    for name, body in files.items():
        Path(directory, name).write_bytes(body)
        with cached.open(name, "rb") as file:
            assert file.read() == body, name
        Path(directory, name).unlink()
    # The files are gone, so only the server can answer.
    for name, body in files.items():
        with cached.open(name, "rb") as file:
            assert file.read() == body, name
