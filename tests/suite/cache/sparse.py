"""Makes files in the formats that people train on, or reads a small part of each and prints a digest of it."""

import hashlib
import sys
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

ROWS = 40_000


def make(root):
    random = np.random.default_rng(1)
    images = pa.FixedSizeBinaryArray.from_buffers(pa.binary(2000), ROWS, [None, pa.py_buffer(random.bytes(2000 * ROWS))])
    table = pa.table({"id": np.arange(ROWS), "image": images, "score": random.random(ROWS)})
    pq.write_table(table, root / "table.parquet", row_group_size=1000, compression="none", use_dictionary=False)
    with h5py.File(root / "volume.h5", "w") as file:
        file.create_dataset("x", data=random.integers(0, 256, (1280, 256, 256), np.uint8), chunks=(1, 256, 256))
    with open(root / "tokens.bin", "wb") as file:
        file.write(random.bytes(1 << 20))
        file.truncate(1 << 30)


def read(root):
    random = np.random.default_rng(2)
    digest = hashlib.sha256()
    for column in pq.read_table(root / "table.parquet", columns=["id", "score"]).columns:
        digest.update(column.to_numpy().tobytes())
    with h5py.File(root / "volume.h5", "r", locking=False) as file:
        for index in random.choice(1280, 60, replace=False):
            digest.update(file["x"][index].tobytes())
    tokens = np.memmap(root / "tokens.bin", np.uint16, "r")
    for start in [0, *random.integers(0, len(tokens) - 1024, 200)]:
        digest.update(tokens[start : start + 1024].tobytes())
    print(digest.hexdigest())


{"make": make, "read": read}[sys.argv[1]](Path(sys.argv[2]))
