"""A torchvision ImageFolder job whose accelerator is a sleep. It prints a line of JSON for each epoch.

Utilisation is the share of an epoch that is spent in steps, from asking for the first batch to the end of the last.
Its seconds include the scan of the directory. An epoch's digest is the same for the same images and labels, in any order.
"""

import argparse
import io
import itertools
import json
import os
import time
import zlib
from functools import cache, partial
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]
from PIL import Image  # type: ignore[import-not-found, unused-ignore]
from torchvision import datasets, transforms  # type: ignore[import-not-found, import-untyped, unused-ignore]


@cache
def pfio_filesystem(url: str, root: str) -> Any:
    from pfio.v2 import HTTPCachedFS, Local  # type: ignore[import-untyped, import-not-found, unused-ignore]

    return HTTPCachedFS(url, Local(root))


def load_with_pfio(url: str, root: str, path: str) -> Any:
    with pfio_filesystem(url, root).open(path[len(root) + 1 :], "rb") as file:
        return Image.open(io.BytesIO(file.read())).convert("RGB")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root")
    parser.add_argument("--steps", type=int, nargs="+", required=True, help="the most steps of each epoch; 0 is all")
    parser.add_argument("--step-time", type=float, required=True, metavar="SECONDS")
    parser.add_argument("--workers", type=int, required=True)
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--ranks", type=int, default=1, help="read one of this many shares, which $RANK chooses")
    parser.add_argument("--pfio", metavar="URL", help="read through pfio's HTTPCachedFS")
    parser.add_argument("--digest", action="store_true", help="checksum every image")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    cropping = [] if arguments.digest else [transforms.RandomCrop(64), transforms.RandomHorizontalFlip()]
    options = {"loader": partial(load_with_pfio, arguments.pfio, arguments.root)} if arguments.pfio else {}
    start = time.monotonic()
    images = datasets.ImageFolder(arguments.root, transforms.Compose([*cropping, transforms.PILToTensor()]), **options)
    scan_s = time.monotonic() - start
    sampler = torch.utils.data.DistributedSampler(images, arguments.ranks, int(os.environ.get("RANK", "0")))
    loader = torch.utils.data.DataLoader(
        images, arguments.batch_size, sampler=sampler, num_workers=arguments.workers, persistent_workers=True
    )
    for epoch, limit in enumerate(arguments.steps):
        sampler.set_epoch(epoch)
        count = digest = 0
        start, busy_s = time.monotonic(), 0.0
        for batch, labels in itertools.islice(loader, limit or None):
            count += len(labels)
            if arguments.digest:
                pairs = zip(batch.numpy(), labels.tolist(), strict=True)
                digest += sum(zlib.crc32(image.tobytes(), label) for image, label in pairs)
            step_start = time.monotonic()
            time.sleep(arguments.step_time)
            busy_s += time.monotonic() - step_start
        seconds = time.monotonic() - start
        figures = {"images": count, "utilisation": busy_s / seconds, "seconds": scan_s + seconds, "digest": digest}
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
