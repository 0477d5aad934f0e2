"""`torch.distributions`: distributions, and the transforms and constraints inside them."""

from __future__ import annotations

from typing import Any

from torch.distributions import Distribution, Transform
from torch.distributions.constraints import Constraint

from .. import register
from .._compat.distributions import transform_caches
from ..extend import attributes, copy_with, unbatchable


def register_types() -> None:
    register(Distribution)
    register(Distribution, collate=unbatchable, select=unbatchable, concat=unbatchable)
    register(Constraint)
    register(Transform, split=_split_transform, join=copy_with)


def _split_transform(transform: Transform) -> dict[str, Any]:
    return attributes(transform) | transform_caches(transform)
