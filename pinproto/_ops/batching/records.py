"""One view of every container: a dict of its fields, and a way to make another like it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import repeat
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from ..._tree.attributes import state_of
from ..._tree.handlers import Container, Inner, Layout
from ..._tree.parts import BUILT_INS
from ..._tree.registry import REGISTRY
from .values import holds_tensors


@dataclass(frozen=True, slots=True)
class Metadata:
    """The key of an attribute on a tensor or a collection. With no policy, it is shared."""

    name: str


class Record:
    """A container whose parts are its fields. Stores are fields too, under `Inner` keys."""

    def __init__(self, cls: type, handler: Container) -> None:
        self.cls = cls
        self.handler = handler
        self.is_collection = issubclass(cls, Mapping | Sequence)
        self.is_named_tuple = issubclass(cls, tuple) and handler.by_attribute is True
        self.is_sequence = handler.by_attribute is False and not issubclass(cls, Mapping)
        self.by_attribute = handler.by_attribute is not False and not issubclass(cls, Mapping)
        # A class that declares its fields keeps the place of a sibling that a sample lacks.
        self.declares_fields = not issubclass(cls, Mapping | SimpleNamespace)
        self.may_hide_state = handler.by_attribute is None or handler.label == "pytree node"
        self._is_its_dict = type(self) is Record and handler.label == "dataclass"
        self._is_its_dict &= not state_of(cls).slots and state_of(cls).has_dict

    def split(self, obj: Any) -> dict[Any, Any]:
        parts = self.handler.split(obj)
        return parts if isinstance(parts, dict) else dict(enumerate(parts))

    def split_all(self, objects: Sequence[Any]) -> list[dict[Any, Any]]:
        """For reading only. A plain class's `__dict__` serves as it is, with no call per object."""
        if self._is_its_dict:
            return list(map(object.__getattribute__, objects, repeat("__dict__")))
        return list(map(self.split, objects))

    def join(self, like: Any, fields: dict[Any, Any]) -> Any:
        if self.handler.label == "pytree node" and isinstance(self.handler.split(like), list):
            return self.handler.join(like, list(fields.values()))
        return self.handler.join(like, fields)

    def unexposed(self, new: Any, fields: dict[Any, Any]) -> dict[str, Any]:
        """The attributes of `new` that are not among the `fields` that it was made from."""
        exposed = set(map(id, fields.values()))
        values = state_of(type(new)).read(new)
        return {name: value for name, value in values.items() if id(value) not in exposed}


class _Model(Record):
    """A pydantic model, whose set of the fields that were given is not data."""

    def split(self, obj: Any) -> dict[Any, Any]:
        parts = super().split(obj).items()
        return {k: part for k, part in parts if not (type(k) is Inner and isinstance(part, set))}


class _Labelled(Record):
    """A tensor with a class or attributes."""

    def split(self, obj: Any) -> dict[Any, Any]:
        parts = super().split(obj).items()
        return {key if type(key) is Inner else Metadata(key): part for key, part in parts}

    def join(self, like: Any, fields: dict[Any, Any]) -> Any:
        parts = {k.name if type(k) is Metadata else k: part for k, part in fields.items()}
        return self.handler.join(like, parts)


class _BuiltInCollection(Record):
    """A dict, list, tuple or deque, or a subclass, which may add attributes."""

    def split(self, obj: Any) -> dict[Any, Any]:
        fields = dict(super().split(obj))
        if (store := _attribute_store(fields)) is not None:
            fields.update(_keyed_attributes(fields.pop(store)))
        return fields

    def join(self, like: Any, fields: dict[Any, Any]) -> Any:
        items, attributes = _items_and_attributes(fields)
        if not attributes:
            return self.handler.join(like, list(items.values()) if self.is_sequence else items)
        parts: Any = self.handler.split(like)
        store = _attribute_store(parts)
        parts.clear()
        parts.update({**items, store: attributes})
        return self.handler.join(like, parts)


class _PythonCollection(Record):
    """A mapping or sequence written in Python. Only its interface tells how it keeps its items."""

    def split(self, obj: Any) -> dict[Any, Any]:
        parts = super().split(obj)
        attributes = {key: part for key, part in parts.items() if type(key) is not Inner}
        if len(attributes) == len(parts):
            return parts
        items = dict(obj) if isinstance(obj, Mapping) else dict(enumerate(obj))
        return items | _keyed_attributes(attributes)

    def join(self, like: Any, fields: dict[Any, Any]) -> Any:
        parts = Record.split(self, like)
        stores = [key for key in parts if type(key) is Inner]
        if not stores:
            return self.handler.join(like, fields)
        items, attributes = _items_and_attributes(fields)
        contents = items if isinstance(like, Mapping) else list(items.values())
        if len(stores) == 1 and _is_store_of(parts[stores[0]], like):
            store = type(parts[stores[0]])(contents)
            return self.handler.join(like, {stores[0]: store, **attributes})
        if not isinstance(like, MutableMapping | MutableSequence):
            return state_of(self.cls).write(self.cls(contents), attributes)
        new = self.handler.join(like, parts | attributes)  # a copy with stores of its own
        for key in like.keys() - items.keys() if isinstance(like, Mapping) else ():
            del new[key]
        for key, item in items.items():
            new[key] = item
        return new


def _is_store_of(store: Any, collection: Any) -> bool:
    if isinstance(collection, Mapping):
        return type(store) is dict and list(store) == list(collection)
    return type(store) in (list, tuple) and len(store) == len(collection)


@dataclass(frozen=True, slots=True)
class Attribute:
    """The key of a collection's attribute that holds tensors, and so is batched like an item."""

    name: str


def _keyed_attributes(attributes: dict[str, Any]) -> dict[Any, Any]:
    return {(Attribute if holds_tensors(v) else Metadata)(k): v for k, v in attributes.items()}


def _items_and_attributes(fields: dict[Any, Any]) -> tuple[dict[Any, Any], dict[str, Any]]:
    attributes = {k.name: v for k, v in fields.items() if type(k) in (Metadata, Attribute)}
    if not attributes:
        return fields, attributes
    return {k: v for k, v in fields.items() if type(k) not in (Metadata, Attribute)}, attributes


def _attribute_store(parts: dict[Any, Any]) -> Inner | None:
    last = next(reversed(parts), None)
    return last if type(last) is Inner and last.holds_attributes else None


def record_of(cls: type) -> Record | None:
    """None for a class that pinproto does not open. A `partial` is a value, not a structure."""
    handler = BUILT_INS.get(cls) or REGISTRY.handler(cls, "open")
    record = _record(cls, handler) if type(handler) is Container else None
    return None if issubclass(cls, partial) else record


def _new_record(cls: type, handler: Container) -> Record:
    if issubclass(cls, Tensor):
        return _Labelled(cls, handler)
    if handler.by_attribute is None:  # its author wrote `split`
        return Record(cls, handler)
    if issubclass(cls, dict | tuple) or (handler.by_attribute is False):
        return _BuiltInCollection(cls, handler)
    if issubclass(cls, Mapping | Sequence):
        record = _PythonCollection(cls, handler)
        record.by_attribute, record.is_sequence = False, issubclass(cls, Sequence)
        return record
    return (_Model if handler.label == "pydantic model" else Record)(cls, handler)


_record: Callable[[type, Container], Record] = lru_cache(maxsize=1024)(_new_record)
DICT_RECORD = _record(dict, BUILT_INS[dict])


def has_inner_pieces(fields: dict[Any, Any]) -> bool:
    """Whether some parts are pieces that only make sense together, such as values and offsets."""
    return any((type(k) is Inner and k.text) or type(v) is Layout for k, v in fields.items())
