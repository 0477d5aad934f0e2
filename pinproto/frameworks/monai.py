"""The batches of MONAI's loader, on pinproto's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._ops.batching.collate import collate as collate_samples
from ..fields import Fields

__all__ = ["collate"]


def collate(samples: Sequence[Any], fields: Fields | None = None) -> Any:
    """`pinproto.collate`, for transforms that cut each image into a list of patches.

    It stands for MONAI's `list_data_collate`, which in a worker makes a shared file per tensor.

    Args:
        samples: If they are lists, each item of each list is one sample of the batch.
        fields: As for `pinproto.collate`.

    Returns:
        The batch.

    Examples:
        >>> from pinproto.frameworks.monai import collate
        >>> collate([[{"x": 0}, {"x": 1}], [{"x": 2}, {"x": 3}]])
        {'x': tensor([0, 1, 2, 3])}
    """
    if samples and isinstance(samples[0], list):
        samples = [patch for patches in samples for patch in patches]
    return collate_samples(samples, fields)
