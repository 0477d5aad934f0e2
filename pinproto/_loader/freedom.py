"""How far the scheduling may depart from torch's without any batch or draw showing it."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from multiprocessing import managers, shared_memory, sharedctypes
from typing import Any

from torch import Tensor
from torch.utils import data

from .._tree.search import NEVER_DATA, SCALARS, contents
from .messages import Job, Stateful
from .samplers import Samplers
from .scheduler import Policy

_SHARED = managers.BaseProxy, sharedctypes.SynchronizedBase, shared_memory.SharedMemory
_SEARCHED_OBJECTS, _SEARCHED_PARTS = 256, 32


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
    )
    may_deepen = (is_pure or is_harmless) and type(factor) is DefaultFactor
    return Policy(job.workers, factor, loader.in_order, is_pure, may_deepen)


def may_start_early(loader: data.DataLoader[Any], policy: Policy) -> bool:
    """Whether the next epoch's batches may be made before the user has begun it."""
    return (
        loader.persistent_workers
        and policy.any_worker
        and policy.may_deepen
        and not any(
            map(_can_change_in_workers, _parts([loader.dataset, vars(loader)["collate_fn"]]))
        )
    )


def _can_change_in_workers(part: object) -> bool:
    """Whether the user could change it between epochs, and a running worker would see that."""
    cls = type(part)
    if issubclass(cls, Tensor):
        return part.is_shared()  # type: ignore[attr-defined,no-any-return]
    return issubclass(cls, _SHARED) or hasattr(cls, "set_epoch") or hasattr(cls, "_b_base_")


def _parts(roots: list[object]) -> Iterator[object]:
    """The objects near `roots`. A dataset may hold millions, so the search is bounded."""
    found = list(roots)
    for obj in islice(found, _SEARCHED_OBJECTS):
        yield obj
        if not issubclass(type(obj), (*NEVER_DATA, Tensor)):
            parts = (value for _, _, value in islice(contents(obj), _SEARCHED_PARTS))
            found += (part for part in parts if type(part) not in SCALARS)
