"""Finds the objects that a dataset uses, through its attributes and the globals that it names."""

from __future__ import annotations

import gc
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor
from torch.utils import data

from .._tree.search import NEVER_DATA, SCALARS

_FIRST_ITEMS = 64  # of a list or dict, which may be a whole dataset
_READING_METHODS = "__getitem__", "__getitems__", "__iter__", "__call__"


def reachable(roots: list[object]) -> Iterator[object]:
    found = {id(root): root for root in roots}
    queue, classes = deque(roots), set[int]()
    while queue:
        yield (obj := queue.popleft())
        parts = list(_parts(obj))
        if id(cls := type(obj)) not in classes and not issubclass(cls, (*NEVER_DATA, Tensor)):
            classes.add(id(cls))
            parts += _used_for_reading(cls)
        for part in parts:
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
        return gc.get_referents(obj)[: _FIRST_ITEMS**2]
    items = obj.values() if cls is dict else obj
    first = list(islice(items, _FIRST_ITEMS))
    is_data = not any(callable(item) or issubclass(type(item), data.Dataset) for item in first)
    return first if is_data else list(items)


def _used_for_reading(cls: type) -> list[object]:
    """Its reading methods, and the methods and class attributes that those name in turn."""
    names, members = list(_READING_METHODS), []
    for name in names:
        for member in (vars(base)[name] for base in cls.__mro__ if name in vars(base)):
            members.append(member)
            function = member.fget if type(member) is property else member
            function = function.__func__ if type(function) is classmethod else function
            if type(function) is FunctionType:
                names += _names_in(function.__code__).difference(names)
    return members


def _named_by(function: FunctionType) -> list[object]:
    """Its globals, defaults and closure. Functions of other modules are not followed."""
    own, names = function.__globals__, _names_in(function.__code__)
    named = {id(own[name]): own[name] for name in names if name in own}
    parts: list[Any] = list(named.values())
    for holder in parts:  # as in `settings.LEVEL`
        if issubclass(type(holder), ModuleType | type):
            # `vars` would make a lazy module load.
            members = object.__getattribute__(holder, "__dict__")
            inner = [members[name] for name in names if name in members]
            parts += [named.setdefault(id(part), part) for part in inner if id(part) not in named]
    parts = [part for part in parts if type(part) is not FunctionType or part.__globals__ is own]
    parts += function.__defaults__ or ()
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is empty
            parts.append(cell.cell_contents)
    return parts


def _names_in(code: CodeType) -> set[str]:
    """A lambda or a comprehension has code of its own."""
    inner = (_names_in(part) for part in code.co_consts if type(part) is CodeType)
    return set(code.co_names).union(*inner)
