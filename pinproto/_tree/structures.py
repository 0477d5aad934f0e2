"""Handlers for the standard containers, their subclasses, and record classes."""

from __future__ import annotations

import copy
import dataclasses
from collections import ChainMap, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence, Set
from functools import partial
from types import MethodType, SimpleNamespace
from typing import Any

from .._compat.pytree import PYTREE_NODES
from .attributes import by_attributes, compiled_base, is_mutable_builtin, state_of, unshared
from .handlers import Container, Inner, Parts
from .search import holds_tensors

_ATTRIBUTES = Inner("attributes", holds_attributes=True)
_VIEWS: dict[type, Callable[[list[Any]], Any]] = {
    type({}.keys()): lambda parts: dict.fromkeys(parts).keys(),
    type({}.values()): lambda parts: dict(enumerate(parts)).values(),
    type({}.items()): lambda parts: dict(parts).items(),
}
_MISSING = object()


def structure_handler(cls: type) -> Container | None:
    if issubclass(cls, dict):
        return with_attributes(cls, _dict_handler(cls))
    if issubclass(cls, tuple):
        return with_attributes(cls, _tuple_handler(cls))
    if issubclass(cls, list | deque | set | frozenset):
        return with_attributes(cls, _collection_handler(cls))
    if dataclasses.is_dataclass(cls):
        return by_attributes(cls, "dataclass")
    if hasattr(cls, "__attrs_attrs__"):
        return _attrs_handler(cls)
    if hasattr(cls, "__pydantic_fields_set__") or hasattr(cls, "__fields_set__"):
        return by_attributes(cls, "pydantic model", is_store=lambda name, _: name.endswith("__"))
    if issubclass(cls, SimpleNamespace):
        return by_attributes(cls, "namespace")
    if issubclass(cls, partial):
        return Container("partial", _split_partial, _join_partial)
    if issubclass(cls, ChainMap):
        return _chain_map_handler(cls)
    is_collection = issubclass(cls, Mapping | Sequence | Set)
    label = "mapping" if issubclass(cls, Mapping) else "sequence"
    if is_collection and state_of(cls) and compiled_base(cls) is object:
        # Whatever its interface, a collection written in Python keeps its items in attributes.
        return _python_collection_handler(cls, label)
    if make := next((make for view, make in _VIEWS.items() if issubclass(cls, view)), None):
        return Container("dict view", list, lambda obj, parts: make(parts), by_attribute=False)
    if cls in PYTREE_NODES:
        return _pytree_handler(cls)
    if is_collection:
        split = dict if issubclass(cls, Mapping) else list
        return Container(label, split, lambda obj, parts: type(obj)(parts), by_attribute=False)
    return None


def _split_partial(obj: partial[Any]) -> Parts:
    return {"args": obj.args, "keywords": obj.keywords, **state_of(type(obj)).read(obj)}


def _join_partial(obj: partial[Any], parts: dict[Any, Any]) -> Any:
    new = partial.__new__(type(obj), obj.func, *parts.pop("args"), **parts.pop("keywords"))
    return state_of(type(obj)).write(new, parts)


def _holds_items(name: str, value: Any) -> bool:
    """Whether it is a standard container. One of the user's classes is an attribute like any."""
    cls = type(value)
    is_container = is_mutable_builtin(value) or issubclass(cls, Mapping | tuple)
    return is_container and cls.__module__ in ("builtins", "collections")


def _python_collection_handler(cls: type, label: str) -> Container:
    handler, state = by_attributes(cls, label, is_store=_holds_items), state_of(cls)
    is_mapping = issubclass(cls, Mapping)

    def join(obj: Any, parts: dict[Any, Any]) -> Any:
        before = state.read(obj)
        for key, part in parts.items():
            if part is before.get(key, _MISSING):  # it may hold or index the items
                parts[key] = unshared(part)
        return handler.join(obj, parts)

    def split(obj: Any) -> Parts:
        values = state.read(obj)
        first = next(iter(obj), None) if is_mapping else None
        if first in values and obj[first] is values[first]:
            return values  # its attributes are its items
        return handler.split(obj)

    return dataclasses.replace(handler, split=split, join=join)


def _attrs_handler(cls: type) -> Container:
    handler = by_attributes(cls, "attrs class")

    def join(obj: Any, parts: dict[Any, Any]) -> Any:
        if "_attrs_cached_hash" in parts:  # it is that of the old tensors
            parts["_attrs_cached_hash"] = None
        return handler.join(obj, parts)

    return dataclasses.replace(handler, join=join)


def _dict_handler(cls: type) -> Container:
    base: Any = OrderedDict if issubclass(cls, OrderedDict) else dict
    has_factory = issubclass(cls, defaultdict)

    def join(obj: Any, parts: dict[Any, Any]) -> Any:
        new = base.__new__(cls)
        if base is dict:
            dict.update(new, parts)
        else:
            for key, part in parts.items():
                base.__setitem__(new, key, part)
        if has_factory:
            defaultdict.__init__(new, obj.default_factory)
        return new

    return Container("mapping", lambda obj: dict(base.items(obj)), join, by_attribute=False)


def _chain_map_handler(cls: type) -> Container:
    handler = by_attributes(cls, "mapping", is_store=_holds_items)

    def join(obj: Any, parts: dict[Any, Any]) -> Any:
        new = handler.join(obj, parts)
        new.maps[0] = unshared(new.maps[0])  # every write goes there, tensors in it or not
        return new

    return dataclasses.replace(handler, join=join)


def _tuple_handler(cls: Any) -> Container:
    # A struct sequence, such as the result of `torch.max`, allows only its own constructor.
    is_struct = hasattr(cls, "n_sequence_fields")
    make: Callable[..., Any] = cls.__new__ if is_struct else tuple.__new__
    fields = getattr(cls, "__match_args__" if is_struct else "_fields", None)
    if not isinstance(fields, tuple) or (is_struct and len(fields) != cls.n_sequence_fields):
        return Container("sequence", list, lambda obj, parts: make(cls, parts), by_attribute=False)
    return Container(
        "named tuple",
        lambda obj: dict(zip(fields, tuple.__iter__(obj), strict=True)),
        lambda obj, parts: make(cls, list(parts.values())),
    )


def _collection_handler(cls: type) -> Container:
    base: Any = next(b for b in (list, deque, set, frozenset) if issubclass(cls, b))

    def join(obj: Any, parts: list[Any]) -> Any:
        if base is frozenset:
            return base.__new__(cls, parts)
        new = base.__new__(cls)
        base.__init__(new, *((parts, obj.maxlen) if base is deque else (parts,)))
        return new

    label = "sequence" if base in (list, deque) else "set"
    return Container(label, lambda obj: list(base.__iter__(obj)), join, by_attribute=False)


def with_attributes(cls: type, items: Container) -> Container:
    """Extend a built-in container's handler to the attributes that a subclass adds."""
    state = state_of(cls)
    if not state:
        return items
    is_dict = issubclass(cls, dict)

    def mirrors_item(obj: Any, name: str, value: Any) -> bool:
        return is_dict and dict.get(obj, name, _MISSING) is value

    def split(obj: Any) -> Parts:
        parts = items.split(obj)
        own = {
            name: value
            for name, value in state.read(obj).items()
            if not mirrors_item(obj, name, value)
        }
        if own:
            parts = parts if isinstance(parts, dict) else _Indexed(enumerate(parts))
            parts[_ATTRIBUTES] = own
        return parts

    def join(obj: Any, parts: Any) -> Any:
        own = parts.pop(_ATTRIBUTES, {}) if isinstance(parts, dict) else {}
        values = state.read(obj)
        if is_dict and hasattr(cls, "__copy__") and MethodType in map(type, values.values()):
            # It keeps bound methods of its own helpers, which only the class can copy.
            new = copy.copy(obj)
            dict.update(new, parts)
            return state.write(new, {k: v for k, v in own.items() if v is not values[k]})
        new = items.join(obj, list(parts.values()) if type(parts) is _Indexed else parts)
        if is_dict and state.has_dict and object.__getattribute__(obj, "__dict__") is obj:
            object.__setattr__(new, "__dict__", new)
            return new
        for name, value in values.items():
            if name in own:  # it may index the items, so the copy needs one of its own
                values[name] = unshared(value) if own[name] is value else own[name]
            elif mirrors_item(obj, name, value):
                values[name] = parts[name]
        return state.write(new, values)

    return dataclasses.replace(items, split=split, join=join)


class _Indexed(dict[Any, Any]):
    """A sequence's items, held by index so that its attributes fit beside them."""


def _pytree_handler(cls: type) -> Container:
    node, state = PYTREE_NODES[cls], state_of(cls)

    def split(obj: Any) -> Parts:
        if node.flatten_with_keys_fn is None:
            return list(node.flatten_fn(obj)[0])
        children = node.flatten_with_keys_fn(obj)[0]
        named = {getattr(k, "name", getattr(k, "key", i)): v for i, (k, v) in enumerate(children)}
        return named if len(named) == len(children) else [child for _, child in children]

    def join(obj: Any, parts: Parts) -> Any:
        children = list(parts.values()) if isinstance(parts, dict) else parts
        new = node.unflatten_fn(children, node.flatten_fn(obj)[1])
        if type(new) is not cls:
            return new
        # The constructor has just reset whatever the class does not flatten.
        rebuilt = {
            name: value
            for name, value in state.read(new).items()
            if any(value is child for child in children) or holds_tensors([value])
        }
        return state.write(new, state.read(obj) | rebuilt)

    return Container("pytree node", split, join)
