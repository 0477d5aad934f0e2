"""The one order that decides how an operation handles a type."""

from __future__ import annotations

import array
import pathlib
from collections import UserString
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._compat.pytree import PYTREE_NODES
from .._compat.tensors import is_wrapper_subclass
from .attributes import by_attributes, compiled_base, state_of
from .handlers import OPAQUE, PLAIN, Container, Handler, Layout, Operation, OwnMethod, RecordOnly
from .methods import read_method
from .registration import Hooks, Join, Registration, Split
from .search import ARRAY, NEVER_DATA
from .structures import structure_handler
from .tensors import as_users_see_it, labelled_tensor, tensor_handler

_HOLD_NO_TENSORS = (
    *(str, bytes, bytearray, memoryview, range, array.array, UserString),
    *(torch.Size, pathlib.PurePath, *NEVER_DATA),
)


class Dispatch:
    """Works out the handlers of one class from `registrations`, strongest first."""

    def __init__(self, cls: type, registrations: Sequence[Registration]) -> None:
        self.cls = cls
        self._by_base = {
            base: [entry for entry in registrations if entry.matches(base)] for base in cls.__mro__
        }

    def hooks(self) -> Hooks:
        found = [entry.hooks for entries in self._by_base.values() for entry in entries]
        fields = Hooks().fields
        for hooks in found:
            fields = fields.extended(hooks.fields) if hooks.fields else fields
        return Hooks(
            fields,
            collate=next((hooks.collate for hooks in found if hooks.collate), None),
            select=next((hooks.select for hooks in found if hooks.select), None),
            concat=next((hooks.concat for hooks in found if hooks.concat), None),
            size=next((hooks.size for hooks in found if hooks.size), None),
        )

    def handler(self, operation: Operation) -> Handler:
        cls = self.cls
        if issubclass(cls, type) or cls is Layout:
            return PLAIN
        if cls is RecordOnly:
            return by_attributes(cls, "cache") if operation == "record_stream" else PLAIN
        handler = self._own_method(operation) or self._by_parts(operation)
        if handler is OPAQUE and operation != "to" and self._can_open_for_its_to(operation):
            handler = replace(by_attributes(cls, "attributes"), implied=True)
        if operation == "map" and issubclass(cls, Tensor) and isinstance(handler, Container):
            return as_users_see_it(cls, handler)
        if operation == "to" and (fields := self.hooks().fields.about("moving")):
            if isinstance(handler, OwnMethod):
                return replace(handler, reentered=replace(handler.reentered, fields=fields))
            if isinstance(handler, Container):
                return replace(handler, fields=fields)
        return handler

    def _own_method(self, operation: Operation) -> OwnMethod | None:
        if operation == "open" or operation == "map":
            return None
        for base, entries in self._by_base.items():
            if base is Tensor or any(_outranks_methods(entry) for entry in entries):
                return None
            if operation in vars(base):  # even a non-method hides those of the bases
                method = read_method(self.cls, base, operation)
                if method is None:
                    return None
                parts = self._by_parts(operation)
                if not isinstance(parts, Container):
                    parts = by_attributes(self.cls, "attributes")
                return OwnMethod(f"{base.__name__}.{operation}()", method, parts)
        return None

    def _by_parts(self, operation: Operation) -> Handler:
        cls = self.cls
        entries = [entry for entries in self._by_base.values() for entry in entries]
        chosen = next((entry for entry in entries if entry.names_parts), None)
        if chosen is not None and chosen.split is not None and chosen.join is not None:
            return _checked_handler(cls, chosen.label, chosen.split, chosen.join)
        if issubclass(cls, Tensor):
            if chosen is None or is_wrapper_subclass(cls):
                return tensor_handler(cls, operation)
            return labelled_tensor(cls, chosen.label)
        if chosen is not None:
            structure = structure_handler(cls) if cls not in PYTREE_NODES else None
            return replace(structure or by_attributes(cls, chosen.label), label=chosen.label)
        if issubclass(cls, _HOLD_NO_TENSORS):
            return PLAIN
        if structure := structure_handler(cls):
            return structure
        if not state_of(cls):
            return OPAQUE if issubclass(cls, ARRAY) else PLAIN  # an array may hold objects
        return by_attributes(cls, entries[0].label) if entries else OPAQUE

    def _can_open_for_its_to(self, operation: Operation) -> bool:
        if operation == "record_stream" or compiled_base(self.cls) is not object:
            return False
        # A pinned parameter is no longer a parameter, and a module could not use it.
        if operation == "pin_memory" and issubclass(self.cls, torch.nn.Module):
            return False
        return self._own_method("to") is not None


def _outranks_methods(entry: Registration) -> bool:
    return entry.names_parts or bool(entry.hooks.fields.about("moving"))


def _checked_handler(cls: type, label: str, split: Split, join: Join) -> Container:
    def checked_split(obj: Any) -> dict[Any, Any]:
        parts = split(obj)
        if type(parts) is dict:
            return parts.copy()
        if not isinstance(parts, Mapping):
            raise TypeError(
                f"the split registered for {cls.__name__} must return a mapping "
                f"from names to parts, not {type(parts).__name__}"
            )
        return {**parts}

    def checked_join(obj: Any, parts: dict[Any, Any]) -> Any:
        new = join(obj, parts)
        if new is None:
            raise TypeError(f"the join registered for {cls.__name__} returned None")
        return new

    return Container(label, checked_split, checked_join, None, issubclass(cls, Tensor))
