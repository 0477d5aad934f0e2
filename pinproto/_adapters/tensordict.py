"""`TensorDict`, lazy stacks, tensorclasses and typed dicts. Other kinds keep their own methods."""

from __future__ import annotations

from abc import ABC
from typing import Any

import torch
from tensordict import (
    LazyStackedTensorDict,
    MemoryMappedTensor,
    TensorDict,
    is_tensor_collection,
    is_tensorclass,
)
from torch import Tensor

from .. import register
from ..extend import DATA, Inner, attributes, copy_with, plain_data, unshared
from . import tensordict_batches

_STORES = {name: Inner(name) for name in ("_tensordict", "_non_tensordict", "_source")}
_NOTHING: frozenset[torch.device | None] = frozenset()


class _TensorClass(ABC):  # noqa: B024
    """The classes that `tensorclass` gave its `to`. They have no base in common."""

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        module = getattr(vars(other).get("to"), "__module__", None) or ""
        return module.startswith("tensordict") and bool(is_tensorclass(other))


def register_types() -> None:
    for cls in TensorDict, LazyStackedTensorDict, _TensorClass, "tensordict.TypedTensorDict":
        tensordict_batches.register_hooks(cls)
    register(TensorDict, split=lambda obj: obj._tensordict, join=_join)
    register(
        LazyStackedTensorDict, split=lambda obj: dict(enumerate(obj.tensordicts)), join=_join_stack
    )
    # A copy is not in the file, and must not claim to be.
    register(
        MemoryMappedTensor,
        split=lambda obj: {DATA: plain_data(obj)},
        join=lambda _, parts: parts[DATA],
    )
    register(_TensorClass, split=_split_class, join=_join_class)
    register("tensordict.TypedTensorDict", split=_split_class, join=_join_class)


def _split_class(obj: Any) -> dict[Any, Any]:
    return {_STORES.get(name, name): value for name, value in attributes(obj).items()}


def _join_class(obj: Any, parts: dict[Any, Any]) -> Any:
    for name, key in _STORES.items():
        if key in parts:
            parts[name] = unshared(parts.pop(key))
    return copy_with(obj, parts)


def _join(obj: Any, parts: dict[Any, Any]) -> Any:
    """The result names the one device of its parts, unless `obj` named none and nothing moved."""
    devices: set[torch.device | None] = set()
    moved, nested, before = obj._device is not None, [], obj._tensordict
    for key, part in parts.items():
        if type(part) is Tensor or isinstance(part, Tensor):
            devices.add(part.device)
        else:
            nested.append((key, before[key]))
            devices |= _devices(part, before[key])
        moved = moved or part.device != before[key].device
    device = devices.pop() if len(devices) == 1 and moved else None
    for key, old in nested:
        part = parts[key]
        if part is old or (device is not None and part.device != device):
            parts[key] = _relabelled(part, device or part.device)
    return _like(obj, parts, device)


def _join_stack(obj: Any, members: dict[int, Any]) -> Any:
    parts = members.values()
    pairs = list(zip(parts, obj.tensordicts, strict=True))
    devices = _NOTHING.union(*(_devices(*pair) for pair in pairs))
    named = len(devices) == 1 and any(part.device is not None for part in parts)
    device = next(iter(devices)) if named else None  # its members must all name the same
    return _stack_like(
        obj, [_relabelled(p, device) if p is old or p.device != device else p for p, old in pairs]
    )


def _devices(part: Any, old: Any) -> frozenset[torch.device | None]:
    """Where a collection's tensors are."""
    if part is not old and type(part) is TensorDict and part.device is not None:
        return frozenset([part.device])
    return frozenset(leaf.device for leaf in part.values(True, True) if torch.is_tensor(leaf))


def _relabelled(part: Any, device: torch.device | None) -> Any:
    """A copy that shares only tensors. Sharing a collection would tie two locks together."""
    if isinstance(part, TensorDict):
        items = {
            key: _relabelled(value, device or value.device)
            if is_tensor_collection(value)
            else value
            for key, value in part.items()
        }
        return _like(part, items, device)
    if isinstance(part, LazyStackedTensorDict):
        return _stack_like(part, [_relabelled(member, device) for member in part.tensordicts])
    if not is_tensorclass(part):
        return part if device in (None, part.device) else part.to(device)
    values = {name: unshared(value) for name, value in attributes(part).items()}
    values["_tensordict"] = _relabelled(values["_tensordict"], device)
    return copy_with(part, values)


def _like(obj: Any, items: dict[Any, Any], device: torch.device | None) -> Any:
    new = object.__new__(type(obj))  # its constructors would check each entry again
    new._tensordict, new._batch_size, new._device = items, obj._batch_size, device
    new._td_dim_names = obj._td_dim_names and list(obj._td_dim_names)
    return new if vars(obj).keys() <= vars(new).keys() else _finished(obj, new)


def _stack_like(obj: Any, members: list[Any]) -> Any:
    name = obj.names[obj.stack_dim]
    return _finished(obj, type(obj)(*members, stack_dim=obj.stack_dim, stack_dim_name=name))


def _finished(obj: Any, new: Any) -> Any:
    for name, value in vars(obj).items():
        if name[0] != "_":  # the private ones describe the old storage
            vars(new).setdefault(name, value)
    return new.lock_() if obj.is_locked else new
