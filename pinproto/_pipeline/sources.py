"""What is known about a source of batches, and so whether reading it ahead can lose any."""

from __future__ import annotations

import itertools
from enum import Enum, auto
from types import GeneratorType
from typing import Any

from torch import Tensor
from torch.utils import data

from .._compat.sources import is_one_pass_of_workers

LIST_ITERATOR: type = type(iter([]))
_FIXED = (list, tuple, range)
_SAMPLERS = (data.SequentialSampler, data.DistributedSampler)
_RANDOM_SAMPLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
# Iterators that nobody can rewind. Any other class may, in a method of any name.
_ITERATORS = (GeneratorType, LIST_ITERATOR, type(iter(())))
_WRAPPERS = frozenset(
    {map, filter, zip, enumerate, *(c for c in vars(itertools).values() if isinstance(c, type))}
)


class Kind(Enum):
    RESTARTS = auto()  # each loop starts afresh, so unread batches may be dropped
    ITERATOR = auto()  # it only goes forward, so unread batches wait for whoever reads it next
    WRAPPER = auto()  # likewise, but it takes from an iterator that may outlive it
    UNKNOWN = auto()


def kind_of(source: Any) -> Kind:
    """UNKNOWN, but for a few classes. A subclass with its own `__iter__` is not one of them."""
    cls = type(source)
    if cls in _WRAPPERS:
        return Kind.WRAPPER
    if cls in _ITERATORS or is_one_pass_of_workers(source):
        return Kind.ITERATOR
    owner = next((base for base in cls.__mro__ if "__iter__" in vars(base)), object)
    if owner is data.DataLoader:
        # Without workers, the dataset's own state would run ahead, and outlast the loop.
        # Persistent workers have one iterator, which the next loop resets under our thread.
        is_known = source.num_workers and not source.persistent_workers and samples_afresh(source)
    elif "_may_read_ahead" in vars(owner):  # pinproto's loader and its iterator
        is_known = source._may_read_ahead()
    else:
        is_known = owner in (*_FIXED, Tensor)
    if not is_known:
        return Kind.UNKNOWN
    return Kind.ITERATOR if hasattr(cls, "__next__") else Kind.RESTARTS


def samples_afresh(loader: data.DataLoader[Any]) -> bool:
    """Whether an epoch's indices are the same however far the last epoch was read."""
    if isinstance(loader.dataset, data.IterableDataset):
        return False
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    while type(sampler) is data.BatchSampler:
        sampler = sampler.sampler
    if type(sampler) in _RANDOM_SAMPLERS:
        return sampler.generator is None  # the user's generator goes on from where it was
    return type(sampler) in _FIXED + _SAMPLERS


def makes_new_batches(source: object) -> bool:
    """Whether each batch is finished and nobody else's, as those from a loader's workers are."""
    if not isinstance(source, data.DataLoader):
        return False
    return source.num_workers > 0 or source.collate_fn is data.default_collate


def pins_new_batches(source: object) -> bool:
    """Whether the pinned tensors in each batch come from the pinning of such a loader."""
    return makes_new_batches(source) and getattr(source, "pin_memory", False)
