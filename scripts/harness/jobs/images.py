"""Writes seeded JPEG files for ImageFolder: `images.py DIRECTORY COUNT CLASSES`."""

import random
import sys
from pathlib import Path

from PIL import Image  # type: ignore[import-not-found, unused-ignore]

# Small, so that two cores can decode them as fast as the job takes them.
SIDE = 128
DETAIL = 32


def main() -> None:
    root, count, classes = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    seeded = random.Random(count)
    for index in range(count):
        directory = root / f"class{index % classes:03}"
        directory.mkdir(exist_ok=True)
        noise = Image.frombytes("RGB", (DETAIL, DETAIL), seeded.randbytes(3 * DETAIL * DETAIL))
        noise.resize((SIDE, SIDE)).save(directory / f"{index:07}.jpg", quality=90)


if __name__ == "__main__":
    main()
