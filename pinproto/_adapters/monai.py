"""`MetaTensor`. Its affine and the rest of its metadata stay on the host."""

from __future__ import annotations

from typing import Any

from monai.data.meta_tensor import MetaTensor

from .._tree.attributes import unshared
from .._tree.methods import Operation
from .._tree.rule import DATA, Container, Rule
from .._tree.tensors import plain_data, with_class_of


def find(cls: type, base: type, operation: Operation) -> Rule | None:
    if base is MetaTensor:
        return Container(
            "MONAI adapter", lambda obj: {DATA: plain_data(obj)}, _join, is_tensor=True
        )
    return None


def _join(obj: MetaTensor, parts: dict[Any, Any]) -> Any:
    new = with_class_of(obj, parts[DATA])
    # Transforms append to `applied_operations` and assign into `meta`.
    vars(new).update({name: unshared(value) for name, value in vars(obj).items()})
    return new
