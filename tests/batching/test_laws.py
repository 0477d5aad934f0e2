"""Random structures: `collate` beside torch's, and the operations beside each other."""

import dataclasses
import random
from collections import OrderedDict, UserDict, UserList, defaultdict, deque, namedtuple
from pathlib import PurePath
from types import MappingProxyType

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from pinproto import collate, concat, microbatches, select, uncollate
from pinproto._ops.batching.collate import Collator
from pinproto.fields import Flat, Jagged, Pad, PerSample, Shared

from .support import assert_same

Pair = namedtuple("Pair", "a b")


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    a: object
    b: object


def data(draws, *shape):
    return np.random.default_rng(draws.getrandbits(32)).integers(1, 100, shape)


def tensor(draws, *shape):
    return torch.from_numpy(data(draws, *shape))


LEAVES = [
    lambda d: d.randrange(-(2**63), 2**63),
    lambda d: d.random(),
    lambda d: d.random() < 0.5,
    lambda d: str(d.random()),
    lambda d: d.randbytes(2),
    lambda d: tensor(d),
    lambda d: tensor(d, 0),
    lambda d: tensor(d, 2, 3).T.to(torch.bfloat16),
    lambda d: tensor(d, 2).to(torch.uint16),
    lambda d: data(d, 3, 2).T,
    lambda d: data(d).astype("f2"),
    lambda d: data(d, 9000).astype("f4"),
    lambda d: np.float32(d.random()),
    lambda d: np.float64(d.random()),
    lambda d: np.int16(d.randrange(9)),
    lambda d: torch.Size([d.randrange(9), 2]),
]
CONTAINERS = [
    lambda a, b: {"a": a, 2: b},
    lambda a, b: [a, b],
    lambda a, b: (a, b),
    lambda a, b: OrderedDict(b=b, a=a),
    lambda a, b: defaultdict(list, a=a, b=b),
    lambda a, b: UserDict(a=a, b=b),
    lambda a, b: UserList([a, b]),
    lambda a, b: deque([a, b]),
    lambda a, b: MappingProxyType({"a": a, "b": b}),
    Pair,
]
OUR_LEAVES = [
    lambda d: np.bool_(d.randrange(2)),  # older releases of torch refuse it
    lambda d: {"nothing": None, "id": d.randrange(9)},
    lambda d: PurePath(str(d.random())),
    lambda d: np.array([str(d.randrange(9))]),
    lambda d: {"padded": tensor(d, d.randrange(4))},
    lambda d: {"left": data(d, d.randrange(4)).tolist()},
    lambda d: {"rows": data(d, d.randrange(4), 2)},
    lambda d: {"image": tensor(d, 2, d.randrange(1, 4), d.randrange(1, 4))},
    lambda d: {"any": tensor(d, d.randrange(1, 4), d.randrange(1, 4))},
    lambda d: {"long": tensor(d, d.randrange(3) * 4000).float()},
    lambda d: {"jagged": tensor(d, d.randrange(4), 2)},
    lambda d: {"flat": tensor(d, 2, d.randrange(4))},
    lambda d: {"words": ["w", "x", "y"][: d.randrange(1, 4)]},
    lambda d: {"each": [tensor(d, d.randrange(3)), None, {"k": 1}][d.randrange(3)]},
    lambda d: {"one": [1, torch.ones(2)], "id": d.randrange(9)},
]
FIELDS = {
    "padded": Pad(-1, lengths="n", multiple=2),
    "left": Pad(0, side="left", mask="mask"),
    "rows": Pad(7, lengths="n", mask="mask"),
    "image": Pad(dim=(1, 2), multiple=2, lengths="size", mask="mask"),
    "any": Pad(side="left", mask="mask"),
    "long": Pad(0.5, lengths="n"),
    "jagged": Jagged(),
    "flat": Flat(-1, offsets="bounds"),
    "words": Flat(offsets="bounds"),
    "each": PerSample(),
    "one": Shared(),
}
pytestmark = pytest.mark.filterwarnings("ignore:pinproto.*matches nothing")


def maker(draws, leaves, containers, depth=3):
    if not depth or draws.random() < 0.25:
        return draws.choice(leaves)
    container = draws.choice(containers)
    a, b = (maker(draws, leaves, containers, depth - 1) for _ in range(2))
    return lambda d: container(a(d), b(d))


def draw_samples(seed, leaves, containers):
    draws = random.Random(seed)
    make = maker(draws, leaves, containers)
    return draws, [make(draws) for _ in range(draws.randint(1, 5))]


def dirty(shape, dtype):
    return torch.full(shape, 99, dtype=dtype)


@pytest.mark.parametrize("start", range(0, 400, 100))
def test_collate_gives_what_torch_gives(start):
    for seed in range(start, start + 100):
        _, samples = draw_samples(seed, LEAVES, CONTAINERS)
        assert_same(collate(samples), default_collate(samples))
        assert_same(Collator(empty=dirty)(samples), default_collate(samples))


@pytest.mark.parametrize("start", range(0, 400, 100))
def test_the_operations_undo_each_other(start):
    for seed in range(start, start + 100):
        arguments = seed, LEAVES + OUR_LEAVES * 2, [*CONTAINERS, Record]
        draws, samples = draw_samples(*arguments)
        batch = collate(samples, FIELDS)
        assert_same(Collator(FIELDS, dirty)(samples), batch)
        assert_same(collate(uncollate(batch, FIELDS), FIELDS), batch)
        size = draws.randint(1, 3)
        assert_same(concat(microbatches(batch, size, FIELDS), FIELDS), batch)

        # Batches that were padded apart join as if they had been padded together.
        parts = [collate(samples[i : i + size], FIELDS) for i in range(0, len(samples), size)]
        assert_same(concat(parts, FIELDS), batch)
        assert_same(concat([select(batch, [], FIELDS), batch], FIELDS), batch)

        positions = draws.choices(range(len(samples)), k=3)
        picked = uncollate(select(batch, positions, FIELDS), FIELDS)
        assert_same(collate(picked, FIELDS), collate([samples[i] for i in positions], FIELDS))

        untouched = draw_samples(*arguments)[1]
        assert_same(samples, untouched)
        assert_same(batch, collate(untouched, FIELDS))
