"""`MetaTensor`. Its affine and the rest of its metadata stay on the host."""

from __future__ import annotations

from typing import Any

from monai.data.meta_tensor import MetaTensor

from .. import register
from ..extend import DATA, plain_data, unshared, with_class_of
from . import monai_batches


def register_types() -> None:
    register(MetaTensor, split=lambda obj: {DATA: plain_data(obj)}, join=_join)
    monai_batches.register_hooks()


def _join(obj: MetaTensor, parts: dict[Any, Any]) -> Any:
    new = with_class_of(obj, parts[DATA])
    # Transforms append to `applied_operations` and assign into `meta`.
    vars(new).update({name: unshared(value) for name, value in vars(obj).items()})
    return new
