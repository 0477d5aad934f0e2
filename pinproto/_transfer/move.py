"""Picks the route for a list of tensors."""

from __future__ import annotations

from collections.abc import Set as AbstractSet

import torch
from torch import Tensor

from .._devices import CPU
from .convert import NO_CAST, Cast, reformat
from .download import download
from .sharing import SharedViews
from .single import Blame, move_one, pieces, wait_for
from .upload import upload


def move(
    tensors: list[Tensor],
    device: torch.device,
    dtype: torch.dtype | None,
    non_blocking: bool,
    blame: Blame,
    *,
    uncast: AbstractSet[int] = frozenset(),
    memory_format: torch.memory_format | None = None,
    keep_sharing: bool = False,
) -> list[Tensor]:
    """The tensors on `device`, in order. Those at the positions `uncast` keep their dtype."""
    cast = NO_CAST if dtype is None else Cast(dtype, uncast)
    if keep_sharing:
        shared = SharedViews(tensors, cast, blame)
        moved = shared.restore(
            _route(shared.distinct, device, shared.cast, non_blocking, shared.blame)
        )
    else:
        moved = _route(tensors, device, cast, non_blocking, blame)
    return moved if memory_format is None else reformat(moved, memory_format, blame, tensors)


def _route(
    tensors: list[Tensor], device: torch.device, cast: Cast, non_blocking: bool, blame: Blame
) -> list[Tensor]:
    if device == CPU:
        if any(tensor.is_cuda for tensor in tensors):
            return download(tensors, cast, blame)
    elif device.type == "cuda":
        if len(tensors) == 1:
            dtype = None if cast.exempt else cast.dtype
            return [move_one(tensors[0], device, dtype, non_blocking, blame)]
        moved = upload(tensors, device, cast, blame, may_wait=not non_blocking)
        if not non_blocking and not all(tensor.is_cuda for tensor in tensors):
            wait_for(device.index)
        return moved
    if cast.exempt:
        return [move_one(t, device, cast.at(i, t), False, blame) for i, t in enumerate(tensors)]
    dtype = cast.dtype
    return [move_one(tensor, device, dtype, False, blame) for tensor in tensors]


def record(tensors: list[Tensor], stream: torch.Stream) -> None:
    for piece in pieces(tensors):
        if piece.is_cuda:
            piece.record_stream(stream)
