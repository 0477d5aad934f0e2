"""Tells the user of tensors that an operation passes over."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple
from weakref import WeakSet

from .attributes import state_of
from .diagnostics import warn_caller
from .handlers import OPAQUE, Operation
from .registry import REGISTRY
from .search import SEARCH_BUDGET, find_tensors

_warned: defaultdict[Operation, WeakSet[type]] = defaultdict(WeakSet)
_searched_in_full: WeakSet[type] = WeakSet()


class Hidden(NamedTuple):
    holder: type
    path: str


def path_to_hidden_tensor(obj: Any, operation: Operation, plain: set[type]) -> str | None:
    """Where in `obj` a tensor is, unless its class has been reported already."""
    cls = type(obj)
    if cls in _warned[operation] or plain.issuperset(map(type, state_of(cls).read(obj).values())):
        return None
    # An object may refer to a whole dataset, which is too much to search on every batch.
    budget = SEARCH_BUDGET if cls in _searched_in_full else None
    for path, _ in find_tensors(obj, budget):
        _warned[operation].add(cls)
        return path
    _searched_in_full.add(cls)
    return None


def warn_of_hidden(found: list[Hidden], operation: Operation) -> None:
    who = "pinproto" if operation in ("open", "map") else f"pinproto.{operation}"
    warn_caller(
        "\n".join(
            f"{path} is a tensor inside a {cls.__qualname__}, which {who} passes through "
            f"unchanged. {advice_for(cls)}"
            for cls, path in found
        )
    )


def advice_for(cls: type) -> str:
    """The fix for a class whose tensors are out of reach."""
    name = cls.__name__
    if REGISTRY.handler(cls, "to") is OPAQUE:
        return f"To reach the tensors in {name}, call pinproto.register({name})."
    # Registering it would also replace the way it moves, which works.
    return f"To pin the tensors in {name}, give it a pin_memory(self, device=None) method."
