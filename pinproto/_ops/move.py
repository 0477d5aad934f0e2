"""`to`, `pin_memory` and `record_stream`: the walk joined to a transfer."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from contextvars import ContextVar
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._compat.compiler import outside_graph
from .._devices import DeviceLike, cuda_is_off_limits, pin_target, resolve, selected
from .._transfer.move import move, record
from .._transfer.pinning import pin_all
from .._transfer.sharing import move_sharing
from .._tree.diagnostics import warn_if_not_cast
from .._tree.methods import Method
from .._tree.walk import Walk
from .traced import traced_to

T = TypeVar("T")
Skip: TypeAlias = str | Iterable[Hashable]

# The options that an object's own `to` has no parameter for. If it calls `to`, they apply there.
_unpassed: ContextVar[dict[str, Any] | None] = ContextVar("unpassed", default=None)


def to(
    obj: T,
    device: DeviceLike,
    *,
    dtype: torch.dtype | None = None,
    non_blocking: bool = False,
    skip: Skip = (),
    keep_sharing: bool = False,
) -> T:
    """Move every tensor in `obj` to `device`, and keep everything else.

    Each tensor is what `tensor.to(device)` would give, though small ones travel together.
    `obj` is not modified.

    Args:
        obj: A tensor, or any nesting of containers.
        device: The target. An integer is a CUDA index.
        dtype: A floating-point dtype to cast floating-point tensors to.
        non_blocking: Do not wait for a copy to CUDA. Other moves are always complete on return.
        skip: Keys or attribute names, at any depth, whose values stay where they are.
        keep_sharing: Keep a repeated tensor one object, and views of one storage shared.
    """
    names = None if skip == () else skipped_names(skip)
    if dtype is not None:
        check_dtype(dtype)
    if is_dynamo_compiling():
        options = device, dtype, non_blocking, tuple(names or ()), keep_sharing
        traced: T = traced_to(obj, *options, _move_outside_graph)
        return traced
    if (outer := _unpassed.get()) is not None:
        dtype, keep_sharing = dtype or outer.get("dtype"), keep_sharing or "keep_sharing" in outer
        names = (names or frozenset()).union(outer.get("skip", ()))
    target = resolve(device)
    bare: Any = obj
    if type(obj) is Tensor and dtype is None and not bare.__dict__ and bare.device == target:
        return obj
    walk = Walk(obj, "to", target if dtype is None else None, names)
    moved: T = (
        _finish(walk, target, dtype, non_blocking, keep_sharing)
        if walk.leaves or walk.objects
        else walk.rebuild()
    )
    return moved


def pin_memory(obj: T, device: DeviceLike | None = None) -> T:
    """Copy every host tensor in `obj` to page-locked memory, if the target is CUDA.

    For any other target nothing is pinned and CUDA is not touched. In a DataLoader worker, or a
    process forked after CUDA started, `obj` is returned as it is.

    Args:
        obj: A tensor, or any nesting of containers.
        device: Where the batch is going. By default the current CUDA device, if there is one.
    """
    if cuda_is_off_limits():
        return obj
    target = pin_target(device)
    if target.type != "cuda":
        unpinned: T = Walk(obj, "pin_memory", warn=False).rebuild()
        return unpinned
    return pin_for_gpu(obj, target)


def record_stream(obj: object, stream: torch.Stream) -> None:
    """Tell torch's allocator that `stream` uses every CUDA tensor in `obj`.

    Args:
        obj: A tensor, or any nesting of containers. Host tensors are ignored.
        stream: The stream that reads the batch, when another stream allocated it.
    """
    if not isinstance(stream, torch.Stream):
        raise TypeError(f"stream must be a torch.cuda.Stream, not {stream!r}")
    walk = Walk(obj, "record_stream")
    record(walk.tensors, stream)
    walk.call_methods(lambda method, owner: method(owner, stream))


def pin_for_gpu(obj: T, gpu: torch.device, warn: bool = True) -> T:
    with selected(gpu):
        walk = Walk(obj, "pin_memory", warn=warn)
        pinned = pin_all(walk.tensors, walk.blame)
        walk.call_methods(lambda method, owner: method(owner, gpu))
        result: T = walk.rebuild(pinned)
    return result


def call_own_to(
    method: Method,
    obj: Any,
    target: torch.device,
    dtype: torch.dtype | None,
    non_blocking: bool,
    skip: frozenset[Hashable] | None,
    keep_sharing: bool = False,
) -> Any:
    options = {"dtype": dtype, "skip": skip or (), "keep_sharing": keep_sharing}
    unpassed = {k: value for k, value in options.items() if value and k not in method.options}
    token = _unpassed.set(unpassed or None)
    try:
        moved = method(obj, target, non_blocking=non_blocking, **options)
    finally:
        _unpassed.reset(token)
    if "dtype" in unpassed:
        warn_if_not_cast(moved, target, unpassed["dtype"])
    return moved


def skipped_names(skip: Skip) -> frozenset[Hashable]:
    if isinstance(skip, str):
        return frozenset([skip])
    if not isinstance(skip, Iterable):
        raise TypeError(f"skip must be a name or a collection of names, not {skip!r}")
    return frozenset(skip)


def check_dtype(dtype: torch.dtype) -> None:
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise TypeError(f"dtype must be a floating-point torch.dtype, not {dtype!r}")


def _finish(
    walk: Walk,
    target: torch.device,
    dtype: torch.dtype | None,
    non_blocking: bool,
    keep_sharing: bool,
) -> Any:
    if keep_sharing:
        moved = move_sharing(
            walk.tensors, lambda ts, blame: move(ts, target, dtype, non_blocking, blame), walk.blame
        )
    else:
        moved = move(walk.tensors, target, dtype, non_blocking, walk.blame)
    if walk.objects:
        may_overlap = non_blocking and target.type == "cuda"
        walk.call_methods(
            lambda method, owner: call_own_to(
                method, owner, target, dtype, may_overlap, walk.skip, keep_sharing
            )
        )
    return walk.rebuild(moved, keep_sharing)


_move_outside_graph = outside_graph(to)
