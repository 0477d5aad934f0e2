"""Batches of `MetaTensor` in MONAI's own form, which its `decollate_batch` takes apart.

MONAI's collate function is not called: it drops the keys of `meta` that some samples lack.
"""

from __future__ import annotations

from typing import Any

from monai.data.meta_tensor import MetaTensor
from monai.utils import TraceKeys

from .. import collate, concat, register, select, uncollate
from ..extend import attributes, plain_data, set_attributes, unshared, with_class_of
from ..fields import PerSample, Shared

_OWN = ("_meta", "_applied_operations", "_is_batch")
_FIELDS = {("applied_operations",): PerSample(), ("attributes",): Shared()}


def register_hooks() -> None:
    register(MetaTensor, collate=_collate, select=_select, concat=_concat, size=_size)


def _fields(tensor: Any) -> dict[str, Any]:
    return {
        "data": plain_data(tensor),
        "meta": tensor.meta,
        "applied_operations": tensor.applied_operations,
        "attributes": {k: v for k, v in attributes(tensor).items() if k not in _OWN},
    }


def _rebuilt(like: Any, fields: dict[str, Any], is_batch: bool) -> Any:
    operations = fields["applied_operations"]
    if is_batch:
        operations = [applied or TraceKeys.NONE for applied in operations]
    else:  # a transform appends to it
        operations = [] if operations == TraceKeys.NONE else list(operations)
    own = dict(zip(_OWN, (fields["meta"], operations, is_batch), strict=True))
    others = {name: unshared(value) for name, value in fields["attributes"].items()}
    return set_attributes(with_class_of(like, fields["data"]), others | own)


def _collate(samples: list[Any]) -> Any:
    return _rebuilt(samples[0], collate(list(map(_fields, samples)), _FIELDS), is_batch=True)


def _size(batch: Any) -> int:
    if not batch.is_batch:
        raise TypeError(
            "this MetaTensor has the metadata of one sample. Make the batch with pinproto.collate "
            "or MONAI's list_data_collate, or call as_tensor() to do without the metadata."
        )
    return len(batch)


def _select(batch: Any, index: int | list[int]) -> Any:
    if isinstance(index, list):
        return _rebuilt(batch, select(_fields(batch), index, _FIELDS), is_batch=True)
    (sample,) = uncollate(select(_fields(batch), slice(index, index + 1), _FIELDS), _FIELDS)
    return _rebuilt(batch, sample, is_batch=False)


def _concat(batches: list[Any]) -> Any:
    return _rebuilt(batches[0], concat(list(map(_fields, batches)), _FIELDS), is_batch=True)
