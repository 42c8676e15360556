"""Training is the same bit for bit, and the hints are the job's own order."""

import gc
import itertools
import os
import pickle
import random
import weakref
from unittest import mock

import numpy
import torch
from support import (
    COUNT,
    MOUNT,
    NAMES,
    Augmented,
    Case,
    children,
    draw_from_every_generator,
    hinted,
    seed_every_generator,
    wait_until,
)
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, WeightedRandomSampler

import warmfs


def train(loader, steps=None):
    """Each step draws, as dropout does."""
    return [(*map(list, batch), draw_from_every_generator()) for batch in itertools.islice(loader, steps)]


def names_in(steps):
    return [name for names, _, _ in steps for name in names]


def reseed(worker):
    seed_every_generator(worker)


class Shuffled:
    """Shuffles when it is first drawn from, with one of the global generators."""

    def __init__(self, shuffle):
        self.shuffle = shuffle

    def __iter__(self):
        order = list(range(COUNT))
        self.shuffle(order)
        yield from order


class Training(Case):
    def compare(self, job):
        """Runs `job` without lookahead and with it, and gives its steps."""
        results = []
        for wrap in (lambda loader: loader), warmfs.lookahead:
            seed_every_generator(7)
            results.append((job(wrap), draw_from_every_generator()))
        self.assertEqual(*results)
        return results[0][0]

    def assert_exact(self, job):
        steps = self.compare(job)
        self.assertEqual(hinted(), names_in(steps))
        self.assertEqual(self.said(), [])

    def assert_two_epochs_exact(self, **options):
        def job(wrap):
            loader = wrap(DataLoader(Augmented(), **options))
            return train(loader) + train(loader)

        self.assert_exact(job)


class Loaders(Training):
    def test_no_workers(self):
        self.assert_two_epochs_exact(batch_size=8, shuffle=True)

    def test_workers(self):
        self.assert_two_epochs_exact(batch_size=8, shuffle=True, num_workers=2, worker_init_fn=reseed)

    def test_persistent_workers(self):
        self.assert_two_epochs_exact(batch_size=8, shuffle=True, num_workers=2, persistent_workers=True)

    def test_a_batch_sampler(self):
        self.assert_two_epochs_exact(batch_sampler=BatchSampler(RandomSampler(range(COUNT)), 7, drop_last=True))

    def test_a_sampler_that_shuffles_with_numpy(self):
        self.assert_two_epochs_exact(batch_size=8, sampler=Shuffled(numpy.random.shuffle))

    def test_a_sampler_that_shuffles_with_random_in_the_child(self):
        self.assert_two_epochs_exact(batch_size=8, sampler=Shuffled(random.shuffle), num_workers=1)

    def test_a_generator_of_the_loaders_own(self):
        def job(wrap):
            generator = torch.Generator().manual_seed(3)
            loader = wrap(DataLoader(Augmented(), 8, shuffle=True, generator=generator, num_workers=1))
            return train(loader) + train(loader)

        self.assert_exact(job)

    def test_one_rank_of_two_with_set_epoch(self):
        def job(wrap):
            sampler = DistributedSampler(range(COUNT), num_replicas=2, rank=1)
            loader = wrap(DataLoader(Augmented(), 8, sampler=sampler, num_workers=1, persistent_workers=True))
            steps = []
            for epoch in range(2):
                sampler.set_epoch(epoch)
                steps += train(loader)
            return steps

        self.assert_exact(job)

    def test_a_weighted_sampler(self):
        sampler = WeightedRandomSampler(range(COUNT), COUNT)
        steps = self.compare(lambda wrap: train(wrap(DataLoader(Augmented(), 8, sampler=sampler))))
        self.assertEqual(list(dict.fromkeys(hinted())), list(dict.fromkeys(names_in(steps))))

    def test_training_and_validation_in_turn(self):
        def job(wrap):
            training = wrap(DataLoader(Augmented(), 8, shuffle=True, num_workers=1, persistent_workers=True))
            validation = wrap(DataLoader(Augmented(), 16))
            return train(training) + train(validation) + train(training) + train(validation)

        self.assert_exact(job)

    def test_a_loop_that_is_left_early_leaves_no_process(self):
        def job(wrap):
            loader = wrap(DataLoader(Augmented(), 8, shuffle=True, num_workers=1, persistent_workers=True))
            return train(loader, 2) + train(loader, 2)

        steps = names_in(self.compare(job))
        self.assertEqual(hinted()[:16] + hinted()[COUNT:][:16], steps)
        gc.collect()
        wait_until(lambda: not children())

    def test_an_endless_sampler_is_followed_only_so_far(self):
        def job(wrap):
            return train(wrap(DataLoader(Augmented(), 4, sampler=itertools.cycle(range(COUNT)))), 30)

        steps = names_in(self.compare(job))
        self.assertEqual(hinted()[: len(steps)], steps)
        self.assertLess(len(hinted()), 20_000)

    def test_a_sampler_that_reshuffles_from_a_generator_that_the_job_moves_gets_a_new_child(self):
        def job(wrap):
            passes = itertools.chain(Shuffled(random.shuffle), Shuffled(random.shuffle))
            return train(wrap(DataLoader(Augmented(), 8, sampler=passes)))

        steps = names_in(self.compare(job))
        self.assertEqual(hinted()[:COUNT] + hinted()[-COUNT:], steps)
        self.assertEqual(self.said(), [])

    def test_dry_runs_do_not_move_the_generators_of_a_sampler_that_draws_as_it_goes(self):
        def job(wrap):
            sampler = (index - int(sum(draw_from_every_generator())) for index in range(3, COUNT))
            batches = wrap(DataLoader(Augmented(), 1, sampler=sampler, num_workers=1, worker_init_fn=reseed))
            return [(*map(list, batch), None) for batch in batches]

        steps = self.compare(job)
        self.assertEqual(list(dict.fromkeys(hinted())), list(dict.fromkeys(names_in(steps))))
        self.assertEqual(self.said(), [])

    def test_an_order_that_cannot_be_known_is_said_once(self):
        def job(wrap):
            sampler = (random.randrange(COUNT) for _ in range(COUNT))
            return train(wrap(DataLoader(Augmented(), 8, sampler=sampler)))

        self.compare(job)
        self.assert_said_once("its order depends on what the job does")

    def test_a_job_that_begins_an_epoch_for_each_step_is_spared_most_forks(self):
        loader = warmfs.lookahead(DataLoader(Augmented(), 8))
        Case.holds_job = False
        with mock.patch("os.fork", wraps=os.fork) as fork:
            for _ in range(100):
                next(iter(loader))
        self.assertIn(fork.call_count, range(1, 50))

    def test_a_loader_stays_itself_and_is_freed_with_its_dataset(self):
        def used():
            dataset = Augmented()
            loader = DataLoader(dataset, 8)
            self.assertIs(warmfs.lookahead(loader, lambda index: dataset and MOUNT / NAMES[index]), loader)
            train(loader)
            self.assertEqual(len(pickle.loads(pickle.dumps(loader))), len(loader))
            return weakref.ref(dataset)

        dataset = used()
        gc.collect()
        self.assertIsNone(dataset())
