"""Datasets and samplers that draw from every global generator."""

import random

import numpy as np
import torch
from torch.utils import data


def draws():
    return torch.rand(()).item(), np.random.normal(), random.random()


class Noisy(data.Dataset):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return int(index), *draws()


class NoisyStream(data.IterableDataset):
    def __iter__(self):
        worker = data.get_worker_info()
        order = random.sample(range(100), 9 + 5 * (worker.id if worker else 0))
        return ((index, *draws()) for index in order)


def noisy_collate(samples):
    return samples, draws()


class DrawsAsItGoes:
    def __iter__(self):
        for _ in range(9):
            yield [int(torch.randint(20, ())), np.random.randint(20), random.randrange(20)]


class ByEpoch:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(20), 20))


ORDERS = {
    "sequential": lambda: {"batch_size": 3},
    "shuffled": lambda: {"batch_size": 3, "shuffle": True},
    "unbatched": lambda: {"batch_size": None, "shuffle": True},
    "generator": lambda: {"batch_size": 3, "shuffle": True, "generator": torch.Generator()},
    "weighted": lambda: {"batch_size": 3, "sampler": data.WeightedRandomSampler([1] * 20, 14)},
    "distributed": lambda: {"batch_size": 2, "sampler": data.DistributedSampler(range(20), 2, 1)},
    "own sampler": lambda: {"batch_size": 3, "drop_last": True, "sampler": ByEpoch()},
    "own batch sampler": lambda: {"batch_sampler": DrawsAsItGoes()},
}
