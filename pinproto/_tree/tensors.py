"""Handlers for tensors that carry a class or attributes of their own."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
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
        data = parts.get(DATA)
        if data is None or type(data) is Tensor:
            return handler.join(obj, parts)
        if type(data) is not cls:
            return data
        if isinstance(data, torch.nn.Parameter) and data is not obj:  # a rebuilt one is no leaf
            return keep_attributes(obj, data, {k: v for k, v in parts.items() if k is not DATA})
        # The function may have set attributes, as resizing boxes sets their canvas size.
        new = handler.join(obj, parts | {DATA: plain_data(data)})
        return state_of(cls).write(new, _changed_attributes(obj, data))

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
    """The tensor as a base-class one, which can join a coalesced copy.

    Examples:
        >>> plain_data(torch.nn.Parameter(torch.ones(2), requires_grad=False))
        tensor([1., 1.])
    """
    with ignoring_subclasses():
        if tensor.layout is not torch.strided or tensor.is_nested:
            return tensor
        return tensor.as_subclass(Tensor)


def with_class_of(source: Tensor, data: Tensor) -> Tensor:
    """`data` as a tensor of the class of `source`, without its attributes.

    Examples:
        >>> class Depth(Tensor):
        ...     pass
        >>> with_class_of(torch.ones(2).as_subclass(Depth), torch.zeros(1))
        Depth([0.])
    """
    cls = type(source)
    # A moved parameter is a result to backpropagate through, as with `Tensor.to`.
    if type(data) is not Tensor or cls is Tensor or issubclass(cls, torch.nn.Parameter):
        return data
    # `as_subclass` makes a view, which refuses `detach_`, and some edits after `no_grad`.
    return data.as_subclass(cls) if data.requires_grad else make_subclass(cls, data, False)


def keep_attributes(source: Tensor, new: Tensor, moved: Mapping[str, Any] | None = None) -> Any:
    """Give `new` those attributes of `source` that it lacks. Those in `moved` take that value.

    Examples:
        >>> depth = torch.ones(2)
        >>> depth.unit = "m"
        >>> keep_attributes(depth, depth * 2).unit
        'm'
    """
    if type(new) is not type(source):
        return new
    state = state_of(type(source))
    if not moved:
        old = state.read(source)
        present = state.read(new)
        return new if old.keys() <= present.keys() else state.write(new, old | present)
    return state.write(new, {**state.read(source), **moved, **_changed_attributes(source, new)})


def added_attributes(wrapper: Tensor) -> dict[str, Any]:
    """The public attributes of a wrapper subclass, but for the inner tensors that it names.

    Examples:
        >>> rows = torch.nested.nested_tensor([torch.ones(2)], layout=torch.jagged)
        >>> rows.unit = "m"
        >>> added_attributes(rows)
        {'unit': 'm'}
    """
    state = vars(wrapper)
    added = state and {name: value for name, value in state.items() if name[0] != "_"}
    # If it names none, any attribute may be its data.
    if not added or not hasattr(wrapper, "__tensor_flatten__"):
        return {}
    inner = wrapper.__tensor_flatten__()[0]
    return {name: value for name, value in added.items() if name not in inner}


def _itself_and_attributes(obj: Tensor) -> dict[Any, Any]:
    return {DATA: obj, **state_of(type(obj)).read(obj)}


def _restored(obj: Tensor, parts: dict[Any, Any]) -> Any:
    data = parts.pop(DATA)
    if is_wrapper_subclass(type(obj)):
        return keep_attributes(obj, obj.clone() if data is obj else data, parts)
    if data is obj:  # only its attributes moved
        return state_of(type(obj)).write(obj.as_subclass(type(obj)), parts)
    new = with_class_of(obj, data)
    if type(new) is not type(obj):
        return new
    # An attribute that the class handed on untouched takes its moved value.
    return state_of(type(obj)).write(new, parts | _changed_attributes(obj, new))


def _changed_attributes(source: Tensor, new: Tensor) -> dict[str, Any]:
    state = state_of(type(source))
    old = state.read(source)
    return {k: v for k, v in state.read(new).items() if k not in old or v is not old[k]}


@cache
def _inner_key(name: str) -> Inner:
    return Inner(name, f".{name}")


def _inner_tensors(obj: Any) -> dict[Any, Any]:
    names, _ = obj.__tensor_flatten__()
    parts = {_inner_key(name): getattr(obj, name) for name in names}
    return {k: v for k, v in parts.items() if isinstance(v, Tensor)} | added_attributes(obj)


def _from_inner_tensors(obj: Any, parts: dict[Any, Any]) -> Any:
    names, context = obj.__tensor_flatten__()
    inner = {name: parts.pop(_inner_key(name), getattr(obj, name)) for name in names}
    new = type(obj).__tensor_unflatten__(inner, context, obj.size(), obj.stride())
    if obj.requires_grad:
        new = _SameValues.apply(obj, [new])
    return keep_attributes(obj, new, parts)


class _SameValues(torch.autograd.Function):
    """Joins a rebuilt copy to the graph of its source."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, copy: list[Tensor]) -> Tensor:
        return copy[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


_WHOLE = Container(
    "tensor subclass", lambda obj: {DATA: obj, **added_attributes(obj)}, _restored, is_tensor=True
)
