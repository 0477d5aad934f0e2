"""Moves an object by its own `to`, and sees that the options hold even if it cannot take them."""

from __future__ import annotations

from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor

from .._devices import CPU
from .._tree.diagnostics import warn_caller
from .._tree.flatten import Flat
from .._tree.handlers import Container
from .._tree.lookup import handler_of
from .._tree.methods import Method
from .._tree.parts import items_of
from .._tree.search import SCALARS, search
from .._tree.selectors import NO_FIELDS, Scope
from .._tree.walk import Call
from .options import DEVICE_ONLY, MoveOptions


class Unpassed(NamedTuple):
    """The options that the `to` of `owner` has no parameter for."""

    owner: Any
    options: MoveOptions

    def options_for(self, batch: Any) -> MoveOptions:
        """Paths start at the owner, so for a part of it they are put right afterwards."""
        scope = self.options.scope
        if batch is self.owner or scope is None or not scope.has_paths:
            return self.options
        return self.options._replace(scope=scope.without_paths or None)


# Set while an object's own `to` runs. It applies to whatever that moves with `pinproto.to`.
unpassed: ContextVar[Unpassed | None] = ContextVar("unpassed", default=None)
_warned: WeakSet[type] = WeakSet()


class _Chosen(NamedTuple):
    """A tensor that a selector keeps from being cast, or from moving at all."""

    keys: tuple[Any, ...]
    tensor: Tensor
    stays: bool


def call_own_to(
    call: Call, obj: Any, device: torch.device, options: MoveOptions, non_blocking: bool
) -> Any:
    """Move `obj`, which is `call.obj` or a copy of it. A `to` that works in place alters `obj`."""
    method, scope = call.method, call.scope
    overlaps = non_blocking and device.type == "cuda"
    if scope is NO_FIELDS and options == DEVICE_ONLY and unpassed.get() is None:
        return method(obj, device, non_blocking=overlaps)
    dtype = None if call.keeps_dtype else options.dtype
    offered = {
        "dtype": dtype,
        "skip": scope.skipped or (),
        "fields": scope.as_fields() or None,
        "keep_sharing": options.keep_sharing,
        "memory_format": options.memory_format,
    }
    chosen = list(_chosen_tensors(obj, (), scope, device, set())) if scope else []
    left = _not_taken_by(method, offered, scope)
    token = unpassed.set(None if left is None else Unpassed(obj, left))
    try:
        moved = method(obj, device, non_blocking=overlaps, **offered)
    finally:
        unpassed.reset(token)
    if dtype is not None and "dtype" not in method.options and not chosen:
        _warn_if_not_cast(moved, device, dtype)
    for keys, tensor, stays in chosen:
        moved = _put_right(moved, keys, tensor, tensor.device if stays else device, non_blocking)
    return moved


def _not_taken_by(method: Method, offered: dict[str, Any], scope: Scope) -> MoveOptions | None:
    left = {
        name: offered[name]
        for name in ("dtype", "keep_sharing", "memory_format")
        if offered[name] and name not in method.options
    }
    return MoveOptions(scope=scope or None, **left) if left or scope else None


def _chosen_tensors(
    obj: Any, keys: tuple[Any, ...], scope: Scope, device: torch.device, closed: set[int]
) -> Iterator[_Chosen]:
    """`closed` has the containers that are being searched, or in which nothing was found."""
    handler = handler_of(obj, "open", keys[-1] if keys else None)
    if type(handler) is not Container or id(obj) in closed:
        return
    closed.add(id(obj))
    parts, found = handler.split(obj), []
    for key, part in items_of(parts):
        if type(part) in SCALARS:
            continue
        field = scope.field(key, type(parts) is not dict)
        if any(policy.about == "moving" for policy in field.policies):
            stays = field.stays(device == CPU)
            flat = Flat(part, "open", warn=False)
            found += [
                _Chosen((*keys, key, *inner), tensor, stays)
                for inner, tensor in zip(flat.key_paths(), flat.tensors, strict=True)
            ]
        elif field.scope:
            found += _chosen_tensors(part, (*keys, key), field.scope, device, closed)
    if found:
        closed.remove(id(obj))
    yield from found


def _put_right(
    obj: Any,
    keys: tuple[Any, ...],
    source: Tensor,
    device: torch.device,
    non_blocking: bool,
    reached_by: Any = None,
) -> Any:
    """`obj`, with `source` at `keys` in its own dtype and on `device`, if it is not so already."""
    if not keys:
        if not isinstance(obj, Tensor):
            return obj
        # A `to` may keep a tensor on the host by design.
        place = source.device if obj.device == source.device else device
        if (obj.dtype, obj.device) == (source.dtype, place):
            return obj
        return source.to(place, non_blocking=non_blocking and place.type == "cuda")
    handler = handler_of(obj, "open", reached_by)
    if type(handler) is not Container:
        return obj
    parts, key = handler.split(obj), keys[0]
    try:
        old = parts[key]
    except (LookupError, TypeError):  # the result has another form
        return obj
    parts[key] = new = _put_right(old, keys[1:], source, device, non_blocking, key)
    return obj if new is old else handler.join(obj, parts)


def _warn_if_not_cast(moved: Any, device: torch.device, dtype: torch.dtype) -> None:
    cls = type(moved)
    if cls not in _warned and any(
        tensor.device == device and tensor.is_floating_point() and tensor.dtype != dtype
        for tensor in ([moved] if isinstance(moved, Tensor) else search(moved).tensors)
    ):
        _warned.add(cls)
        warn_caller(
            f"pinproto could not cast a {cls.__qualname__} to {dtype}, because its own `to` has no "
            "`dtype` parameter. Add one, or cast it yourself."
        )
