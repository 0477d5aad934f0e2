"""`describe`: what is in a batch, and how each part is handled."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._compat.tensors import is_wrapper_subclass, sparse_components
from .._devices import cuda_is_off_limits
from .._tree.diagnostics import advice_for, render_step
from .._tree.registry import plain_types, rule_for
from .._tree.rule import DATA, OPAQUE, PLAIN, Container, Inner
from .._tree.search import find_tensors
from .._tree.walk import LONG, Walk, is_plain


@dataclass
class Part:
    """One node of a batch.

    Attributes:
        path: Such as `batch["targets"][3].boxes`.
        type: The name of its class.
        rule: What handles it in `to`.
        pin_rule: What handles it in `pin_memory`.
        dtype: For a tensor, its dtype.
        shape: For a tensor, its shape, with None for a ragged dimension.
        nbytes: The bytes of tensor data in it and below it.
        device: For a tensor, its device.
        pinned: For a host tensor, whether it is pinned.
        length: For a container of plain values only, how many. They get no parts of their own.
        not_moved: A tensor that `to` leaves behind, because no rule opens the object around it.
        not_pinned: Likewise for `pin_memory`.
        advice: For such a tensor, the fix.
        children: The parts directly inside it.
    """

    path: str
    type: str
    rule: str
    pin_rule: str
    dtype: torch.dtype | None = None
    shape: tuple[int | None, ...] | None = None
    nbytes: int = 0
    device: torch.device | None = None
    pinned: bool | None = None
    length: int | None = None
    not_moved: bool = False
    not_pinned: bool = False
    advice: str | None = None
    children: list[Part] = field(default_factory=list, repr=False)

    def __iter__(self) -> Iterator[Part]:
        yield self
        for child in self.children:
            yield from child


@dataclass(repr=False)
class Report:
    """Prints as a tree, which needs the `describe` extra. Iterating gives every `Part`."""

    root: Part

    def __iter__(self) -> Iterator[Part]:
        return iter(self.root)

    def __getitem__(self, path: str) -> Part:
        for part in self:
            if part.path == path:
                return part
        raise KeyError(path)

    @property
    def hidden(self) -> list[Part]:
        """The tensors that `to` or `pin_memory` cannot reach."""
        return [part for part in self if part.not_moved or part.not_pinned]

    def __rich__(self) -> Any:
        from .render import as_renderable

        return as_renderable(self.root)

    def __repr__(self) -> str:
        from .render import as_text

        return as_text(self.root)

    def _repr_html_(self) -> str:
        from .render import as_html

        return as_html(self.root)


def describe(obj: object) -> Report:
    """Report what is in a batch and how each part is handled. It moves and pins nothing.

    Args:
        obj: A tensor, or any nesting of containers.
    """
    Walk(obj, "to", warn=False)  # these raise for a cycle or a broken rule
    Walk(obj, "pin_memory", warn=False)
    return Report(_describe(obj, "batch"))


def _describe(obj: Any, path: str) -> Part:
    cls = type(obj)
    if cls is Tensor and not vars(obj):
        return _tensor_part(obj, path, "tensor", "tensor")
    rule, pin_rule = rule_for(cls, "to"), rule_for(cls, "pin_memory")
    if issubclass(cls, Tensor):
        part = _tensor_part(obj, path, rule.label, pin_rule.label)
    else:
        part = Part(path, cls.__name__, rule.label, pin_rule.label)
    opener = next((r for r in (rule, pin_rule) if isinstance(r, Container)), None)
    if opener is not None and pin_rule is not OPAQUE:
        _add_parts(part, opener.split(obj), opener.by_attribute, path)
        for inner in list(part)[1:] if opener is not rule else ():
            inner.rule, inner.not_moved = rule.label, False  # its owner's method decides
    elif rule is not PLAIN:
        for inner_path, tensor in find_tensors(obj):
            inner = _tensor_part(tensor, path + inner_path, rule.label, pin_rule.label)
            inner.not_moved, inner.not_pinned = rule is OPAQUE, pin_rule is OPAQUE
            inner.advice = advice_for(cls) if OPAQUE in (rule, pin_rule) else None
            part.children.append(inner)
    part.nbytes += sum(child.nbytes for child in part.children)
    if part.device is not None and part.pinned is None:  # its data is in inner tensors
        pins = [p.pinned for p in part if p.pinned is not None]
        part.pinned = all(pins) if pins else None
    return part


def _add_parts(part: Part, parts: Any, by_attribute: bool, path: str) -> None:
    is_dict = isinstance(parts, dict)
    if len(parts) > LONG and is_plain(
        list(parts.values()) if is_dict else parts, plain_types["to"]
    ):
        part.length = len(parts)
        return
    for key, value in parts.items() if is_dict else enumerate(parts):
        if key is DATA or (value is None and isinstance(key, Inner)):
            continue
        if isinstance(key, Inner) and not key.text:  # a store: its contents are the owner's
            rule = rule_for(type(value), "to")
            if isinstance(rule, Container) and not isinstance(value, set):
                _add_parts(part, rule.split(value), key.holds_attributes or rule.by_attribute, path)
            continue
        part.children.append(_describe(value, path + render_step(key, by_attribute)))


def _tensor_part(tensor: Tensor, path: str, rule: str, pin_rule: str) -> Part:
    part = Part(path, type(tensor).__name__, rule, pin_rule, tensor.dtype, device=tensor.device)
    if torch.nn.parameter.is_lazy(tensor):
        return part
    if tensor.is_nested and tensor.layout is torch.strided:
        part.shape = (tensor.size(0), *[None] * (tensor.dim() - 1))
    else:
        part.shape = tuple(size if isinstance(size, int) else None for size in tensor.shape)
    if not is_wrapper_subclass(type(tensor)) and not tensor.is_mkldnn:
        pieces = [tensor] if tensor.layout is torch.strided else sparse_components(tensor)
        part.nbytes = sum(piece.numel() * piece.element_size() for piece in pieces)
        if tensor.is_cpu:
            part.pinned = not cuda_is_off_limits() and all(map(_is_pinned, pieces))
    return part


def _is_pinned(tensor: Tensor) -> bool:
    # On torch 2.6 the question itself starts CUDA. Until it has started, only `pin_memory` can
    # have pinned a tensor, and its storage has a fixed size.
    started: bool = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    return (started or not tensor.untyped_storage().resizable()) and tensor.is_pinned()
