"""What a transform of `torch.distributions` caches."""

from __future__ import annotations

from typing import Any

from torch.distributions import Transform, transforms


def transform_caches(transform: Transform) -> dict[str, Any]:
    """Its caches as they are when empty. Both refer to the very objects that filled them."""
    empty: dict[str, Any] = {}
    if not isinstance(transform, getattr(transforms, "_InverseTransform", ())):
        empty["_inv"] = None  # for an inverse, this is what it inverts
    if "_cached_x_y" in vars(transform):
        empty["_cached_x_y"] = None, None
    return empty
