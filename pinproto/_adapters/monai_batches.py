"""Batches of `MetaTensor` in MONAI's own form, which its `decollate_batch` takes apart.

MONAI's collate function is not called: it drops the keys of `meta` that some samples lack.
"""

from __future__ import annotations

from collections.abc import Iterator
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


def _policies(batch: Any) -> dict[Any, Any]:
    """`meta` was collated, so a list of tuples in it is never one per sample."""
    return _FIELDS | dict.fromkeys(_first_columns(batch.meta, ("meta",)), ())


def _first_columns(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    if isinstance(value, dict):
        for key, part in value.items():
            yield from _first_columns(part, (*path, key))
    elif (
        isinstance(value, list) and value and all(isinstance(v, tuple | list | dict) for v in value)
    ):
        yield (*path, 0)
        for position, part in enumerate(value):
            yield from _first_columns(part, (*path, position))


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
    policies = _policies(batch)
    if isinstance(index, list):
        return _rebuilt(batch, select(_fields(batch), index, policies), is_batch=True)
    (sample,) = uncollate(select(_fields(batch), slice(index, index + 1), policies), policies)
    return _rebuilt(batch, sample, is_batch=False)


def _concat(batches: list[Any]) -> Any:
    joined = concat(list(map(_fields, batches)), _policies(batches[0]))
    return _rebuilt(batches[0], joined, is_batch=True)
