"""Reads and rebuilds instance state without running any of the class's own code."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable
from functools import lru_cache
from types import BuiltinFunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any

from .handlers import Container, Inner

_raw_getattr = object.__getattribute__
_inner = lru_cache(maxsize=None)(Inner)


class State:
    """One class's `__dict__` and slots, seen as a single dict."""

    def __init__(self, cls: type) -> None:
        self.cls = cls
        self.has_dict = cls.__dictoffset__ != 0
        self.blank = blank_maker(cls)
        self.slots = {
            name: member
            for base in reversed(cls.__mro__)
            if "__slots__" in vars(base)
            for name, member in vars(base).items()
            if isinstance(member, MemberDescriptorType)
        }

    def __bool__(self) -> bool:
        return self.has_dict or bool(self.slots)

    def read(self, obj: Any) -> dict[Any, Any]:
        values = {**_raw_getattr(obj, "__dict__")} if self.has_dict else {}
        if not self.slots:
            return values
        for name, slot in self.slots.items():
            try:  # noqa: SIM105 (`suppress` costs more than the rest of this method)
                values[name] = slot.__get__(obj)
            except AttributeError:
                pass
        return values

    def write(self, obj: Any, values: dict[Any, Any]) -> Any:
        """Set `values`, which this call uses up, on `obj`."""
        if self.slots:
            for name, slot in self.slots.items():
                if name in values:
                    slot.__set__(obj, values.pop(name))
        if values:
            _raw_getattr(obj, "__dict__").update(values)
        return obj


state_of: Callable[[type], State] = lru_cache(maxsize=1024)(State)


def compiled_base(cls: type) -> Any:
    """The nearest base that is written in C, which is `object` for a pure Python class."""
    return next(b for b in cls.__mro__ if isinstance(vars(b).get("__new__"), BuiltinFunctionType))


def blank_maker(cls: type) -> Callable[[Any], Any]:
    """A function from an instance to a new one that is ready to be given its attributes."""
    base = compiled_base(cls)
    if base not in (object, SimpleNamespace):
        return copy.copy  # only the class can copy what it keeps in C
    allocate = base.__new__
    return lambda obj: allocate(cls)


def by_attributes(
    cls: type, label: str, *, is_store: Callable[[str, Any], bool] | None = None
) -> Container:
    """A handler whose parts are the instance's attributes.

    Those that `is_store` picks hold the object's own contents: users do not name them, and a copy
    never shares them.
    """
    state = state_of(cls)
    blank = state.blank
    if is_store is None:
        if state.has_dict and not state.slots and compiled_base(cls) is object:
            return Container(label, _copy_of_dict, _with_dict)
        return Container(label, state.read, lambda obj, parts: state.write(blank(obj), parts))

    def split(obj: Any) -> dict[Any, Any]:
        return {
            _inner(name) if is_store(name, value) else name: value
            for name, value in state.read(obj).items()
        }

    def join(obj: Any, parts: dict[Any, Any]) -> Any:
        values = state.read(obj)
        for key, part in parts.items():
            if type(key) is Inner:
                values[key.name] = unshared(part) if part is values[key.name] else part
            else:
                values[key] = part
        return state.write(blank(obj), values)

    return Container(label, split, join)


def _copy_of_dict(obj: Any) -> dict[Any, Any]:
    return {**_raw_getattr(obj, "__dict__")}


def _with_dict(obj: Any, parts: dict[Any, Any]) -> Any:
    new = object.__new__(type(obj))
    _raw_getattr(new, "__dict__").update(parts)
    return new


def is_mutable_builtin(value: Any) -> bool:
    return issubclass(type(value), (dict, list, set, deque))


def unshared(value: Any) -> Any:
    """A shallow copy of a dict, list, set or deque. Any other value is returned as it is.

    Examples:
        >>> names = ["a"]
        >>> unshared(names).append("b")
        >>> names
        ['a']
    """
    if type(value) is dict or type(value) is list:
        return value.copy()
    return copy.copy(value) if is_mutable_builtin(value) else value
