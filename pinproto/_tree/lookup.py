"""What an operation makes of a value: its handler, and the parts that lead on from it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._compat.tensors import is_wrapper_subclass
from .._devices import CPU
from .handlers import DATA, OPAQUE, PLAIN, Container, Handler, Operation, OwnMethod
from .methods import Method
from .parts import BUILT_INS, items_of
from .paths import Step, render, step_into
from .registry import REGISTRY
from .search import holds_tensors, search
from .selectors import Scope
from .tangles import Edge, untangle
from .tensors import tensor_handler


def handler_of(value: Any, operation: Operation, key: Any = None) -> Handler:
    """The handler for `value`, which is under `key`. A bare tensor is a leaf, so it gets PLAIN."""
    cls = type(value)
    if key is DATA or (cls is Tensor and not value.__dict__):
        return PLAIN
    return BUILT_INS.get(cls) or REGISTRY.handler(cls, operation)


class Lookup:
    """For one walk, on one thread. `target` tells `Host` what to hold back."""

    __slots__ = ("_operation", "_running", "_target")

    def __init__(self, operation: Operation, target: torch.device | None) -> None:
        self._operation, self._target = operation, target
        self._running: dict[Method, set[int]] = {}

    def handler(self, value: Any, key: Any) -> Handler | None:
        """None for a tensor that is taken whole."""
        cls = type(value)
        if key is DATA:
            by_pieces = self._operation in ("pin_memory", "record_stream")
            return (
                tensor_handler(cls, self._operation)
                if by_pieces and is_wrapper_subclass(cls)
                else None
            )
        handler = BUILT_INS.get(cls) or REGISTRY.handler(cls, self._operation)
        if type(handler) is OwnMethod and self._is_running(handler.method, value):
            return handler.reentered
        return handler

    def untangle(self, batch: Any, scope: Scope) -> dict[int, Any]:
        """The containers that hold nothing to work on, by id. See `tangles.untangle`."""
        try:
            return untangle(batch, scope, self._edges)
        except ValueError:
            if self._operation != "pin_memory":
                raise
            # An object that only has `to` never agreed to be opened, and can do without pinning.
            return untangle(batch, scope, self._edges_unless_implied)

    def path_of(self, batch: Any, keys: Iterable[Any]) -> str:
        steps: list[Step] = []
        obj, reached_by = batch, None
        for step_key in keys:
            handler = self.handler(obj, reached_by)
            handler = handler.reentered if type(handler) is OwnMethod else handler
            if type(handler) is not Container:
                break
            steps.append(step_into(obj, handler, step_key, reached_by))
            try:
                obj, reached_by = handler.split(obj)[step_key], step_key
            except LookupError:  # its source has changed it since
                break
        return render(steps)

    def _is_running(self, method: Method, obj: Any) -> bool:
        if method not in self._running:
            self._running[method] = method.running_on()
        return id(obj) in self._running[method]

    def _edges(self, value: Any, reached_by: Any, scope: Scope) -> list[Edge] | bool:
        if type(value) is Tensor and not value.__dict__:
            return True
        handler = self.handler(value, reached_by)
        if type(handler) is OwnMethod:
            return not handler.method.needs_tensors or holds_tensors(value)
        if type(handler) is not Container:
            hides = handler is OPAQUE and bool(search(value).tensors)
            return handler is None or hides
        parts, plain = handler.split(value), REGISTRY.plain[self._operation]
        scope = scope.extended(handler.fields) if handler.fields else scope
        return [
            Edge(step_into(value, handler, key, reached_by), part, field.scope)
            for key, part in items_of(parts)
            if type(part) not in plain
            and not (field := scope.field(key, type(parts) is not dict)).stays(self._target == CPU)
        ]

    def _edges_unless_implied(self, value: Any, reached_by: Any, scope: Scope) -> list[Edge] | bool:
        handler = self.handler(value, reached_by)
        is_implied = type(handler) is Container and handler.implied
        return False if is_implied else self._edges(value, reached_by, scope)
