"""Handlers for tensors that carry a class or attributes of their own."""

from __future__ import annotations

import dataclasses
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .._compat.tensors import (
    ignoring_subclasses,
    intercepts_functions,
    is_wrapper_subclass,
    make_subclass,
)
from .attributes import state_of
from .handlers import DATA, OPAQUE, Container, Handler, Inner, Operation


def tensor_handler(cls: type[Tensor], operation: Operation) -> Handler:
    if is_wrapper_subclass(cls):
        if operation not in ("pin_memory", "record_stream"):
            return _WHOLE
        if hasattr(cls, "__tensor_flatten__"):
            return Container("tensor subclass", _inner_tensors, _from_inner_tensors, is_tensor=True)
        return OPAQUE
    if intercepts_functions(cls) and operation != "record_stream":
        return Container("tensor subclass", _itself_and_attributes, _restored, is_tensor=True)
    return labelled_tensor(cls, "tensor" if cls is Tensor else "tensor subclass")


def as_users_see_it(cls: type[Tensor], handler: Container) -> Container:
    """`handler`, changed so that the tensor itself stands where its bare data or pieces did."""
    if is_wrapper_subclass(cls):
        return _WHOLE

    def split(obj: Tensor) -> Any:
        parts = handler.split(obj)
        return {**parts, DATA: obj} if isinstance(parts, dict) and DATA in parts else parts

    def join(obj: Tensor, parts: dict[Any, Any]) -> Any:
        if DATA in parts:
            parts[DATA] = plain_data(parts[DATA])
        return handler.join(obj, parts)

    return dataclasses.replace(handler, split=split, join=join)


def labelled_tensor(cls: type[Tensor], label: str) -> Container:
    """A handler for a class that is an ordinary tensor plus attributes."""
    state = state_of(cls)

    def split(obj: Tensor) -> dict[Any, Any]:
        return {DATA: plain_data(obj), **state.read(obj)}

    def join(obj: Tensor, parts: dict[Any, Any]) -> Any:
        data = parts.pop(DATA)
        return state.write(with_class_of(obj, obj.clone() if data is obj else data), parts)

    return Container(label, split, join, is_tensor=True)


def plain_data(tensor: Tensor) -> Tensor:
    """The tensor as a base-class one, which can join a coalesced copy."""
    with ignoring_subclasses():
        if tensor.layout is not torch.strided or tensor.is_nested:
            return tensor
        return tensor.as_subclass(Tensor)


def with_class_of(source: Tensor, data: Tensor) -> Tensor:
    """`data` as a tensor of the class of `source`, without its attributes."""
    cls = type(source)
    # A moved parameter is a result to backpropagate through, as with `Tensor.to`.
    if type(data) is not Tensor or cls is Tensor or issubclass(cls, torch.nn.Parameter):
        return data
    # `as_subclass` makes a view, which refuses `detach_`, and some edits after `no_grad`.
    return data.as_subclass(cls) if data.requires_grad else make_subclass(cls, data, False)


def keep_attributes(source: Tensor, new: Tensor) -> Any:
    """Give `new` those attributes of `source` that it lacks."""
    if type(new) is not type(source):
        return new
    state = state_of(type(source))
    return state.write(new, state.read(source) | state.read(new))


def _itself_and_attributes(obj: Tensor) -> dict[Any, Any]:
    return {DATA: obj, **state_of(type(obj)).read(obj)}


def _restored(obj: Tensor, parts: dict[Any, Any]) -> Any:
    data = parts.pop(DATA)
    if is_wrapper_subclass(type(obj)):
        return keep_attributes(obj, data)
    if data is obj:  # only its attributes moved
        return state_of(type(obj)).write(obj.as_subclass(type(obj)), parts)
    new = with_class_of(obj, data)
    if type(new) is not type(obj):
        return new
    # An attribute that the class handed on untouched takes its moved value.
    state = state_of(type(obj))
    old = state.read(obj)
    changed = {k: v for k, v in state.read(new).items() if k not in old or v is not old[k]}
    return state.write(new, parts | changed)


@cache
def _inner_key(name: str) -> Inner:
    return Inner(name, f".{name}")


def _inner_tensors(obj: Any) -> dict[Any, Any]:
    names, _ = obj.__tensor_flatten__()
    parts = {_inner_key(name): getattr(obj, name) for name in names}
    return {key: part for key, part in parts.items() if isinstance(part, Tensor)}


def _from_inner_tensors(obj: Any, parts: dict[Any, Any]) -> Any:
    names, context = obj.__tensor_flatten__()
    inner = {name: parts.get(_inner_key(name), getattr(obj, name)) for name in names}
    new = type(obj).__tensor_unflatten__(inner, context, obj.size(), obj.stride())
    if obj.requires_grad:
        new = _SameValues.apply(obj, [new])
    return keep_attributes(obj, new)


class _SameValues(torch.autograd.Function):
    """Joins a rebuilt copy to the graph of its source."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, copy: list[Tensor]) -> Tensor:
        return copy[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


_WHOLE = Container("tensor subclass", lambda obj: {DATA: obj}, _restored, is_tensor=True)
