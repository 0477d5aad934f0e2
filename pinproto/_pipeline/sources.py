"""What is known about a source of batches, and so whether reading it ahead can lose any."""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum, auto
from types import WrapperDescriptorType
from typing import Any

from torch import Tensor
from torch.utils import data

from .._compat.sources import is_reused_each_epoch

_FIXED = (list, tuple, range)
_SAMPLERS = (data.SequentialSampler, data.DistributedSampler)
_RANDOM_SAMPLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
# An iterator with one of these can be moved, which would leave its unread batches out of date.
_REWINDS = ("reset", "seek", "state_dict", "load_state_dict", "set_state", "set_epoch")


class Kind(Enum):
    RESTARTS = auto()  # each loop starts afresh, so unread batches may be dropped
    ITERATOR = auto()  # it only goes forward, so unread batches wait for whoever reads it next
    REWINDABLE = auto()  # an iterator that others may move, or that must stay on its thread
    UNKNOWN = auto()


def kind_of(source: Any) -> Kind:
    owner = next((cls for cls in type(source).__mro__ if "__iter__" in vars(cls)), None)
    # A subclass that overrides `__iter__` does not inherit what its parent says about its own.
    declared = source._may_read_ahead() if owner and "_may_read_ahead" in vars(owner) else None
    if isinstance(source, Iterator):
        if not _returns_self(type(source).__iter__):
            return Kind.UNKNOWN
        rewinds = is_reused_each_epoch(source) or any(hasattr(source, n) for n in _REWINDS)
        return Kind.REWINDABLE if rewinds or declared is False else Kind.ITERATOR
    if declared is None and owner is data.DataLoader:
        # Persistent workers have one iterator, which the next loop resets under our thread.
        declared = samples_afresh(source) and not source.persistent_workers
    return Kind.RESTARTS if declared or owner in (*_FIXED, Tensor) else Kind.UNKNOWN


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


def _returns_self(method: Any) -> bool:
    """Whether an iterator's `__iter__` does nothing else. Some rewind first."""
    if isinstance(method, WrapperDescriptorType):
        return True
    code = getattr(method, "__code__", None)
    return code is not None and code.co_code == Iterator.__iter__.__code__.co_code
