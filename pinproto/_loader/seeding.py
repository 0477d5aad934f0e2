"""Makes the draws from the global generators a function of the seed, the epoch and the position."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

from .._compat.loading import numpy_seed
from .._pipeline.draws import note_draw

_32_BITS = (1 << 32) - 1


class Seeding(NamedTuple):
    seed: int
    rank: int
    # A stateful loader that was given no seed draws one. It then promises exact resumes, but does
    # not take the freedom in scheduling that the user grants with a seed.
    is_explicit: bool

    def derive(self, epoch: int, purpose: str, *, by_rank: bool = True) -> int:
        """A 127-bit number that has nothing in common with any other."""
        text = f"{self.seed} {epoch} {self.rank if by_rank else 0} {purpose}"
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=16).digest()) >> 1

    def base_seed(self, epoch: int) -> int:
        """What the workers' own seeds count up from, as in torch."""
        return self.derive(epoch, "workers") >> 65


class Reseeder:
    """Seeds torch's, NumPy's and Python's global generators for one position after another.

    The first two take 32 bits. An odd step visits each such seed once, so that no two positions
    of an epoch share one, as thousands would in a large epoch if each were a hash.
    """

    def __init__(self, key: int) -> None:
        self._start, self._step, self._shift = key, (key >> 32 & _32_BITS) | 1, key >> 64 | 1
        self._seed_torch = torch.default_generator.manual_seed  # `torch.manual_seed` seeds CUDA too
        self._seed_numpy = _numpy_random().seed if _numpy_random() else int

    def __call__(self, position: int) -> None:
        number = self._start + position * self._step
        self._seed_torch(number & _32_BITS)
        # The same algorithm as torch's, so the same seed would give the same numbers.
        self._seed_numpy((number + self._shift) & _32_BITS)
        random.seed(number)


def seed_worker(base_seed: int, worker_id: int) -> None:
    """As torch's worker seeds itself."""
    random.seed(base_seed + worker_id)
    torch.manual_seed(base_seed + worker_id)
    if numpy := _numpy_random():
        numpy.seed(numpy_seed(base_seed, worker_id))


@contextmanager
def keeping_generators() -> Iterator[None]:
    """Leave the caller's global generators as they were."""
    note_draw()
    numpy, generator = _numpy_random(), torch.default_generator
    states = generator.get_state(), random.getstate(), numpy and numpy.get_state(legacy=False)
    try:
        yield
    finally:
        generator.set_state(states[0])
        random.setstate(states[1])
        if numpy:
            if "key" in (inner := states[2]["state"]):
                inner["key"] = inner["key"].tolist()  # NumPy reads a list twenty times as fast
            numpy.set_state(states[2])


def draw_seed(generator: torch.Generator | None) -> int:
    """The draw that torch's loader makes."""
    device = "cpu" if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


@cache
def _numpy_random() -> Any:
    return import_module("numpy.random") if find_spec("numpy") else None
