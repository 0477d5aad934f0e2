"""Copies of a batch that protect it from its source, or its source from an in-place `to`."""

from __future__ import annotations

import array
import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .attributes import by_attributes
from .handlers import OPAQUE, Container, Handler, Parts
from .lookup import handler_of
from .parts import BUILT_INS, LONG, items_of
from .registry import REGISTRY
from .search import ARRAY, SCALARS, find_tensors, objects_in_array, search
from .selectors import NO_FIELDS, Scope
from .tangles import MAX_DEPTH


class _CycleError(Exception):
    pass


class _Copier:
    """Rebuilds every container, whether or not it holds a tensor. What was shared stays shared."""

    shares_tensors = False  # whether `leaf` returns a tensor that will move as it is

    def __init__(self) -> None:
        self._done: dict[Any, tuple[Any, Any]] = {}  # keeps each original alive, for its id
        self._open: set[int] = set()

    def copy(self, value: Any, key: Any, scope: Scope | None) -> Any:
        """`scope` is None inside a field that is held back."""
        cls = type(value)
        if cls in SCALARS:
            return value
        if cls is list and len(value) > LONG and SCALARS.issuperset(map(type, value)):
            return value.copy()
        if (done := self._done.get((id(value), scope))) is not None:
            return done[1]
        handler = BUILT_INS.get(cls) or self.handler(value, key)
        if type(handler) is not Container:
            new = self.leaf(value, scope)
        elif id(value) in self._open or len(self._open) > MAX_DEPTH:
            return self.back_reference(value)
        else:
            new = handler.join(value, self._copied_parts(value, handler, scope))
        self._done[id(value), scope] = value, new
        return new

    def _copied_parts(self, value: Any, handler: Container, scope: Scope | None) -> Parts:
        parts = handler.split(value)
        if scope is not None and type(value) not in BUILT_INS:
            fields = REGISTRY.hooks(type(value)).fields
            scope = scope if fields is NO_FIELDS else scope.extended(fields)
        shares_tensors = self.shares_tensors and scope is NO_FIELDS
        self._open.add(id(value))
        for key, part in items_of(parts):
            cls = type(part)
            if cls in SCALARS or (shares_tensors and cls is Tensor and not part.__dict__):
                continue
            inside = scope
            if scope:
                field = scope.field(key, type(parts) is not dict)
                inside = None if field.policies and field.stays() else field.scope
            parts[key] = self.copy(part, key, inside)
        self._open.remove(id(value))
        return parts

    def handler(self, value: Any, key: Any) -> Handler:
        return handler_of(value, "open", key)

    def leaf(self, value: Any, scope: Scope | None) -> Any:
        raise NotImplementedError

    def back_reference(self, value: Any) -> Any:
        raise NotImplementedError


class _Snapshot(_Copier):
    shares_tensors = True

    def __init__(self, copy_tensor: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._copy_tensor = copy_tensor
        self.shares_objects = False

    def leaf(self, value: Any, scope: Scope | None) -> Any:
        cls = type(value)
        if issubclass(cls, Tensor):
            return self._copy_tensor(value) if scope is None else value
        if not issubclass(cls, (bytearray, array.array, ARRAY)):
            self.shares_objects |= cls is memoryview or handler_of(value, "open") is OPAQUE
            return value
        self.shares_objects |= not SCALARS.issuperset(map(type, objects_in_array(value)))
        is_read_only_file = getattr(value, "mode", None) == "r"  # a `numpy.memmap`
        return value if is_read_only_file else copy.copy(value)

    def back_reference(self, value: Any) -> Any:
        self.shares_objects = True
        return value


class _Private(_Copier):
    def handler(self, value: Any, key: Any) -> Handler:
        if issubclass(type(value), torch.nn.Parameter):
            return OPAQUE
        handler = super().handler(value, key)
        if handler is OPAQUE and (not self._open or search(value).tensors):
            return by_attributes(type(value), "attributes")
        return handler

    def leaf(self, value: Any, scope: Scope | None) -> Any:
        return _alias(value) if issubclass(type(value), Tensor) else value

    def back_reference(self, value: Any) -> Any:
        raise _CycleError


class Snapshot(NamedTuple):
    batch: Any
    shares_objects: bool  # whether it holds one of the original's that could still change


def snapshot(batch: Any, scope: Scope | None, copy_tensor: Callable[[Tensor], Tensor]) -> Snapshot:
    """A batch that shares with `batch` only the tensors that will move, and what no handler opens.

    Containers and NumPy arrays are copied. Tensors that `scope` holds back go to `copy_tensor`.
    """
    copier = _Snapshot(copy_tensor)
    return Snapshot(copier.copy(batch, None, scope or NO_FIELDS), copier.shares_objects)


def private_copy(obj: Any) -> Any:
    """A copy whose containers and tensors can be reassigned. Its tensors share their memory."""
    try:
        return _Private().copy(obj, None, NO_FIELDS)
    except _CycleError:
        return copy.deepcopy(obj, {id(t): _alias(t) for _, t in find_tensors(obj)})


def _alias(tensor: Tensor) -> Tensor:
    """Another tensor object, since a `to` may assign to `.data`, as a module's does."""
    if type(tensor) is torch.nn.Parameter:
        return torch.nn.Parameter(tensor.detach(), tensor.requires_grad)
    return tensor.clone() if tensor.requires_grad else tensor.detach()
