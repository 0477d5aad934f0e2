"""`describe`: what is in a batch, and how each part is handled."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._compat.tensors import is_wrapper_subclass, sparse_components
from .._devices import cuda_is_off_limits
from .._tree.flatten import Flat
from .._tree.handlers import DATA, OPAQUE, PLAIN, Container, Inner, Layout, RecordOnly
from .._tree.hidden import advice_for
from .._tree.lookup import handler_of
from .._tree.parts import LONG, is_plain, items_of
from .._tree.paths import step_into
from .._tree.registry import REGISTRY
from .._tree.search import ARRAY, find_tensors, holds_tensors


@dataclass
class Part:
    """One node of a batch.

    Attributes:
        path: Such as `batch["targets"][3].boxes`.
        type: The name of its class.
        rule: What handles it in `to`.
        pin_rule: What handles it in `pin_memory`.
        dtype: For a tensor, its dtype. For a NumPy array, the name of its dtype.
        shape: For a tensor or an array, its shape, with None for a ragged dimension.
        nbytes: The bytes of tensors and NumPy arrays in it and below it.
        device: For a tensor, its device.
        pinned: For a host tensor, whether it is pinned.
        length: For a container of plain values only, how many. They get no parts of their own.
        not_moved: A tensor that `to` leaves behind, because no rule opens the object around it.
        not_pinned: Likewise for `pin_memory`.
        advice: For such a tensor, the fix.
        children: The parts directly inside it.

    Examples:
        >>> import torch, pinproto
        >>> part = pinproto.describe({"x": torch.ones(2)})['batch["x"]']
        >>> part.type, part.dtype, part.device
        ('Tensor', torch.float32, device(type='cpu'))
    """

    path: str
    type: str
    rule: str
    pin_rule: str
    dtype: torch.dtype | str | None = None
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
    """Prints as a tree, which needs the `describe` extra. Iterating gives every `Part`.

    Examples:
        >>> import torch, pinproto
        >>> [part.path for part in pinproto.describe({"x": [torch.ones(2)]})]
        ['batch', 'batch["x"]', 'batch["x"][0]']
    """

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

    Returns:
        A report, which prints as a tree.

    Raises:
        ValueError: Tensors are in a cycle, or nested past 100 levels.

    Examples:
        >>> import torch, pinproto
        >>> part = pinproto.describe({"x": torch.ones(2)})['batch["x"]']
        >>> part.shape, part.nbytes
        ((2,), 8)
    """
    # These raise for a cycle or a broken handler.
    moving, pinning = Flat(obj, "to", warn=False), Flat(obj, "pin_memory", warn=False)
    return Report(_describe(obj, "batch", {*moving.inert, *pinning.inert}))


def _describe(obj: Any, path: str, tangled: Collection[int]) -> Part:
    cls = type(obj)
    if cls is Tensor and not vars(obj):
        return _tensor_part(obj, path, "tensor", "tensor")
    mover, pinner = handler_of(obj, "to"), handler_of(obj, "pin_memory")
    if id(obj) in tangled and type(pinner) is Container and pinner.implied:
        pinner = OPAQUE
    if issubclass(cls, Tensor):
        part = _tensor_part(obj, path, mover.label, pinner.label)
    elif issubclass(cls, ARRAY) and mover is OPAQUE:
        stays = "stays on the host"
        part = Part(path, cls.__name__, stays, stays, str(obj.dtype), obj.shape, obj.nbytes)
    else:
        part = Part(path, cls.__name__, mover.label, pinner.label)
    opener = next((h for h in (mover, pinner) if isinstance(h, Container)), None)
    if opener is not None and pinner is not OPAQUE:
        if id(obj) not in tangled:
            _add_parts(part, obj, opener, None, tangled)
        for inner in list(part)[1:] if opener is not mover else ():
            if inner.device is not None or inner.shape is None:
                inner.rule, inner.not_moved = mover.label, False  # its owner's method decides
    elif mover is not PLAIN:
        for inner_path, tensor in find_tensors(obj):
            inner = _tensor_part(tensor, path + inner_path, mover.label, pinner.label)
            inner.not_moved, inner.not_pinned = mover is OPAQUE, pinner is OPAQUE
            inner.advice = advice_for(cls) if OPAQUE in (mover, pinner) else None
            part.children.append(inner)
    part.nbytes += sum(child.nbytes for child in part.children)
    if part.device is not None and part.pinned is None:  # its data is in inner tensors
        pins = [p.pinned for p in part if p.pinned is not None]
        part.pinned = all(pins) if pins else None
    return part


def _add_parts(
    part: Part, obj: Any, opener: Container, reached_by: Any, tangled: Collection[int]
) -> None:
    parts = opener.split(obj)
    values = list(parts.values()) if isinstance(parts, dict) else parts
    if len(parts) > LONG and is_plain(values, REGISTRY.plain["to"] | {ARRAY}):
        arrays = _arrays_among(values)
        if not any(map(holds_tensors, arrays)):
            part.length = len(parts)
            part.nbytes += sum(array.nbytes for array in arrays)
            return
    for key, value in items_of(parts):
        if (
            key is DATA
            or type(value) in (RecordOnly, Layout)
            or (value is None and isinstance(key, Inner))
        ):
            continue
        if isinstance(key, Inner) and not key.text:  # a store: its contents are the owner's
            store = handler_of(value, "open")
            if isinstance(store, Container) and type(value) is not set and id(value) not in tangled:
                _add_parts(part, value, store, key, tangled)
            continue
        step = step_into(obj, opener, key, reached_by)
        part.children.append(_describe(value, f"{part.path}{step}", tangled))


def _arrays_among(values: list[Any]) -> list[Any]:
    """The NumPy arrays among these values, or rows of them."""
    flat = (item for row in values for item in (row if type(row) in (list, tuple) else (row,)))
    return [value for value in flat if type(value) is ARRAY]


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
