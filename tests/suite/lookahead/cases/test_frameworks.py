"""Loaders inside other libraries, and readers that only the newest environment has."""

import logging

import accelerate
import cv2
import h5py
import lightning
import numpy
import soundfile
import torch
from cv2 import imread
from support import MOUNT, NAMES, SCRATCH, SOURCE, Augmented, Calling, draw_from_every_generator, hinted, make
from test_datasets import Reading, image
from test_training import Training, names_in, train
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import warmfs


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.rand(1))
        self.steps = []

    def training_step(self, batch):
        self.steps.append((*map(list, batch), (self.weight.item(), draw_from_every_generator())))
        return self.weight * torch.rand(1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Frameworks(Training):
    def test_spawned_workers(self):
        options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"}
        self.assert_two_epochs_exact(batch_size=8, shuffle=True, **options)

    def test_accelerate_prepares_the_loader_afterwards(self):
        def job(wrap):
            loader = accelerate.Accelerator(cpu=True).prepare(wrap(DataLoader(Augmented(), 8, shuffle=True)))
            return train(loader) + train(loader)

        self.assert_exact(job)

    def test_accelerate_has_sharded_the_loader(self):
        def job(wrap):
            whole = DataLoader(Augmented(), 8, shuffle=True, num_workers=1)
            loader = wrap(accelerate.data_loader.prepare_data_loader(whole, num_processes=2, process_index=1))
            return train(loader) + train(loader)

        self.assert_exact(job)

    def test_lightning(self):
        logging.disable(logging.WARNING)
        self.addCleanup(logging.disable, logging.NOTSET)

        def job(wrap):
            model = Model()
            trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, barebones=True, default_root_dir=SCRATCH)
            trainer.fit(model, wrap(DataLoader(Augmented(), 8, shuffle=True, num_workers=1)))
            return model.steps

        self.assert_exact(job)

    def test_a_stateful_loader_resumes_where_it_was(self):
        for workers in 0, 2:
            with self.subTest(workers=workers):
                self.setUp()

                def job(wrap, workers=workers):
                    first = wrap(StatefulDataLoader(Augmented(), 8, shuffle=True, num_workers=workers))
                    steps = train(first, 5)
                    second = wrap(StatefulDataLoader(Augmented(), 8, shuffle=True, num_workers=workers))
                    second.load_state_dict(first.state_dict())
                    return steps + train(second)

                names = names_in(self.compare(job))
                self.assertEqual(sorted(names), sorted(NAMES))
                self.assertEqual(hinted(), names + names[5 * 8 :])


class ReadersInC(Reading):
    def test_opencv(self):
        names = make("images/{}.png", image)
        self.assert_finds(lambda index: cv2.imread(str(MOUNT / names[index])).shape, names)

    def test_opencv_under_another_name(self):
        names = make("images/{}.png", image)
        self.assert_finds(lambda index: imread(str(MOUNT / names[index])).shape, names)

    def test_soundfile(self):
        soundfile.write(SCRATCH / "sound.wav", numpy.zeros(100), 8000)
        names = make("sounds/{}.wav", lambda _: (SCRATCH / "sound.wav").read_bytes())
        self.assert_finds(lambda index: soundfile.read(MOUNT / names[index]), names)

    def test_an_hdf5_file_for_each_sample(self):
        with h5py.File(SCRATCH / "one.h5", "w") as file:
            file["x"] = [1]
        names = make("hdf5/{}.h5", lambda _: (SCRATCH / "one.h5").read_bytes())
        self.assert_finds(lambda index: h5py.File(MOUNT / names[index], "r")["x"][0], names)

    def test_one_hdf5_file_for_all_is_no_hint(self):
        with h5py.File(SOURCE / "all.h5", "w") as file:
            file["x"] = numpy.zeros((len(NAMES), 100))
        list(warmfs.lookahead(DataLoader(Calling(lambda index: h5py.File(MOUNT / "all.h5", "r")["x"][index]), 8)))
        self.assertEqual(hinted(), [])
        self.assert_said_once("its samples all read one file")
