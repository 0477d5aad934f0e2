"""`to` as `torch.compile` sees it.

The compiler cannot trace the walk's caches, and would gain nothing from them. It traces this
recursion over the built-in containers, and leaves the graph for any other type.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor

from .._compat.compiler import attributes_of, constant_in_graph
from .._devices import DeviceLike
from .._transfer.convert import fits
from .._transfer.single import cast_for
from .._tree.attributes import compiled_base, state_of
from .._tree.handlers import PLAIN, Container
from .._tree.registry import REGISTRY
from .._tree.search import ARRAY
from .._tree.structures import structure_handler
from ..fields import Fields, Host, KeepDtype, Policy
from ..protocols import Skip
from .options import check_dtype, skipped_names


@constant_in_graph
def _kind(cls: type) -> str:
    """Which of the simple cases the handler for `cls` amounts to, if any."""
    handler = REGISTRY.handler(cls, "to")
    if handler is PLAIN or cls is ARRAY:
        return "plain"
    structure = structure_handler(cls)
    if structure is None or structure.label != handler.label:  # registered, or has its own `to`
        return ""
    if isinstance(handler, Container) and handler.fields:
        return ""
    if issubclass(cls, tuple):  # a subclass of a named tuple may have its own constructor
        return "named tuple" if "_fields" in vars(cls) else ""
    plain_class = compiled_base(cls) is object and not state_of(cls).slots
    return "dataclass" if is_dataclass(cls) and plain_class else ""


def traced_to(
    obj: Any,
    device: DeviceLike,
    eager_to: Callable[..., Any],
    *,
    dtype: torch.dtype | None,
    non_blocking: bool,
    skip: Skip,
    fields: Fields | None,
    keep_sharing: bool,
    memory_format: torch.memory_format | None,
) -> Any:
    target = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    names = () if skip == () else tuple(skipped_names(skip))
    policies = dict(fields) if fields else {}
    if dtype is not None:
        check_dtype(dtype)

    def eager(value: Any, dtype: torch.dtype | None) -> Any:
        return eager_to(
            value,
            device,
            dtype=dtype,
            non_blocking=non_blocking,
            skip=names,
            fields=fields,
            keep_sharing=keep_sharing,
            memory_format=memory_format,
        )

    def named(key: Any, value: Any, dtype: torch.dtype | None) -> Any:
        kinds = [type(policy) for policy in _as_tuple(policies.get(key, ()))]
        if key in names or (Host in kinds and target.type != "cpu"):
            return value
        return visit(value, None if Host in kinds or KeepDtype in kinds else dtype)

    def visit(value: Any, dtype: torch.dtype | None) -> Any:
        cls = type(value)
        if value is None or cls in (str, int, float, bool):
            return value
        if cls is Tensor or cls is torch.nn.Parameter:
            overlap = non_blocking and target.type == "cuda"
            moved = value.to(device=target, dtype=cast_for(value, dtype), non_blocking=overlap)
            if memory_format is not None and fits(moved, memory_format):
                moved = moved.contiguous(memory_format=memory_format)
            for name, attribute in attributes_of(value).items():
                new_attribute = named(name, attribute, dtype)
                if moved is value and new_attribute is not attribute:
                    return eager(value, dtype)  # setting it would alter the input
                if moved is not value:
                    setattr(moved, name, new_attribute)
            return moved
        if cls in (list, tuple, set, frozenset):
            return cls([visit(item, dtype) for item in value])
        if cls is deque:
            return deque([visit(item, dtype) for item in value], value.maxlen)
        if cls in (dict, OrderedDict, defaultdict):
            new: Any = defaultdict(value.default_factory) if cls is defaultdict else cls()
            for key, item in value.items():
                new[key] = named(key, item, dtype)
            return new
        if _kind(cls) == "plain":
            return value
        if _kind(cls) == "named tuple":
            return cls(*[named(name, getattr(value, name), dtype) for name in cls._fields])
        if _kind(cls) == "dataclass":
            new = object.__new__(cls)
            for name, item in value.__dict__.items():
                object.__setattr__(new, name, named(name, item, dtype))
            return new
        return eager(value, dtype)

    if keep_sharing:  # storages are not known while tracing
        return eager(obj, dtype)
    for selector, given in policies.items():
        others = [policy for policy in _as_tuple(given) if not isinstance(policy, Policy)]
        if others or not isinstance(selector, str):  # it reports mistakes, and follows paths
            return eager(obj, dtype)
    return visit(obj, dtype)


def _as_tuple(policies: Any) -> tuple[Any, ...]:
    return policies if isinstance(policies, tuple) else (policies,)
