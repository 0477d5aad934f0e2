"""How far the scheduling may depart from torch's without any batch or draw showing it."""

from __future__ import annotations

import ctypes
import mmap
from multiprocessing import managers, shared_memory, sharedctypes, synchronize
from typing import Any

import torch
from torch import Tensor
from torch.utils import data

from .._compat.tensors import is_wrapper_subclass
from .messages import Job, Stateful
from .reach import reachable
from .samplers import Samplers
from .scheduler import Policy

_SHARED = (
    *(managers.BaseProxy, sharedctypes.SynchronizedBase, shared_memory.SharedMemory, mmap.mmap),
    synchronize.SemLock,  # of every event and queue
    ctypes.Array.__base__ or ctypes.Array,  # of every ctypes value
)


class DefaultFactor(int):
    """A `prefetch_factor` that the user did not choose. It stays so when a loader is rebuilt."""


def policy_for(loader: data.DataLoader[Any], job: Job, samplers: Samplers) -> Policy:
    factor = 2 if loader.prefetch_factor is None else loader.prefetch_factor
    if factor < 1:
        raise ValueError(f"prefetch_factor must be at least 1, not {factor}")
    # With a seed a batch is the same whoever makes it, unless each copy of the dataset has a state.
    is_pure = job.seeding is not None and job.seeding.is_explicit and not job.is_iterable
    is_pure = is_pure and not (job.snapshot_every and isinstance(job.dataset, Stateful))
    # Without one, the batches made for nothing before a `break` must die with their workers, and
    # the sampler must not draw as it goes.
    is_harmless = (
        not (job.is_iterable or loader.persistent_workers or samplers.generators)
        and samplers.is_predictable
        and loader.in_order  # or else nothing waits behind a late batch anyway
    )
    may_deepen = (is_pure or is_harmless) and type(factor) is DefaultFactor
    return Policy(job.workers, factor, loader.in_order, is_pure, may_deepen)


def may_start_early(loader: data.DataLoader[Any], job: Job, policy: Policy) -> bool:
    """Whether the next epoch's batches may be made before the user has begun it."""
    in_workers = [job.dataset, job.collate_fn, job.worker_init_fn]
    return (
        loader.persistent_workers
        and policy.any_worker
        and policy.may_deepen
        and not any(map(_can_change_in_workers, reachable(in_workers)))
    )


def _can_change_in_workers(part: Any) -> bool:
    """Whether the user could change it between epochs, and a running worker would see that."""
    cls = type(part)
    if issubclass(cls, Tensor) and part.layout is torch.strided and not is_wrapper_subclass(cls):
        storage = part.untyped_storage()  # one that torch cannot resize may be a mapped file
        return bool(storage.is_shared() or not storage.resizable())
    return issubclass(cls, _SHARED) or hasattr(cls, "set_epoch")
