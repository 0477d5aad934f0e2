"""To a GPU, from the host or from another GPU."""

from __future__ import annotations

from collections import deque
from typing import Any

import torch
from torch import Tensor

from .._compat.transfer import is_transforming, moving_bytes
from .._devices import selected
from . import limits
from .packing import make_packs
from .pinning import host_buffer, pin_one
from .single import Blame, cast_for, is_dense, is_ordinary, move_one


def upload(
    tensors: list[Tensor],
    device: torch.device,
    dtype: torch.dtype | None,
    blame: Blame,
    stage_all: bool = False,
) -> list[Tensor]:
    """Queue the copies on the current stream, without waiting. A pageable source is read now.

    With `stage_all`, everything goes through pinned memory, however much that takes.
    """
    moved: list[Any] = [None] * len(tensors)
    if len(tensors) >= limits.MIN_TENSORS and not is_transforming():
        with selected(device), moving_bytes():
            # A graph would replay the copy from a staging buffer, not from the sources.
            if not torch.cuda.is_current_stream_capturing():
                _upload_packs(tensors, device, dtype, moved, stage_all)
    for index, done in enumerate(moved):
        if done is None:
            tensor = tensors[index]
            if stage_all and tensor.is_cpu:
                tensor = _upload_pinned(tensor, device, blame)
            moved[index] = move_one(tensor, device, dtype, True, blame)
    return moved


def _upload_pinned(tensor: Tensor, device: torch.device, blame: Blame) -> Tensor:
    # Torch would fill gaps, or cast, into a pageable temporary.
    has_gaps = is_ordinary(tensor) and not is_dense(tensor)
    pinned = pin_one(tensor.clone() if has_gaps else tensor, blame)
    return move_one(pinned, device, None, True, lambda error, _: blame(error, tensor))


def _upload_packs(
    tensors: list[Tensor],
    device: torch.device,
    dtype: torch.dtype | None,
    moved: list[Any],
    stage_all: bool,
) -> None:
    staged = 0
    for pack in make_packs(tensors, device):
        if pack.device.type == "cpu":
            # Reusing a pinned buffer would take a wait, so past the limit the driver stages.
            staged += pack.nbytes
            pinned = stage_all or staged <= limits.STAGING_BYTES
            flat = pack.write_to(host_buffer(pack.numel, pack.dtype, pinned))
        else:
            flat = pack.flat()
        flat = flat.to(device, non_blocking=True).to(device, cast_for(flat, dtype))
        deque(map(moved.__setitem__, pack.indexes, pack.unpack(flat)), 0)
