"""Tells the user of tensors that an operation passes over."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from torch import Tensor

from .diagnostics import warn_caller
from .handlers import OPAQUE, Operation
from .registry import REGISTRY
from .search import ARRAY, MOST_OBJECTS, find_tensors, search

_hide_tensors: defaultdict[Operation, WeakSet[type]] = defaultdict(WeakSet)
_not_searched: WeakSet[type] = WeakSet()


class Hidden:
    """Searches the objects of one batch that no handler opens. Each class is reported once."""

    def __init__(self, operation: Operation) -> None:
        self._operation = operation
        self._empty: dict[int, Any] = {}
        self._lines: list[str] = []

    def check(self, obj: Any, path: Callable[[], str]) -> None:
        cls, reported = type(obj), _hide_tensors[self._operation]
        if cls in reported:
            return
        tensors, is_all = search(obj, self._empty)
        if not tensors and (is_all or cls in _not_searched):
            return
        if first := next(find_tensors(obj), None):
            reported.add(cls)
            who = "" if self._operation in ("open", "map") else f".{self._operation}"
            self._lines.append(
                f"{path()}{first[0]} is a tensor inside a {cls.__qualname__}, which "
                f"pinproto{who} passes through unchanged. {advice_for(cls)}"
            )
        else:
            self._give_up_on(cls, path())

    def tensors_in(self, obj: Any, path: Callable[[], str]) -> list[Tensor]:
        """For `record_stream`, which needs no rebuild, and so can reach them."""
        cls = type(obj)
        if REGISTRY.handler(cls, "to") is not OPAQUE:  # they may have been moved, however deep
            return [tensor for _, tensor in find_tensors(obj)]
        tensors, is_all = search(obj, self._empty)
        if not is_all and cls not in _not_searched:
            self._give_up_on(cls, path())
        return tensors

    def warn(self) -> None:
        if self._lines:
            warn_caller("\n".join(self._lines))

    def _give_up_on(self, cls: type, path: str) -> None:
        _not_searched.add(cls)
        self._lines.append(
            f"{path} is a {cls.__qualname__} that refers to over {MOST_OBJECTS:,} objects, so "
            "pinproto will not search it for tensors on every batch. If it never holds one, pass "
            f"its name in `skip`. {advice_for(cls)}"
        )


def advice_for(cls: type) -> str:
    """The fix for a class whose tensors are out of reach."""
    name = cls.__name__
    if issubclass(cls, ARRAY):
        return "NumPy arrays stay on the host, so keep tensors in a list."
    if REGISTRY.handler(cls, "to") is OPAQUE:
        return f"To reach the tensors in {name}, call pinproto.register({name})."
    # Registering it would also replace the way it moves, which works.
    return f"To pin the tensors in {name}, give it a pin_memory(self, device=None) method."
