"""The files of datasets of many shapes are found, or one line says why not."""

import functools
import io
import itertools
import os
import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy
import torch
import torchvision
from PIL import Image
from support import COUNT, MOUNT, NAMES, SCRATCH, SOURCE, Calling, Case, children, hinted, make, wait_until
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    IterableDataset,
    Subset,
    TensorDataset,
    get_worker_info,
)

import warmfs


def saved(save):
    buffer = io.BytesIO()
    save(buffer)
    return buffer.getvalue()


def image(index):
    return saved(lambda buffer: Image.new("RGB", (4, 4), index).save(buffer, "PNG"))


def read(index, root=MOUNT):
    with open(os.path.join(root, NAMES[index]), "rb") as file:
        return file.read()


class Reading(Case):
    def assert_loader_finds(self, loader, names, paths=None):
        list(warmfs.lookahead(loader, paths))
        self.assertEqual(self.said(), [])
        self.assertEqual(sorted(hinted()), sorted(names))

    def assert_finds(self, read, names, paths=None):
        self.assert_loader_finds(DataLoader(Calling(read), 8), names, paths)

    def assert_cannot_help(self, dataset, reason, paths=None):
        loader = warmfs.lookahead(DataLoader(dataset, 8), paths)
        for _ in range(2):
            self.assertEqual(len(list(loader)), COUNT // 8)
        self.assert_said_once(reason)


class Readers(Reading):
    def test_image_folder(self):
        names = make("images/{}.png", image)
        (SCRATCH / "folder").mkdir()
        (SCRATCH / "folder/class").symlink_to(MOUNT / "images")
        images = torchvision.datasets.ImageFolder(str(SCRATCH / "folder"), torchvision.transforms.ToTensor())
        self.assert_loader_finds(DataLoader(images, 8, shuffle=True, num_workers=1), names)

    def test_torchvision_io(self):
        names = make("images/{}.png", image)
        read_image = torchvision.io.read_image
        self.assert_finds(lambda index: read_image(str(MOUNT / names[index])), names)

    def test_numpy(self):
        names = make("arrays/{}.npy", lambda index: saved(lambda buffer: numpy.save(buffer, [index])))
        self.assert_finds(lambda index: numpy.load(MOUNT / names[index]), names)

    def test_numpy_fromfile(self):
        self.assert_finds(lambda index: numpy.fromfile(MOUNT / NAMES[index], "u1"), NAMES)

    def test_torch_load(self):
        names = make("tensors/{}.pt", lambda _: saved(functools.partial(torch.save, torch.zeros(1))))
        self.assert_finds(lambda index: torch.load(MOUNT / names[index]), names)

    def test_an_open_that_no_wrapper_sees(self):
        self.assert_finds(lambda index: io.FileIO(os.fsencode(MOUNT / NAMES[index])).close(), NAMES)


class Places(Reading):
    def test_relative_paths(self):
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(MOUNT / "plain")
        self.assert_finds(functools.partial(read, root=".././/"), NAMES)

    def test_a_link_for_each_file(self):
        (SCRATCH / "links/plain").mkdir(parents=True)
        for name in NAMES:
            (SCRATCH / "links" / name).symlink_to(os.path.relpath(MOUNT / name, SCRATCH / "links/plain"))
        self.assert_finds(functools.partial(read, root=SCRATCH / "links"), NAMES)

    def mount(self, point, *arguments):
        point.mkdir(parents=True, exist_ok=True)
        subprocess.run(["mount", *arguments, point], check=True)
        self.addCleanup(subprocess.run, ["umount", "--lazy", point], check=True)

    def test_a_bind_mount_of_a_subdirectory(self):
        self.mount(SCRATCH / "with space/plain", "--bind", MOUNT / "plain")
        self.assert_finds(functools.partial(read, root=SCRATCH / "with space"), NAMES)

    def test_a_mount_that_is_covered_is_not_hinted(self):
        self.mount(SCRATCH / "covered/plain", "--bind", MOUNT / "plain")
        self.mount(SCRATCH / "covered", "--bind", SOURCE)
        self.assert_cannot_help(Calling(functools.partial(read, root=SCRATCH / "covered")), "not seen to open files")


class Shapes(Reading):
    def test_subsets_in_a_concatenation(self):
        parts = ConcatDataset([Subset(Calling(read), range(10)), Subset(Calling(read), range(50, COUNT))])
        self.assert_loader_finds(DataLoader(parts, 8, shuffle=True), NAMES[:10] + NAMES[50:])

    def test_shards_that_are_read_in_order(self):
        shards = ConcatDataset([Calling(lambda _, shard=shard: read(shard // 4)) for shard in range(12)])
        list(warmfs.lookahead(DataLoader(shards, 64)))
        self.assertEqual((self.said(), set(hinted())), ([], set(NAMES[:3])))

    def test_a_dataset_whose_first_samples_are_in_memory(self):
        dataset = ConcatDataset([list(range(300)), Calling(read)])
        self.assert_loader_finds(DataLoader(dataset, 8), NAMES)

    def test_a_paths_function_that_has_nothing_for_the_first_samples(self):
        loader = DataLoader(list(range(300 + COUNT)), 8)
        self.assert_loader_finds(loader, NAMES, lambda index: MOUNT / NAMES[index - 300] if index >= 300 else None)

    def test_getitems(self):
        class Batched:
            def __getitems__(self, indices):
                return [read(index) for index in indices]

        self.assert_loader_finds(DataLoader(Batched(), 8, sampler=range(COUNT)), NAMES)

    def test_a_dataset_that_takes_whole_batches(self):
        dataset = Calling(lambda indices: [read(index) for index in indices])
        self.assert_loader_finds(DataLoader(dataset, None, sampler=BatchSampler(range(COUNT), 8, False)), NAMES)

    def test_a_collate_function_that_reads(self):
        loader = DataLoader(list(range(COUNT)), 8, collate_fn=lambda indices: [read(index) for index in indices])
        self.assert_loader_finds(loader, NAMES)

    def test_a_dataset_that_worker_init_fn_completes(self):
        def complete(_worker):
            get_worker_info().dataset.read = read

        self.assert_loader_finds(DataLoader(Calling(None), 8, num_workers=1, worker_init_fn=complete), NAMES)

    def test_an_image_and_its_mask(self):
        images, masks = make("images/{}.png", image), make("masks/of_{}.gif")

        def both(index):
            Image.open(MOUNT / images[index]).load()
            (MOUNT / masks[index]).read_bytes()

        self.assert_finds(both, images + masks)

    def test_two_files_whose_names_have_nothing_in_common(self):
        images = make("images/{}.png", image)

        def both(index):
            Image.open(MOUNT / images[index]).load()
            read(index * 7 % COUNT)

        self.assert_finds(both, images + NAMES)

    def test_names_that_stop_following_their_pattern(self):
        others = make("others/{}")[:64] + make("late/{}")[64:]
        self.assert_finds(lambda index: read(index) + (MOUNT / others[index]).read_bytes(), NAMES + others)

    def test_paths_of_many_depths_that_are_resolved_first(self):
        names = [make("deep/" * (index % 3) + "file{}")[index] for index in range(COUNT)]
        self.assert_finds(lambda index: io.FileIO(os.path.realpath(MOUNT / names[index])).close(), names)

    def test_a_dataset_that_looks_before_it_opens(self):
        def careful(index):
            assert os.path.isdir(MOUNT / "plain") and not os.path.exists(MOUNT / f"{NAMES[index]}.cached")
            assert os.path.isfile(MOUNT / NAMES[index])
            read(index)

        self.assert_finds(careful, NAMES)

    def test_an_index_that_is_loaded_on_first_use(self):
        (SOURCE / "index").write_text("\n".join(NAMES))
        names = functools.lru_cache(lambda: (MOUNT / "index").read_text().split())
        self.assert_finds(lambda index: (MOUNT / names()[index]).read_bytes(), NAMES)

    def test_a_dataset_that_catches_everything_and_tries_again(self):
        def stubborn(index):
            while True:
                try:
                    return read(index)
                except:  # noqa: E722
                    index = random.randrange(COUNT)

        self.assert_finds(stubborn, NAMES)

    def test_a_paths_function_replaces_the_dry_run(self):
        def paths(index):
            return str(MOUNT / NAMES[index]), (MOUNT / "large", numpy.int64(index), 1), "/etc/passwd"

        self.assert_finds(lambda _: None, NAMES + [f"large {index}+1" for index in range(COUNT)], paths)

    def test_a_paths_function_may_give_one_range(self):
        ranges = [f"large {index}+1" for index in range(COUNT)]
        self.assert_finds(lambda _: None, ranges, lambda index: (MOUNT / "large", index, 1))


class Refusals(Reading):
    def test_an_iterable_dataset(self):
        class Stream(IterableDataset):
            def __iter__(self):
                return map(read, range(COUNT))

        self.assert_cannot_help(Stream(), "loader of Stream: an IterableDataset")

    def test_data_in_memory(self):
        self.assert_cannot_help(TensorDataset(torch.arange(COUNT)), "not seen to open files")

    def test_one_file_for_all_samples(self):
        self.assert_cannot_help(Calling(lambda _: read(0)), "all read one file")

    def test_a_paths_function_that_fails(self):
        self.assert_cannot_help(Calling(read), "its paths function fails with KeyError", paths={}.__getitem__)

    def test_files_that_are_picked_at_random(self):
        picks = itertools.cycle(random.sample(range(COUNT), 89))
        self.assert_cannot_help(Calling(lambda _: read(next(picks))), "at random")

    def test_small_parts_of_large_files(self):
        for shard in range(3):
            with open(SOURCE / f"shard{shard}", "wb") as file:
                file.truncate(20 << 20)

        def header(index):
            with open(MOUNT / f"shard{index % 3}", "rb", buffering=0) as file:
                file.read(10)

        self.assert_cannot_help(Calling(header), "small parts of large files")

    def test_a_dry_run_that_waits_for_a_thread_of_the_job(self):
        Case.holds_job = False
        with ThreadPoolExecutor(1) as pool, mock.patch("warmfs._child._BEGIN_SECONDS", 0.05):
            pool.submit(int).result()
            self.iterate_until_told(Calling(lambda index: pool.submit(read, index % COUNT).result()))
        self.assert_said_once("does not return")
        wait_until(lambda: not children())

    def iterate_until_told(self, dataset):
        batches = iter(warmfs.lookahead(DataLoader(dataset, 8, sampler=range(10**9))))
        wait_until(lambda: next(batches) is None or self.said())

    def test_a_dry_run_that_is_slower_than_the_job(self):
        job = os.getpid()
        Case.holds_job = False

        def slow_in_the_child(index):
            if os.getpid() != job:
                time.sleep(0.003)
                read(index % COUNT)

        self.iterate_until_told(Calling(slow_in_the_child))
        self.assert_said_once("too long to keep ahead")
