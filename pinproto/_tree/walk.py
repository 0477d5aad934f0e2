"""The one walk: from a batch to its leaves, and back."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import chain
from operator import is_, setitem
from typing import Any

import torch
from torch import Tensor

from .diagnostics import MAX_DEPTH, Step, add_path, nesting_error, trail_to, warn_if_hiding
from .methods import Method, Operation
from .registry import plain_types, rule_for, rules
from .rule import DATA, OPAQUE, Container, OwnMethod, Parts
from .search import SEARCH_BUDGET, find_tensors

LONG = 8  # past this length, look for plain values in C before looping in Python
_ROWS = frozenset({list, tuple})
_TUPLE = Container("sequence", list, lambda obj, parts: tuple(parts), by_attribute=False)


class Walk:
    """A batch taken apart.

    The walk copies each container into a plain dict or list, its *parts*, and notes every leaf
    with its *home*: the parts that hold it. `rebuild` puts new leaves in those homes, then joins
    the containers that are not plain dicts or lists, innermost first. The input is only read.
    """

    __slots__ = (
        *("batch", "operation", "there", "skip", "warn"),
        *("root", "leaves", "objects", "joins", "_running"),
    )

    def __init__(
        self,
        batch: Any,
        operation: Operation,
        there: torch.device | None = None,
        skip: frozenset[Hashable] | None = None,
        warn: bool = True,
    ) -> None:
        """Tensors on the device `there`, and parts named in `skip`, are left where they are."""
        self.batch = batch
        self.operation = operation
        self.there = there
        self.skip = skip
        self.warn = warn
        # Tensor, home, key, tensor, home, key...: flat, so that slices take it apart in C.
        self.leaves: list[Any] = []
        # (method, home, key) for each object that has its own method.
        self.objects: list[tuple[Method, Any, Any]] = []
        # (rule, object, parts, home, key, a tensor's parts as they were), outermost first.
        self.joins: list[tuple[Container, Any, Any, Any, Any, tuple[Any, ...]]] = []
        self._running: dict[Method, set[int]] | None = None
        self.root = root = [batch]
        self._visit(root, ((0, batch),), plain_types[operation], 0)

    @property
    def tensors(self) -> list[Tensor]:
        return self.leaves[::3]

    def call_methods(self, call: Callable[[Method, Any], Any]) -> None:
        """Replace each object that has its own method with `call(method, object)`."""
        for method, home, key in self.objects:
            try:
                home[key] = call(method, home[key])
            except Exception as error:
                add_path(error, self._trail(home, key))
                raise

    def rebuild(self, new: Sequence[Tensor] = (), keep_repeats: bool = False) -> Any:
        """The batch with `new` in place of `tensors`. Call it once."""
        if new:
            deque(map(setitem, self.leaves[1::3], self.leaves[2::3], new), 0)
        if self.joins:
            self._join(keep_repeats)
        return self.root[0]

    def blame(self, error: BaseException, tensor: Tensor) -> None:
        """Add the path of one of `tensors` to `error`."""
        for at in range(0, len(self.leaves), 3):
            if self.leaves[at] is tensor:
                return add_path(error, self._trail(*self.leaves[at + 1 : at + 3]))

    def _visit(self, home: Any, items: Iterable[Any], plain: set[type], depth: int) -> bool:
        """Walk the items of `home`. Return whether they hold anything to move."""
        if depth > MAX_DEPTH:
            raise nesting_error(self._trail(home, None)[:-1], self.batch, self._parts_of)
        if self.skip and type(home) is dict:
            items = _without(items, self.skip)
        found = False
        for key, value in items:
            cls = type(value)
            if cls is Tensor and not value.__dict__:
                found = True
                if value.device != self.there:
                    self.leaves += (value, home, key)
                continue
            if cls in plain:
                continue
            if cls is dict:
                if len(value) > LONG and plain.issuperset(map(type, value.values())):
                    continue
                home[key] = parts = value.copy()
                holds = self._visit(parts, value.items(), plain, depth + 1)
            elif cls is list or cls is tuple:
                if len(value) > LONG and is_plain(value, plain):
                    continue
                home[key] = parts = list(value)
                if cls is tuple:
                    self.joins.append((_TUPLE, value, parts, home, key, ()))
                holds = self._visit(parts, enumerate(value), plain, depth + 1)
                if cls is tuple and not holds:
                    self.joins.pop()
            else:
                holds = self._visit_by_rule(value, home, key, plain, depth)
            if holds:
                found = True
            else:
                home[key] = value
        return found

    def _visit_by_rule(self, value: Any, home: Any, key: Any, plain: set[type], depth: int) -> bool:
        leaves, joins = self.leaves, self.joins
        if key is DATA:
            leaves += (value, home, key)
            return True
        try:
            rule = rules[self.operation].get(type(value), OPAQUE)
            if rule is OPAQUE:
                rule = rule_for(type(value), self.operation)
            if type(rule) is OwnMethod:
                if not self._is_running(rule.method, value):
                    self.objects.append((rule.method, home, key))
                    return True
                rule = rule.reentered
            if type(rule) is not Container:
                return rule is OPAQUE and self._pass_over(value, home, key, plain)
            home[key] = parts = rule.split(value)
        except Exception as error:
            add_path(error, self._trail(home, key))
            raise
        mark = len(joins)
        if not isinstance(parts, dict):
            joins.append((rule, value, parts, home, key, ()))
            holds = not is_plain(parts, plain) and self._visit(
                parts, enumerate(parts), plain, depth + 1
            )
        elif rule.is_tensor:
            joins.append((rule, value, parts, home, key, tuple(parts.values())))
            pending = len(leaves) + len(self.objects)
            holds = self._visit(parts, parts.items(), plain, depth + 1)
            if pending == len(leaves) + len(self.objects):
                del joins[mark:]
                home[key] = value
        else:
            joins.append((rule, value, parts, home, key, ()))
            holds = self._visit(parts, parts.items(), plain, depth + 1)
        if not holds:
            del joins[mark:]
        return holds

    def _pass_over(self, value: Any, home: Any, key: Any, plain: set[type]) -> bool:
        if self.operation == "record_stream":  # needs no rebuild, so hidden tensors are in reach
            for _, tensor in find_tensors(value, SEARCH_BUDGET):
                self.leaves += (tensor, home, key)
        elif self.warn:
            warn_if_hiding(value, self.operation, plain, lambda: self._trail(home, key))
        return False

    def _is_running(self, method: Method, obj: Any) -> bool:
        if self._running is None:
            self._running = {}
        if method not in self._running:
            self._running[method] = method.running_on()
        return id(obj) in self._running[method]

    def _join(self, keep_repeats: bool) -> None:
        joined: dict[int, Any] = {}
        for rule, obj, parts, home, key, before in reversed(self.joins):
            if before and all(map(is_, before, parts.values())):
                home[key] = obj
                continue
            try:
                new = rule.join(obj, parts)
            except Exception as error:
                add_path(error, self._trail(home, key))
                raise
            home[key] = joined.setdefault(id(obj), new) if keep_repeats and before else new

    def _trail(self, home: Parts, key: Any) -> list[Step]:
        # Paths are worked out only when needed, so that the walk pays nothing for them.
        by_attribute = {id(join[2]) for join in self.joins if join[0].by_attribute}
        return trail_to(self.root, home, key, by_attribute)

    def _parts_of(self, obj: Any) -> Any:
        rule = rule_for(type(obj), self.operation)
        rule = rule.reentered if isinstance(rule, OwnMethod) else rule
        return rule.split(obj) if isinstance(rule, Container) else obj


def is_plain(items: Sequence[Any], plain: set[type]) -> bool:
    """Whether these are all plain values, or all rows of them."""
    if plain.issuperset(map(type, items)):
        return True
    return _ROWS.issuperset(map(type, items)) and plain.issuperset(
        map(type, chain.from_iterable(items))
    )


def _without(items: Iterable[tuple[Any, Any]], keys: frozenset[Hashable]) -> list[tuple[Any, Any]]:
    return [item for item in items if item[0] not in keys]
