"""Batches of tensor collections, by the library's own stacking and indexing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from tensordict import MemoryMappedTensor
from torch import Tensor

from .. import collate, concat, register, select, uncollate

_PLAIN = frozenset({Tensor, MemoryMappedTensor, torch.nn.Parameter})


def register_hooks(cls: Any) -> None:
    register(cls, collate=_collate, select=_select, concat=_concat, size=_size)


def _size(batch: Any) -> int:
    if not batch.batch_size:
        raise ValueError(f"this {type(batch).__name__} is not a batch: set its batch_size")
    return int(batch.batch_size[0])


def _collate(samples: list[Any]) -> Any:
    _check_keys(samples, "sample")
    return _with_classes(torch.stack(samples), samples, collate)


def _concat(batches: list[Any]) -> Any:
    _check_keys(batches, "batch")
    return _with_classes(torch.cat(batches), batches, concat)


def _select(batch: Any, index: int | list[int]) -> Any:
    if isinstance(index, int):
        one = slice(index, index + 1)
        return _with_classes(batch[index], [batch], lambda v: uncollate(select(v[0], one))[0])
    start = index[0] if index else 0
    is_run = index == list(range(start, start + len(index)))
    selected = batch[start : start + len(index)] if is_run else batch[torch.tensor(index)]
    return _with_classes(selected, [batch], lambda values: select(values[0], index))


def _check_keys(collections: list[Any], noun: str) -> None:
    keys = [set(collection.keys(True)) for collection in collections]
    for position, theirs in enumerate(keys):
        if theirs != keys[0]:
            key = min(theirs ^ keys[0], key=str)
            has, lacks = (position, 0) if key in theirs else (0, position)
            raise ValueError(f"{noun} {has} has the key {key!r}, but {noun} {lacks} does not")


def _may_be_rounded(merged: Any, values: list[Any]) -> bool:
    is_float = isinstance(merged, Tensor) and merged.is_floating_point()
    return is_float and any(value.dtype != merged.dtype for value in values)


def _with_classes(result: Any, sources: list[Any], redo: Callable[[list[Any]], Any]) -> Any:
    """torch's functions make an entry such as `BoundingBoxes` plain, and round mixed dtypes."""
    if not hasattr(result, "items") or hasattr(sources[0], "tensordicts"):
        return result
    for key, value in sources[0].items(True, True):
        if not isinstance(value, Tensor) or value.is_nested:
            continue
        values = [source.get(key) for source in sources]
        if not _PLAIN.issuperset(map(type, values)) or _may_be_rounded(result.get(key), values):
            was_locked = result.is_locked
            result.unlock_().set(key, redo(values))
            if was_locked:
                result.lock_()
    return result
