"""Writes and reads each format with its own library: `formats.py write|read FORMAT DIRECTORY SCALE`.

SCALE is the share of the full size. Reading prints its seconds, without the imports, and a digest of what it read.
"""

import importlib
import json
import multiprocessing
import os
import random
import sys
import time
import zlib
from pathlib import Path
from typing import Any, Protocol

MIB = 1 << 20
READERS = 8
RANKS = 4


class Format(Protocol):
    """Making one imports its library."""

    def write(self, root: Path) -> None: ...

    def read(self, root: Path) -> int: ...


def scaled(count: int) -> int:
    return max(2, round(count * float(sys.argv[4])))


def noise(shape: tuple[int, ...], dtype: str) -> Any:
    numpy = importlib.import_module("numpy")
    return numpy.random.default_rng(0).integers(0, 250, shape, dtype)


def random_rows(count: int, among: int) -> list[int]:
    return random.Random(0).sample(range(among), min(among, scaled(count)))


def digest_of_file(path: str) -> int:
    with open(path, "rb") as file:
        return zlib.crc32(file.read()[-4096:])


class SmallFiles:
    def write(self, root: Path) -> None:
        seeded = random.Random(0)
        for index in range(scaled(2000)):
            (root / f"d{index // 100:02}").mkdir(exist_ok=True)
            (root / f"d{index // 100:02}/{index}.bin").write_bytes(seeded.randbytes(seeded.randint(20_000, 200_000)))

    def read(self, root: Path) -> int:
        paths = sorted(f"{directory}/{name}" for directory, _, names in os.walk(root) for name in names)
        random.Random(0).shuffle(paths)
        with multiprocessing.get_context("fork").Pool(READERS) as pool:
            return sum(pool.map(digest_of_file, paths, 16))


class WebDataset:
    def __init__(self) -> None:
        self.library = importlib.import_module("webdataset")

    def write(self, root: Path) -> None:
        seeded = random.Random(0)
        with self.library.ShardWriter(f"{root}/%02d.tar", maxcount=scaled(250), verbose=0) as shards:
            for index in range(8 * scaled(250)):
                shards.write({"__key__": f"{index:06}", "bin": seeded.randbytes(100_000), "cls": index % 10})

    def read(self, root: Path) -> int:
        shards = random.Random(0).sample(sorted(map(str, root.glob("*.tar"))), 8)
        return sum(zlib.crc32(sample["bin"][-4096:]) for sample in self.library.WebDataset(shards, shardshuffle=False))


class Parquet:
    def __init__(self) -> None:
        self.arrow = importlib.import_module("pyarrow")
        self.parquet = importlib.import_module("pyarrow.parquet")
        # `read_table` would import it while it is timed.
        importlib.import_module("pyarrow.dataset")

    def write(self, root: Path) -> None:
        seeded, rows = random.Random(0), range(scaled(50_000))
        columns = {
            "label": [row % 1000 for row in rows],
            "image": [seeded.randbytes(5000) for _ in rows],
            "caption": [seeded.randbytes(100).hex() for _ in rows],
        }
        self.parquet.write_table(self.arrow.table(columns), root / "table.parquet", row_group_size=200)

    def read(self, root: Path) -> int:
        table = self.parquet.read_table(root / "table.parquet", columns=["label", "caption"])
        return zlib.crc32("".join(table["caption"].to_pylist()).encode())


class Tokens:
    CONTEXT = 1024

    def __init__(self) -> None:
        self.numpy = importlib.import_module("numpy")

    def write(self, root: Path) -> None:
        noise((scaled(512) * MIB // 2,), "uint16").tofile(root / "train.bin")

    def read(self, root: Path) -> int:
        tokens = self.numpy.memmap(root / "train.bin", "uint16", "r")
        starts = random_rows(500, len(tokens) - self.CONTEXT)
        return sum(zlib.crc32(tokens[start : start + self.CONTEXT]) for start in starts)


class Hdf5:
    def __init__(self) -> None:
        self.library = importlib.import_module("h5py")

    def write(self, root: Path) -> None:
        with self.library.File(root / "images.h5", "w") as file:
            file.create_dataset("images", data=noise((scaled(16384), 128, 128), "uint8"), chunks=(2, 128, 128))

    def read(self, root: Path) -> int:
        with self.library.File(root / "images.h5", "r") as file:
            images = file["images"]
            return sum(zlib.crc32(images[row]) for row in random_rows(600, len(images)))


class Zarr:
    def __init__(self) -> None:
        self.library = importlib.import_module("zarr")

    def write(self, root: Path) -> None:
        fields = noise((scaled(1000), 512, 512), "uint8")
        self.library.create_array(root / "fields.zarr", data=fields, chunks=(1, 512, 512), compressors=None)

    def read(self, root: Path) -> int:
        fields = self.library.open_array(root / "fields.zarr", mode="r")
        return sum(zlib.crc32(fields[row]) for row in random_rows(150, fields.shape[0]))


def load_shards(root: Path) -> int:
    library, digest = importlib.import_module("safetensors"), 0
    for shard in sorted(root.glob("*.safetensors")):
        with library.safe_open(shard, "numpy") as tensors:
            names = tensors.keys()
            digest += sum(zlib.crc32(tensors.get_tensor(name)[-1]) for name in names)
    return digest


class Safetensors:
    def __init__(self) -> None:
        self.library = importlib.import_module("safetensors.numpy")

    def write(self, root: Path) -> None:
        for shard in range(1, 5):
            layers = noise((scaled(32), 1024, 2048), "uint8") + shard
            tensors = {f"layers.{shard}.{index}.weight": layer for index, layer in enumerate(layers)}
            self.library.save_file(tensors, root / f"model-{shard:05}-of-00004.safetensors")

    def read(self, root: Path) -> int:
        with multiprocessing.get_context("fork").Pool(RANKS) as pool:
            return sum(pool.map(load_shards, [root] * RANKS, 1))


class Checkpoints:
    """Its job saves, so there is nothing to write beforehand."""

    def __init__(self) -> None:
        self.torch = importlib.import_module("torch")
        layers = noise((scaled(32), 2 * MIB), "uint8")
        self.state = {f"layers.{index}": self.torch.from_numpy(layer.copy()) for index, layer in enumerate(layers)}

    def write(self, root: Path) -> None:
        pass

    def read(self, root: Path) -> int:
        for _ in range(3):
            with (root / "last.tmp").open("wb") as file:
                self.torch.save(self.state, file)
                file.flush()
                os.fsync(file.fileno())
            (root / "last.tmp").replace(root / "last.pt")
        return (root / "last.pt").stat().st_size


FORMATS: dict[str, type[Format]] = {
    "small-files": SmallFiles,
    "webdataset": WebDataset,
    "parquet": Parquet,
    "tokens": Tokens,
    "hdf5": Hdf5,
    "zarr": Zarr,
    "safetensors": Safetensors,
    "checkpoints": Checkpoints,
}


def main() -> None:
    action, name, root = sys.argv[1], sys.argv[2], Path(sys.argv[3])
    if name != "checkpoints":
        # The others work without it, and importing it would take longer than their reading.
        sys.modules["torch"] = None  # type: ignore[assignment]
    chosen = FORMATS[name]()
    if action == "write":
        chosen.write(root)
        return
    start = time.monotonic()
    digest = chosen.read(root)
    print(json.dumps({"seconds": time.monotonic() - start, "digest": digest}))


if __name__ == "__main__":
    main()
