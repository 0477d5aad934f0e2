"""Finds tensors by looking at raw state, for objects that no handler opens."""

from __future__ import annotations

import enum
import logging
import types
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from torch import Tensor

from .._compat.tensors import is_wrapper_subclass
from .attributes import state_of
from .paths import path_step

# These are never data of the batch, whatever they refer to.
NEVER_DATA = (type, types.ModuleType, types.FunctionType, enum.Enum, logging.Logger)
SCALARS: frozenset[type] = frozenset({str, bytes, int, float, bool, complex, types.NoneType})
# For searches that run on every batch: an object may refer to a whole dataset.
SEARCH_BUDGET = 32


def contents(obj: Any) -> Iterator[tuple[Any, bool, Any]]:
    """Each item and attribute, as its key, whether it is an attribute, and its value."""
    items: Iterable[tuple[Any, Any]] = ()
    cls = type(obj)  # `isinstance` would also ask the object, which a proxy may answer by raising
    if issubclass(cls, dict | types.MappingProxyType):
        items = obj.items()
    elif issubclass(cls, list | tuple | deque | set | frozenset):
        items = enumerate(obj)
    named = issubclass(cls, tuple) and isinstance(getattr(obj, "_fields", None), tuple)
    if named:
        items = zip(obj._fields, obj, strict=False)
    attributes = state_of(type(obj)).read(obj).items()
    return chain(((k, named, v) for k, v in items), ((k, True, v) for k, v in attributes))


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


def holds_tensors(obj: Any, budget: int | None = None) -> bool:
    return next(find_tensors(obj, budget), None) is not None
