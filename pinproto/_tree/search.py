"""Finds tensors by looking at raw state, for objects that no handler opens."""

from __future__ import annotations

import enum
import logging
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, count, islice, product
from typing import Any, NamedTuple
from weakref import WeakSet

from torch import Tensor

from .._compat.tensors import is_wrapper_subclass
from .attributes import state_of
from .paths import path_step

# These are never data of the batch, whatever they refer to.
NEVER_DATA = (type, types.ModuleType, types.FunctionType, enum.Enum, logging.Logger)
SCALARS: frozenset[type] = frozenset({str, bytes, int, float, bool, complex, types.NoneType})
# Torch has imported NumPy if it is installed.
ARRAY: Any = getattr(sys.modules.get("numpy"), "ndarray", type("NoArray", (), {}))
# An object may refer to a whole dataset, so a search that runs on every batch has a limit.
MOST_OBJECTS = 2_000
SEARCH_BUDGET = 32  # for a mere glance
_ITEMS_PER_OBJECT = 32  # numbers and strings are passed over that much faster
_MAPPINGS = (dict, types.MappingProxyType)
_COLLECTIONS = (list, tuple, deque, set, frozenset)
_too_large: WeakSet[type] = WeakSet()


def objects_in_array(value: Any) -> Iterable[Any]:
    """The Python objects in a NumPy array, in flat order. Any other value has none."""
    if not issubclass(type(value), ARRAY) or not value.dtype.hasobject:
        return ()
    items: Iterable[Any] = ARRAY.view(value, ARRAY).flat
    return (record.item() for record in items) if value.dtype.names else items


def contents(obj: Any) -> Iterator[tuple[Any, bool, Any]]:
    """Each item and attribute, as its key, whether it is an attribute, and its value."""
    items: Iterable[tuple[Any, Any]] = ()
    cls = type(obj)  # `isinstance` would also ask the object, which a proxy may answer by raising
    if issubclass(cls, _MAPPINGS):
        items = obj.items()
    elif issubclass(cls, _COLLECTIONS):
        items = enumerate(obj)
    elif issubclass(cls, ARRAY) and obj.dtype.hasobject:
        indexes = count() if obj.ndim == 1 else product(*map(range, obj.shape))
        items = zip(indexes, objects_in_array(obj), strict=False)
    named = issubclass(cls, tuple) and isinstance(getattr(obj, "_fields", None), tuple)
    if named:
        items = zip(obj._fields, obj, strict=False)
    attributes = state_of(type(obj)).read(obj).items()
    return chain(((k, named, v) for k, v in items), ((k, True, v) for k, v in attributes))


def _values(obj: Any) -> Iterable[Any]:
    """The values of `contents`, faster."""
    cls = type(obj)
    if cls is list or cls is tuple or cls is dict:
        return obj.values() if cls is dict else obj  # type: ignore[no-any-return]
    if issubclass(cls, _MAPPINGS):
        items = obj.values()
    else:
        items = obj if issubclass(cls, _COLLECTIONS) else objects_in_array(obj)
    return chain(state_of(cls).read(obj).values(), items)


class Found(NamedTuple):
    tensors: list[Tensor]
    is_all: bool


def search(obj: Any, empty: dict[int, Any] | None = None) -> Found:
    """The tensors among the nearest `MOST_OBJECTS`. A class that once had more gets a glance.

    `empty` gathers the objects that hold none, by id, so that later searches pass over them.
    """
    left = SEARCH_BUDGET if type(obj) in _too_large else MOST_OBJECTS
    tensors, queue, seen = [], [obj], {id(obj): obj}
    for current in queue:
        if left <= 0:
            break
        if empty and id(current) in empty:
            continue
        values = list(islice(_values(current), left * _ITEMS_PER_OBJECT))
        left -= 1 + len(values) // _ITEMS_PER_OBJECT
        if SCALARS.issuperset(map(type, values)):
            continue
        for value in values:
            if type(value) in SCALARS or id(value) in seen or issubclass(type(value), NEVER_DATA):
                continue
            seen[id(value)] = value
            queue.append(value)
            if holds_data(value):
                tensors.append(value)
    if left <= 0:
        _too_large.add(type(obj))
    elif empty is not None and not tensors:
        empty.update(seen)
    return Found(tensors, left > 0)


def find_tensors(obj: Any, budget: int | None = None) -> Iterator[tuple[str, Tensor]]:
    """Each tensor that holds data, with its path, nearest first.

    With a `budget`, look past `obj` at no more than that many objects, and as many items of each.
    """
    queue, seen = deque([("", obj)]), {id(obj)}
    visited = 0
    while queue and visited != budget:
        path, current = queue.popleft()
        visited += 1
        for key, by_attribute, value in islice(contents(current), budget if path else None):
            if type(value) in SCALARS or id(value) in seen or issubclass(type(value), NEVER_DATA):
                continue
            seen.add(id(value))
            inner_path = path + path_step(key, by_attribute)
            if holds_data(value):
                yield inner_path, value
            queue.append((inner_path, value))


def holds_data(value: Any) -> bool:
    return issubclass(type(value), Tensor) and not is_wrapper_subclass(type(value))


def holds_tensors(obj: Any) -> bool:
    return next(find_tensors(obj), None) is not None
