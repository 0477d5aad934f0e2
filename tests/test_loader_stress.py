"""Random options and random use, beside torch's loader, with the cores oversubscribed."""

import itertools
import random
import time

import numpy as np
import pytest
import torch
from torch.utils import data

import pinproto

from .support import GPU, assert_same_batch


class Rows(data.Dataset):
    def __init__(self, length, width, bad):
        self.length, self.width, self.bad = length, width, bad

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index in self.bad:
            raise KeyError(index)
        if index % 11 == 3:
            time.sleep(0.002)
        draws = torch.rand(()).item(), np.random.rand(), random.random()
        return {"x": torch.full((self.width,), index), "draws": torch.tensor(draws)}


class Shards(data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        worker = data.get_worker_info()
        length = len(self.rows) if worker is None else len(self.rows) * (worker.id % 3) // 4
        return map(self.rows.__getitem__, range(length))


class Drawing:
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return (int(torch.randint(self.length, ())) for _ in range(self.length))


def scenario(chance):
    """A dataset, a loader's options, and how many batches each pass takes (None for all)."""
    length, workers = chance.randint(1, 24), chance.choice([0, 1, 2, 2, 3, 8])
    bad = set(chance.sample(range(length), chance.choice([0, 0, 1])))
    dataset = Rows(length, chance.choice([2, 2, 40_000]), bad)
    options = {"batch_size": chance.choice([None, 1, 2, 5]), "num_workers": workers}
    options["drop_last"] = options["batch_size"] is not None and chance.random() < 0.3
    if workers:
        options["persistent_workers"] = workers == 8 or chance.random() < 0.7
        options["prefetch_factor"] = chance.choice([None, None, 1, 3])
    kind = chance.choice(["plain", "shuffle", "generator", "drawing", "iterable"])
    options["shuffle"] = kind in ("shuffle", "generator")
    options["sampler"] = Drawing(length) if kind == "drawing" else None
    options["generator"] = torch.Generator() if kind == "generator" else None
    passes = 12 if options.get("persistent_workers", True) else 3
    takes = [chance.choice([None, None, 0, 1, 3]) for _ in range(passes)]
    if kind == "iterable":
        dataset = Shards(dataset)
        if options.get("persistent_workers"):  # how far torch reads before a break is a race
            takes = [None] * passes
    return dataset, options, takes


def outcomes(iterator):
    while True:
        try:
            yield next(iterator)
        except KeyError:
            yield "error"
        except StopIteration:
            return


def use(loader, takes):
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    if loader.generator is not None:
        loader.generator.manual_seed(1)
    seen, left_open = [], []
    for take in takes:
        left_open.append(iterator := iter(loader))
        # The draw stands for the model's own, which must keep their place among the loader's.
        seen += [(b, torch.rand(()).item()) for b in itertools.islice(outcomes(iterator), take)]
        if take == 3:  # an earlier iterator is still in use
            seen += itertools.islice(outcomes(left_open[0]), 1 - loader.persistent_workers)
    for iterator in left_open if loader.num_workers else ():
        iterator._shutdown_workers()  # left to the collector, torch's takes 5 s a worker
    return seen


@pytest.mark.parametrize("mode", ["cpu", pytest.param("pinned", marks=pytest.mark.gpu), GPU])
@pytest.mark.parametrize("number", range(14))
def test_whatever_the_options_and_the_use_it_gives_what_torch_gives(number, mode):
    dataset, options, takes = scenario(random.Random(f"{mode}{number}"))
    device = "cuda" if mode == "cuda" else None
    ours = pinproto.DataLoader(dataset, **options, device=device, pin_memory=mode == "pinned")
    expected = use(data.DataLoader(dataset, **options), takes)
    assert_same_batch(use(ours, takes), expected, device or "cpu")


@pytest.mark.parametrize(
    "options", [{}, {"seed": 0}, pytest.param({"pin_memory": True}, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("in_order", [True, False])
def test_hundreds_of_epochs_are_whole_after_peeks_and_errors(options, in_order):
    loader = pinproto.DataLoader(
        Rows(12, 2, {10}), num_workers=8, persistent_workers=True, in_order=in_order, **options
    )
    for epoch in range(120):
        list(itertools.islice(outcomes(iter(loader)), epoch % 4))
        got = [
            10 if batch == "error" else int(batch["x"][0, 0]) for batch in outcomes(iter(loader))
        ]
        assert (got if in_order else sorted(got)) == list(range(12))
