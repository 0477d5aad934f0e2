"""Cycles, shared structures and deep nesting, for the rare batch that turns out to have them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from .paths import Step, render

MAX_DEPTH = 100
_ENDLESS = 100_000  # levels, for what holds no tensor: a split may be making new objects for ever
# A batch may repeat its containers until it is this many parts, or this many times its real size.
_MOST_PARTS = 1_000_000
_MOST_GROWTH = 1_000


class Edge(NamedTuple):
    step: Step
    value: Any
    context: Any  # handed back when `value` is opened


# Lists the parts of a value, or says whether a value that has none is one to work on.
Opener: TypeAlias = Callable[[Any, Any, Any], Iterable[Edge] | bool]


@dataclass(eq=False)
class _Vertex:
    edge: Edge
    depth: int
    parents: list[_Vertex] = field(default_factory=list)
    children: list[tuple[Step, _Vertex]] = field(default_factory=list)
    holds: bool = False
    size: int = 0  # in parts, once every repeat is written out
    height: int = 0


def untangle(batch: Any, context: Any, open_value: Opener) -> dict[int, Any]:
    """The containers that hold nothing to work on, by id. Each object is opened once.

    Raises:
        ValueError: What is left has a cycle, is too deep, or is too large to write out.
    """
    root = _Vertex(Edge(Step(None), batch, context), 0)
    vertices = _explore(root, open_value)
    holders = [vertex for vertex in vertices if vertex.holds]
    for vertex in holders:
        for parent in vertex.parents:
            if not parent.holds:
                parent.holds = True
                holders.append(parent)
    if root.holds:
        _measure(root, [], {})
    if root.size > max(_MOST_PARTS, _MOST_GROWTH * len(vertices)):
        raise ValueError(
            f"the batch repeats its containers so often that it would be {root.size:,} parts "
            f"once moved, though it has {len(vertices):,} objects"
        )
    inert = {id(v.edge.value): v.edge.value for v in vertices if not v.holds}
    for vertex in holders:  # selectors may leave an object empty in one place only
        inert.pop(id(vertex.edge.value), None)
    return inert


def _explore(root: _Vertex, open_value: Opener) -> list[_Vertex]:
    vertices = [root]
    known = {(id(root.edge.value), root.edge.context): root}
    for vertex in vertices:
        step, value, context = vertex.edge
        edges = open_value(value, step.key, context)
        if isinstance(edges, bool):
            vertex.holds = edges
            continue
        if vertex.depth >= _ENDLESS:
            raise too_deep(_first_path(vertex))
        for edge in edges:
            child = known.get((id(edge.value), edge.context))
            if child is None:
                child = known[id(edge.value), edge.context] = _Vertex(edge, vertex.depth + 1)
                vertices.append(child)
            child.parents.append(vertex)
            vertex.children.append((edge.step, child))
    return vertices


def _measure(vertex: _Vertex, path: list[Step], around: dict[int, int]) -> None:
    """`around` has the depth of each container that `path` is inside."""
    key = id(vertex.edge.value)
    if vertex.children and key in around:
        outer = render(path[: around[key]])
        raise ValueError(f"the batch has a cycle: {render(path)} refers back to {outer}")
    if len(path) + vertex.height > MAX_DEPTH:
        raise too_deep(path)
    if vertex.size or not vertex.children:
        vertex.size = vertex.size or 1
        return
    around[key] = len(path)
    size = 1
    for step, child in vertex.children:
        if child.holds:
            _measure(child, [*path, step], around)
            size += child.size
            vertex.height = max(vertex.height, child.height + 1)
    vertex.size = size
    del around[key]


def _first_path(vertex: _Vertex) -> list[Step]:
    steps = []
    while vertex.depth:
        steps.append(vertex.edge.step)
        vertex = vertex.parents[0]
    return steps[::-1][:MAX_DEPTH]


def too_deep(path: Iterable[Step]) -> ValueError:
    return ValueError(f"the batch is nested past {MAX_DEPTH} levels, at {render(path)}")
