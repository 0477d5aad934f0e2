"""Finds the objects that a dataset uses, through its attributes and the globals that it names."""

from __future__ import annotations

import gc
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from types import FunctionType
from typing import Any

from torch import Tensor
from torch.utils import data

from .._tree.search import NEVER_DATA, SCALARS

_FIRST_ITEMS = 64  # of a list or dict, which may be a whole dataset
_READING_METHODS = "__getitem__", "__getitems__", "__iter__", "__call__"


def reachable(roots: list[object]) -> Iterator[object]:
    found = {id(root): root for root in roots}
    queue = deque(roots)
    while queue:
        yield (obj := queue.popleft())
        for part in _parts(obj):
            if type(part) not in SCALARS and id(part) not in found:
                found[id(part)] = part
                queue.append(part)


def _parts(obj: Any) -> Iterable[object]:
    cls = type(obj)
    if cls is FunctionType:
        return _named_by(obj)
    if issubclass(cls, (*NEVER_DATA, Tensor)):
        return ()
    if issubclass(cls, getattr(sys.modules.get("numpy"), "ndarray", ())):
        return (obj.base,)
    if cls not in (list, tuple, dict):
        methods = [getattr(cls, name, None) for name in _READING_METHODS]
        return gc.get_referents(obj)[: _FIRST_ITEMS**2] + methods
    items = obj.values() if cls is dict else obj
    first = list(islice(items, _FIRST_ITEMS))
    is_data = not any(callable(item) or issubclass(type(item), data.Dataset) for item in first)
    return first if is_data else list(items)


def _named_by(function: FunctionType) -> list[object]:
    """Its globals, defaults and closure. Functions of other modules are not followed."""
    own = function.__globals__
    parts: list[object] = [own.get(name) for name in function.__code__.co_names]
    parts = [part for part in parts if type(part) is not FunctionType or part.__globals__ is own]
    parts += function.__defaults__ or ()
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is empty
            parts.append(cell.cell_contents)
    return parts
