"""Picks the route for a list of tensors."""

from __future__ import annotations

import torch
from torch import Tensor

from .._compat.tensors import sparse_components
from .._devices import CPU
from .download import download
from .single import Blame, move_one, wait_for
from .upload import upload


def move(
    tensors: list[Tensor],
    device: torch.device,
    dtype: torch.dtype | None,
    non_blocking: bool,
    blame: Blame,
) -> list[Tensor]:
    if device == CPU:
        if any(tensor.is_cuda for tensor in tensors):
            return download(tensors, dtype, blame)
    elif device.type == "cuda":
        if len(tensors) == 1:
            return [move_one(tensors[0], device, dtype, non_blocking, blame)]
        moved = upload(tensors, device, dtype, blame)
        if not non_blocking and not all(tensor.is_cuda for tensor in tensors):
            wait_for(device.index)
        return moved
    return [move_one(tensor, device, dtype, False, blame) for tensor in tensors]


def record(tensors: list[Tensor], stream: torch.Stream) -> None:
    for tensor in tensors:
        if not tensor.is_cuda:
            continue
        if tensor.layout is torch.strided:
            (tensor.values() if tensor.is_nested else tensor).record_stream(stream)
        else:
            record(list(sparse_components(tensor)), stream)
