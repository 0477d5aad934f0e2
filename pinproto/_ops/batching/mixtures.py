"""Samples that torch's `default_collate` takes by their interface, whatever their class."""

from __future__ import annotations

from collections import UserDict
from collections.abc import Mapping, MutableMapping, MutableSequence, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from ..._tree.attributes import state_of
from ..._tree.registry import REGISTRY
from .records import record_of
from .values import is_array


def like_the_first(column: Sequence[Any]) -> list[Any] | None:
    """Containers of several classes, in that of the first. None if more than a class is lost."""
    first = column[0]
    if not all(map(_has_only_items, column)):
        return None
    if is_array(first):
        return _as_arrays(column)
    if isinstance(first, Tensor) or len({isinstance(value, Mapping) for value in column}) > 1:
        return None
    if len({value._fields for value in column if _is_named(value)}) > 1:
        return None
    cls, record = type(first), record_of(type(first))
    if record is None or cls is list or cls is tuple:
        return list(map(list, column))
    if isinstance(first, Mapping):
        if not isinstance(first, dict) and any(value.keys() != first.keys() for value in column):
            return list(map(dict, column))  # for the error that names the key
        return [v if type(v) is cls else record.join(first, dict(v)) for v in column]
    if any(len(value) != len(first) for value in column):
        return list(map(list, column))
    keys = list(record.split(first))
    return [record.join(first, dict(zip(keys, value, strict=True))) for value in column]


def _is_named(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def _has_only_items(value: Any) -> bool:
    cls = type(value)
    if cls is Tensor or is_array(value):
        return bool(value.ndim) and not getattr(value, "__dict__", None)
    if cls is torch.Size or cls is range:
        return True
    if not isinstance(value, Mapping | Sequence) or (record := record_of(cls)) is None:
        return False
    if REGISTRY.hooks(cls).collate or hasattr(cls, "__collate__") or record.may_hide_state:
        return False
    keys = value.keys() if isinstance(value, Mapping) else range(len(value))
    return list(record.split(value)) == list(value._fields if _is_named(value) else keys)  # type: ignore[union-attr]


def _as_arrays(column: Sequence[Any]) -> list[Any] | None:
    """Lists among arrays. Their floats are float32 as in torch, unless that would round one."""
    results = []
    for value in column:
        if isinstance(value, list | tuple):
            try:
                tensor, wide = torch.tensor(value), torch.tensor(value, dtype=torch.float64)
            except (TypeError, ValueError, RuntimeError):
                return None
            value = wide if tensor.is_floating_point() and not wide.equal(tensor) else tensor
        elif isinstance(value, Mapping | Sequence):
            return None
        results.append(value)
    return results


def is_view(value: Any) -> bool:
    """Whether this read-only collection fetches its items from elsewhere, as an `.npz` file does.

    Its attributes then say where the items are, and are not data.
    """
    if isinstance(value, MutableMapping | MutableSequence | tuple):
        return False
    if not isinstance(value, Mapping | Sequence):
        return False
    if not (attributes := list(state_of(type(value)).read(value).values())):
        return False
    held = set(map(id, attributes))
    for store in attributes:
        if issubclass(type(store), dict | MappingProxyType | UserDict | list | tuple):
            held.update(map(id, store.values() if isinstance(store, Mapping) else store))
    return any(
        id(item) not in held for item in (value.values() if isinstance(value, Mapping) else value)
    )
