"""Makes the draws from the global generators a function of the seed, the epoch and the position."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple, TypeAlias

import torch

from .._compat.loading import numpy_seed
from .._pipeline.draws import note_draw

# States of the global generators, by the name of their library.
Generators: TypeAlias = dict[str, Any]

_32_BITS = (1 << 32) - 1


class Seeding(NamedTuple):
    seed: int
    rank: int  # for a drawn seed, 0 unless a sampler has one: it differs if the generators do
    # A stateful loader that was given no seed draws one. It then promises exact resumes, but does
    # not take the freedom in scheduling that the user grants with a seed.
    is_explicit: bool

    def derive(self, epoch: int, purpose: str, *, by_rank: bool = True) -> int:
        return _hash(f"{self.seed} {epoch} {self.rank if by_rank else 0} {purpose}")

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
        self._numpy = _numpy_random()

    def __call__(self, position: int) -> None:
        number = self._start + position * self._step
        self._seed_torch(number & _32_BITS)
        if self._numpy:  # it has torch's algorithm, so the same seed would give the same numbers
            self._numpy.seed((number + self._shift) & _32_BITS)
        random.seed(number)


def seed_worker(base_seed: int, worker_id: int) -> None:
    """As torch's worker seeds itself."""
    random.seed(base_seed + worker_id)
    torch.manual_seed(base_seed + worker_id)
    if numpy := _numpy_random():
        numpy.seed(numpy_seed(base_seed, worker_id))


def get_generators() -> Generators:
    states: Generators = {"torch": torch.default_generator.get_state(), "python": random.getstate()}
    if numpy := _numpy_random():
        states["numpy"] = numpy.get_state(legacy=False)
        inner = states["numpy"]["state"]  # NumPy reads a list twenty times as fast as an array
        inner.update({name: part.tolist() for name, part in inner.items() if name == "key"})
    return states


def set_generators(states: Generators) -> None:
    if "torch" in states:
        torch.default_generator.set_state(states["torch"].cpu())
    if "python" in states:
        version, words, gaussian = states["python"]
        random.setstate((version, tuple(words), gaussian))
    if "numpy" in states:
        _numpy_random().set_state(states["numpy"])


def generators_changed_since(before: Generators) -> Generators:
    return {
        name: state
        for name, state in get_generators().items()
        if not (state.equal(before[name]) if name == "torch" else state == before[name])
    }


def vary_by_epoch(states: Generators, epoch: int) -> None:
    """Seed these generators so that workers in which they agreed still agree."""
    for name, state in states.items():
        with keeping_generators():
            Reseeder(_hash(f"{epoch} {state.tolist() if name == 'torch' else state}"))(0)
            varied = get_generators()[name]
        set_generators({name: varied})


@contextmanager
def keeping_generators() -> Iterator[None]:
    """Leave the caller's global generators as they were."""
    note_draw()
    states = get_generators()
    try:
        yield
    finally:
        set_generators(states)


def draw_seed(generator: torch.Generator | None) -> int:
    """The draw that torch's loader makes."""
    device = "cpu" if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


def _hash(text: str) -> int:
    """A 127-bit number that has nothing in common with that of any other text."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=16).digest()) >> 1


@cache
def _numpy_random() -> Any:
    return import_module("numpy.random") if find_spec("numpy") else None
