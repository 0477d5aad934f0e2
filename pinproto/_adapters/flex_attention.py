"""Flex attention's `BlockMask`, whose own `to` leaves the tensors of its `mask_mod` behind."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor

from .. import register
from ..extend import attributes, copy_with, unbatchable
from ..fields import KeepDtype


def register_types() -> None:
    # The blocks were worked out from the captured values as they are, so those are never cast.
    register(
        "torch.nn.attention.flex_attention.BlockMask",
        split=_split,
        join=_join,
        fields={("mask_mod",): KeepDtype()},
        collate=unbatchable,
        select=unbatchable,
        concat=unbatchable,
    )


def _split(mask: Any) -> dict[str, Any]:
    captured: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        captured.append(tensor)
        return tensor

    _Rewriter(note).rewrite(mask.mask_mod)
    return attributes(mask) | {"mask_mod": captured}


def _join(mask: Any, parts: dict[str, Any]) -> Any:
    captured = iter(parts["mask_mod"])
    mask_mod = _Rewriter(lambda _: next(captured)).rewrite(mask.mask_mod)
    return copy_with(mask, parts | {"mask_mod": mask_mod})


class _Rewriter:
    """Replaces the tensors that a callable can reach. What has none comes back as it is."""

    def __init__(self, replace: Callable[[Tensor], Tensor]) -> None:
        self._replace = replace
        self._done: dict[int, tuple[Any, Any]] = {}  # keeps each original alive, for its id
        self._names: set[str] = set()  # the globals and attributes that the code mentions

    def rewrite(self, value: Any) -> Any:
        if id(value) not in self._done:
            self._done[id(value)] = value, value  # for a function that refers to itself
            self._done[id(value)] = value, self._rewrite(value)
        return self._done[id(value)][1]

    def _rewrite(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._replace(value)
        # A model is moved in place by its owner, and the callable then sees that.
        if isinstance(value, type | ModuleType | torch.nn.Module):
            return value
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, MethodType):
            pieces = value.__func__, value.__self__
            return MethodType(*new) if (new := self._all(pieces)) else value
        if isinstance(value, partial):
            new = self._all((value.func, value.args, value.keywords))
            return partial(new[0], *new[1], **new[2]) if new else value
        if type(value) in (list, tuple):
            return type(value)(new) if (new := self._all(value)) else value
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return tuple.__new__(type(value), new) if (new := self._all(value)) else value
        if type(value) is dict:
            return value | changed if (changed := self._changed(value, value)) else value
        return self._object(value)

    def _object(self, value: Any) -> Any:
        state = attributes(value)
        if callable(value):
            names = list(state)
        else:  # it may be a whole dataset, so follow only what the code, or its methods, could read
            for base in type(value).__mro__:
                for name in self._names.intersection(vars(base)):
                    member = vars(base)[name]
                    if code := getattr(getattr(member, "fget", member), "__code__", None):
                        self._names.update(_names_in(code))
            names = [name for name in state if name in self._names]
        return copy_with(value, changed) if (changed := self._changed(state, names)) else value

    def _function(self, function: FunctionType) -> FunctionType:
        names = _names_in(function.__code__)
        self._names.update(names)
        cells = function.__closure__ or ()
        filled = {i: cell.cell_contents for i, cell in enumerate(cells) if cell != CellType()}
        new_cells = self._changed(filled, filled)
        namespace = function.__globals__
        new_globals = self._changed(
            namespace, [n for n in names if n in namespace and _is_local(namespace[n], namespace)]
        )
        defaults = self._all((function.__defaults__, function.__kwdefaults__))
        if not (new_cells or new_globals or defaults):
            return function
        new = FunctionType(
            function.__code__,
            namespace | new_globals if new_globals else namespace,
            function.__name__,
            closure=tuple(
                CellType(new_cells[i]) if i in new_cells else cell for i, cell in enumerate(cells)
            ),
        )
        new.__defaults__, new.__kwdefaults__ = defaults or (
            function.__defaults__,
            function.__kwdefaults__,
        )
        vars(new).update(vars(function))
        return new

    def _all(self, values: Iterable[Any]) -> list[Any] | None:
        """The values rewritten, or None if none changed."""
        old = dict(enumerate(values))
        return list((old | changed).values()) if (changed := self._changed(old, old)) else None

    def _changed(self, values: dict[Any, Any], keys: Iterable[Any]) -> dict[Any, Any]:
        return {key: new for key in keys if (new := self.rewrite(values[key])) is not values[key]}


def _is_local(value: Any, namespace: dict[str, Any]) -> bool:
    """False for a function that was imported from a library."""
    return not isinstance(value, FunctionType) or (
        value.__module__ == namespace.get("__name__") or value.__closure__ is not None
    )


def _names_in(code: CodeType) -> list[str]:
    inner = [name for c in code.co_consts if isinstance(c, CodeType) for name in _names_in(c)]
    return [*code.co_names, *inner]
