"""Paths, and the errors and warnings that carry them."""

from __future__ import annotations

import sys
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, TypeAlias
from weakref import WeakSet

import torch

from .attributes import state_of
from .methods import Operation
from .registry import rule_for
from .rule import OPAQUE, Inner, Parts
from .search import SEARCH_BUDGET, find_tensors, path_step

Step: TypeAlias = tuple[Any, bool]  # a key, and whether it names an attribute

MAX_DEPTH = 100
_warned: defaultdict[str, WeakSet[type]] = defaultdict(WeakSet)


def render(trail: Iterable[Step]) -> str:
    return "batch" + "".join(render_step(*step) for step in trail)


def render_step(key: Any, by_attribute: bool) -> str:
    return key.text if isinstance(key, Inner) else path_step(key, by_attribute)


def add_path(error: BaseException, trail: list[Step]) -> None:
    error.add_note(f"at {render(trail)}")


def trail_to(root: list[Any], home: Parts, key: Any, by_attribute: set[int]) -> list[Step]:
    """The steps from the batch in `root` to `home[key]`, through nested dicts and lists."""
    queue: deque[tuple[Any, list[Step], bool]] = deque([(root, [], False)])
    seen = set()
    while queue:
        parts, trail, attributes = queue.popleft()
        attributes = attributes or id(parts) in by_attribute
        if parts is home:
            return [*trail, (key, attributes)][1:]
        for name, part in dict.items(parts) if isinstance(parts, dict) else enumerate(parts):
            if issubclass(type(part), dict | list) and id(part) not in seen:
                seen.add(id(part))
                holds_attributes = isinstance(name, Inner) and name.holds_attributes
                queue.append((part, [*trail, (name, attributes)], holds_attributes))
    return []


def nesting_error(trail: list[Step], batch: Any, parts_of: Callable[[Any], Any]) -> ValueError:
    """Tell a cycle from mere depth by following `trail` through the original objects."""
    passed = [batch]
    for length, (key, _) in enumerate(trail, 1):
        obj = parts_of(passed[-1])[key]
        for start, earlier in enumerate(passed):
            if obj is earlier:
                inner, outer = render(trail[:length]), render(trail[:start])
                return ValueError(f"the batch has a cycle: {inner} refers back to {outer}")
        passed.append(obj)
    return ValueError(f"the batch is nested past {MAX_DEPTH} levels, at {render(trail)}")


def warn_if_hiding(
    obj: Any, operation: Operation, plain: set[type], trail: Callable[[], list[Step]]
) -> None:
    cls = type(obj)
    if cls in _warned[operation] or plain.issuperset(map(type, state_of(cls).read(obj).values())):
        return
    for inner_path, _ in find_tensors(obj, SEARCH_BUDGET):
        _warned[operation].add(cls)
        return warn_caller(
            f"{render(trail())}{inner_path} is a tensor inside a {cls.__qualname__}, which "
            f"pinproto.{operation} passes through unchanged. " + advice_for(cls)
        )


def advice_for(cls: type) -> str:
    """The fix for a class whose tensors are out of reach."""
    name = cls.__name__
    if rule_for(cls, "to") is OPAQUE:
        return f"To reach the tensors in {name}, call pinproto.register({name})."
    # Registering it would also replace the way it moves, which works.
    return f"To pin the tensors in {name}, give it a pin_memory(self, device=None) method."


def warn_if_not_cast(moved: Any, device: torch.device, dtype: Any) -> None:
    cls = type(moved)
    if cls not in _warned["dtype"] and any(
        tensor.device == device and tensor.is_floating_point() and tensor.dtype != dtype
        for _, tensor in find_tensors([moved], SEARCH_BUDGET)
    ):
        _warned["dtype"].add(cls)
        warn_caller(
            f"pinproto could not cast a {cls.__qualname__} to {dtype}, because its own `to` has no "
            "`dtype` parameter. Add one, or cast it yourself."
        )


def warn_caller(message: str) -> None:
    """Warn at the first frame outside this package."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("pinproto."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)
