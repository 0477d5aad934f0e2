"""What torch's own sources of batches do not tell in public."""

from __future__ import annotations


def is_reused_each_epoch(iterator: object) -> bool:
    """Whether this is the one iterator that a loader with persistent workers keeps resetting."""
    return getattr(iterator, "_persistent_workers", False) is True
