"""Paths such as `batch["targets"][3].boxes`."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from .attributes import state_of
from .handlers import Container, Inner


class Step(NamedTuple):
    key: Any
    by_attribute: bool = False

    def __str__(self) -> str:
        return self.key.text if type(self.key) is Inner else path_step(self.key, self.by_attribute)


def render(steps: Iterable[Step], root: str = "batch") -> str:
    return root + "".join(map(str, steps))


def path_step(key: Any, by_attribute: bool) -> str:
    if not isinstance(key, str):
        return f"[{key!r}]"
    if by_attribute and key.isidentifier():
        return f".{key}"
    return f"[{json.dumps(key, ensure_ascii=False)}]"


def step_into(obj: Any, handler: Container, key: Any, reached_by: Any = None) -> Step:
    """The step from `obj`, which is under the key `reached_by`, to its part `key`."""
    if type(reached_by) is Inner and reached_by.holds_attributes:
        return Step(key, True)
    if handler.by_attribute is not None:
        return Step(key, handler.by_attribute)
    cls = type(obj)
    is_mapping = hasattr(cls, "keys") and hasattr(cls, "__getitem__")
    return Step(key, not is_mapping or key in state_of(cls).read(obj))
