"""`to`, `pin_memory` and `record_stream`: a flattened batch joined to a transfer."""

from __future__ import annotations

from operator import is_
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._compat.compiler import outside_graph
from .._devices import CPU, DeviceLike, cuda_is_off_limits, pin_target, resolve, selected
from .._transfer.move import move, record
from .._transfer.pinning import pin_all
from .._tree.copies import private_copy
from .._tree.diagnostics import warn_caller
from .._tree.flatten import Flat
from ..fields import Fields
from ..protocols import Skip
from .options import DEVICE_ONLY, MoveOptions
from .own_to import call_own_to, unpassed
from .traced import traced_to

T = TypeVar("T")

_NO_NAMES = ()
_unpassed = unpassed.get


def to(
    obj: T,
    device: DeviceLike,
    *,
    dtype: torch.dtype | None = None,
    non_blocking: bool = False,
    skip: Skip = (),
    fields: Fields | None = None,
    keep_sharing: bool = False,
    memory_format: torch.memory_format | None = None,
) -> T:
    """Move every tensor in `obj` to `device`, and keep everything else.

    Each tensor is what `tensor.to(device)` would give, though small ones travel together.
    `obj` is not modified, unless a class's own `to` does that.

    Args:
        obj: A tensor, or any nesting of containers.
        device: The target. An integer is a CUDA index.
        dtype: A floating-point dtype to cast floating-point tensors to.
        non_blocking: Do not wait for a copy to CUDA. Other moves are always complete on return.
        skip: Keys or attribute names, at any depth, whose values stay where they are.
        fields: Policies from `pinproto.fields`. `Host` and `KeepDtype` are the ones that apply.
        keep_sharing: Keep a repeated tensor one object, and views of one storage shared.
        memory_format: The layout for those tensors whose rank it fits.

    Returns:
        A batch of the same classes as `obj`.

    Raises:
        TypeError: An argument is of the wrong kind.
        ValueError: The device is unknown, or tensors are in a cycle or nested past 100 levels.

    Examples:
        >>> import torch, pinproto
        >>> batch = pinproto.to({"x": torch.rand(2), "names": ["a", "b"]}, "meta")
        >>> batch["x"].device, batch["names"]
        (device(type='meta'), ['a', 'b'])
    """
    if is_dynamo_compiling():
        traced: T = traced_to(
            obj,
            device,
            _to_outside_graph,
            dtype=dtype,
            non_blocking=non_blocking,
            skip=skip,
            fields=fields,
            keep_sharing=keep_sharing,
            memory_format=memory_format,
        )
        return traced
    if (
        dtype is not None
        or skip is not _NO_NAMES
        or fields is not None
        or keep_sharing
        or memory_format is not None
        or _unpassed() is not None
    ):
        options = MoveOptions.checked(
            dtype=dtype,
            skip=skip,
            fields=fields,
            keep_sharing=keep_sharing,
            memory_format=memory_format,
        )
        return move_batch(obj, resolve(device), options, non_blocking)
    # The commonest call, which on a small batch is mostly overhead.
    target = resolve(device)
    bare: Any = obj
    if (
        type(obj) is Tensor
        and not bare.__dict__
        and (target is CPU if bare.is_cpu else bare.device == target)
    ):
        return obj
    flat = Flat(obj, "to", target, None, target)
    if flat.calls:
        moved: T = _finish(flat, target, DEVICE_ONLY, non_blocking)
    elif flat.tensors:
        moved = flat.rebuild(move(flat.tensors, target, None, non_blocking, flat.blame))
    else:
        moved = flat.rebuild()
    return moved


def pin_memory(obj: T, device: DeviceLike | None = None) -> T:
    """Copy every host tensor in `obj` to page-locked memory, if the target is CUDA.

    For any other target nothing is pinned and CUDA is not touched. In a DataLoader worker, or a
    process forked after CUDA started, `obj` is returned as it is.

    Args:
        obj: A tensor, or any nesting of containers.
        device: Where the batch is going. By default the current CUDA device, if there is one.

    Returns:
        A batch of the same classes as `obj`.

    Raises:
        ValueError: The device is unknown, or tensors are in a cycle or nested past 100 levels.

    Examples:
        >>> import torch, pinproto
        >>> pinproto.pin_memory({"x": torch.ones(2)}, "cpu")
        {'x': tensor([1., 1.])}
    """
    if cuda_is_off_limits():
        return obj
    target = pin_target(device)
    if target.type != "cuda":
        unpinned: T = Flat(obj, "pin_memory", warn=False).rebuild()
        return unpinned
    return pin_for_gpu(obj, target)


def record_stream(obj: object, stream: torch.Stream) -> None:
    """Tell torch's allocator that `stream` uses every CUDA tensor in `obj`.

    Args:
        obj: A tensor, or any nesting of containers. Host tensors are ignored.
        stream: The stream that reads the batch, when another stream allocated it.

    Raises:
        TypeError: `stream` is not a stream.

    Examples:
        >>> import torch, pinproto
        >>> pinproto.record_stream({"x": torch.ones(2)}, torch.Stream("cpu"))
    """
    if not isinstance(stream, torch.Stream):
        raise TypeError(f"stream must be a torch.cuda.Stream, not {stream!r}")
    flat = Flat(obj, "record_stream")
    record(flat.tensors, stream)
    flat.call_methods(lambda call: call.method(call.obj, stream))


def pin_for_gpu(obj: T, gpu: torch.device, warn: bool = True) -> T:
    with selected(gpu):
        flat = Flat(obj, "pin_memory", warn=warn)
        pinned = pin_all(flat.tensors, flat.blame)
        if warn and any(map(is_, pinned, flat.tensors)):
            _warn_of_unpinnable(flat)
        if flat.calls:
            flat.call_methods(lambda call: call.method(call.obj, gpu))
        result: T = flat.rebuild(pinned)
    return result


def _warn_of_unpinnable(flat: Flat) -> None:
    for index, tensor in enumerate(flat.tensors):
        if (tensor.is_quantized or tensor.is_mkldnn) and tensor.is_cpu:
            kind = "quantized" if tensor.is_quantized else "MKL-DNN"
            return warn_caller(
                f"{flat.path(index)} cannot be pinned, since torch does not pin {kind} tensors. "
                "pinproto leaves it in pageable memory."
            )


def move_batch(
    obj: T, target: torch.device, options: MoveOptions, non_blocking: bool, protect: bool = False
) -> T:
    """`to`, for a resolved device and checked options.

    With `protect`, an object's own `to` runs on a copy, in case it works in place.
    """
    outer = _unpassed()
    if outer is not None:
        options = _combined(options, outer.options_for(obj))
    there = target if options.dtype is None and options.memory_format is None else None
    # An inner call sees only a part of the batch, so a name that it lacks is no mistake.
    flat = Flat(obj, "to", there, options.scope, target, check_names=outer is None)
    if protect:
        flat.call_methods(lambda call: private_copy(call.obj))
    moved: T = _finish(flat, target, options, non_blocking)
    return moved


def _combined(own: MoveOptions, outer: MoveOptions) -> MoveOptions:
    scope = own.scope.extended(outer.scope) if own.scope and outer.scope else None
    return MoveOptions(
        own.dtype or outer.dtype,
        scope or own.scope or outer.scope,
        own.keep_sharing or outer.keep_sharing,
        own.memory_format or outer.memory_format,
    )


def _finish(flat: Flat, target: torch.device, options: MoveOptions, non_blocking: bool) -> Any:
    moved = []
    if flat.tensors:
        moved = move(
            flat.tensors,
            target,
            options.dtype,
            non_blocking,
            flat.blame,
            uncast=flat.uncast,
            memory_format=options.memory_format,
            keep_sharing=options.keep_sharing,
        )
    if flat.calls:
        flat.call_methods(lambda call: call_own_to(call, call.obj, target, options, non_blocking))
    return flat.rebuild(moved, options.keep_sharing)


_to_outside_graph = outside_graph(to)
