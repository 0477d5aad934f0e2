"""`to` as `torch.compile` sees it.

The compiler cannot trace the walk's caches, and would gain nothing from them. It traces this
recursion over the built-in containers, and leaves the graph for any other type.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor

from .._compat.compiler import constant_in_graph
from .._devices import DeviceLike
from .._transfer.single import cast_for
from .._tree.attributes import compiled_base, state_of
from .._tree.registry import rule_for
from .._tree.rule import PLAIN
from .._tree.structures import structure_rule


@constant_in_graph
def _kind(cls: type) -> str:
    """Which of the simple cases the walk's rule for `cls` amounts to, if any."""
    rule = rule_for(cls, "to")
    if rule is PLAIN:
        return "plain"
    structure = structure_rule(cls)
    if structure is None or structure.label != rule.label:  # registered, or has its own `to`
        return ""
    if issubclass(cls, tuple):  # a subclass of a named tuple may have its own constructor
        return "named tuple" if "_fields" in vars(cls) else ""
    plain_class = compiled_base(cls) is object and not state_of(cls).slots
    return "dataclass" if is_dataclass(cls) and plain_class else ""


def traced_to(
    obj: Any,
    device: DeviceLike,
    dtype: torch.dtype | None,
    non_blocking: bool,
    skip: tuple[Hashable, ...],
    keep_sharing: bool,
    eager_to: Callable[..., Any],
) -> Any:
    target = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)

    def named(key: Any, value: Any) -> Any:
        return value if key in skip else visit(value)

    def visit(value: Any) -> Any:
        cls = type(value)
        if value is None or cls in (str, int, float, bool):
            return value
        if keep_sharing:  # storages are not known while tracing
            pass
        elif cls is Tensor or cls is torch.nn.Parameter:
            overlap = non_blocking and target.type == "cuda"
            return value.to(device=target, dtype=cast_for(value, dtype), non_blocking=overlap)
        elif cls in (list, tuple, set, frozenset):
            return cls([visit(item) for item in value])
        elif cls is deque:
            return deque([visit(item) for item in value], value.maxlen)
        elif cls in (dict, OrderedDict, defaultdict):
            new: Any = defaultdict(value.default_factory) if cls is defaultdict else cls()
            for key, item in value.items():
                new[key] = named(key, item)
            return new
        elif _kind(cls) == "plain":
            return value
        elif _kind(cls) == "named tuple":
            return cls(*[named(name, getattr(value, name)) for name in cls._fields])
        elif _kind(cls) == "dataclass":
            new = object.__new__(cls)
            for name, item in value.__dict__.items():
                object.__setattr__(new, name, named(name, item))
            return new
        options = {"dtype": dtype, "non_blocking": non_blocking, "keep_sharing": keep_sharing}
        return eager_to(value, device, skip=skip, **options)

    return visit(obj)
