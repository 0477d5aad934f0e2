"""What torch's own sources of batches do not tell in public."""

from __future__ import annotations

from torch.utils.data import dataloader

_WORKERS_ITERATOR = getattr(dataloader, "_MultiProcessingDataLoaderIter", None)


def is_one_pass_of_workers(iterator: object) -> bool:
    """Whether this reads a stock loader's workers, and no later epoch will reset it."""
    is_stock = type(iterator) is _WORKERS_ITERATOR
    return is_stock and not getattr(iterator, "_persistent_workers", True)
