"""A batch as a tree of nodes, with its plain values and tensor-free branches. Trees compare."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from .flatten import Flat
from .handlers import DATA, PLAIN, Container, Handler, Inner, Operation
from .parts import BUILT_INS, items_of
from .paths import Step, render, step_into
from .registry import REGISTRY


@dataclass(slots=True, eq=False)
class Node:
    """One part of a batch. A leaf has no `children`."""

    value: Any
    step: Step | None = None  # from its parent
    children: dict[Any, Node] | None = None

    def leaves(self, path: tuple[Step, ...] = ()) -> Iterator[tuple[tuple[Step, ...], Any]]:
        """Each leaf, with the steps to it."""
        if self.children is None:
            yield path, self.value
        for child in (self.children or {}).values():
            yield from child.leaves(_extended(path, child))


class Difference(NamedTuple):
    """Where two structures part, and what each has there, such as `"a list"` or `"nothing"`."""

    path: str
    left: str
    right: str


def handler_of(value: Any, operation: Operation, key: Any = None) -> Handler:
    """The handler for `value`, which is under `key`. A bare tensor is a leaf, so it gets PLAIN."""
    cls = type(value)
    if key is DATA or (cls is Tensor and not value.__dict__):
        return PLAIN
    return BUILT_INS.get(cls) or REGISTRY.handler(cls, operation)


def outline(batch: Any, operation: Operation = "open") -> Node:
    """Open every container, but those tangled ones that hold no tensor.

    Raises:
        ValueError: Tensors are in a cycle, or are nested or repeated past the limits.
    """
    inert = Flat(batch, operation, warn=False).inert

    def grow(value: Any, step: Step | None) -> Node:
        reached_by = step and step.key
        handler = handler_of(value, operation, reached_by)
        if type(handler) is not Container or id(value) in inert:
            return Node(value, step)
        children = {
            key: grow(part, step_into(value, handler, key, reached_by))
            for key, part in items_of(handler.split(value))
        }
        return Node(value, step, children)

    return grow(batch, None)


def difference(left: Node, right: Node, path: tuple[Step, ...] = ()) -> Difference | None:
    """The first place where classes or keys differ. Values and the order of keys may differ."""
    if type(left.value) is not type(right.value):
        return Difference(render(path), _kind(left), _kind(right))
    ours, theirs = left.children or {}, right.children or {}
    for key, child in (theirs | ours).items():
        inside = _extended(path, child)
        if key not in ours or key not in theirs:
            return Difference(render(inside), _kind(ours.get(key)), _kind(theirs.get(key)))
        if found := difference(ours[key], theirs[key], inside):
            return found
    return None


def _extended(path: tuple[Step, ...], child: Node) -> tuple[Step, ...]:
    step = child.step
    if step is None or (type(step.key) is Inner and not step.key.text):
        return path
    return (*path, step)


def _kind(node: Node | None) -> str:
    if node is None:
        return "nothing"
    name = type(node.value).__name__
    return "None" if node.value is None else f"{'an' if name[0] in 'AEIOaeio' else 'a'} {name}"
