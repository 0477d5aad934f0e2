"""Uploads tensors that already lie side by side in page-locked memory, with no host copy."""

from __future__ import annotations

from collections import defaultdict, deque
from typing import Any

import torch
from torch import Tensor

from .._compat.transfer import moving_bytes
from .convert import Cast
from .packing import PACKABLE_DTYPES, as_batched, separate
from .single import Blame, is_dense
from .upload import upload_settled


def upload_with_region(
    tensors: list[Tensor],
    region: Tensor,
    device: torch.device,
    cast: Cast,
    blame: Blame,
) -> list[Tensor]:
    """Like `upload_settled`, with one copy for all the tensors inside the byte tensor `region`."""
    start = region.data_ptr()
    end = start + region.nbytes
    groups: defaultdict[tuple[torch.dtype, bool, bool], list[int]] = defaultdict(list)
    outside = []
    for index, tensor in enumerate(tensors):
        if (
            type(tensor) is Tensor
            and tensor.layout is torch.strided
            and not (tensor.is_nested or tensor.is_conj() or tensor.is_neg())
            and not tensor.requires_grad
            and start <= tensor.data_ptr() < end
            and tensor.dtype in PACKABLE_DTYPES
        ):
            # One tensor with gaps would send its whole group down the slow kernel.
            groups[tensor.dtype, is_dense(tensor), index in cast.exempt].append(index)
        else:
            outside.append(index)
    moved: list[Any] = [None] * len(tensors)
    if groups:
        with moving_bytes():
            uploaded = region.to(device, non_blocking=True)
            for (source_dtype, _, _), indexes in groups.items():
                size = source_dtype.itemsize
                flat = uploaded[: region.nbytes // size * size].view(source_dtype)
                flat = flat.to(device, cast.at(indexes[0], flat))
                cut = as_batched(flat).as_strided
                views = [
                    cut(t.shape, t.stride(), (t.data_ptr() - start) // size)
                    for t in map(tensors.__getitem__, indexes)
                ]
                deque(map(moved.__setitem__, indexes, separate(views, flat.dtype)), 0)
    exempt = {at for at, index in enumerate(outside) if index in cast.exempt}
    rest = upload_settled([tensors[i] for i in outside], device, Cast(cast.dtype, exempt), blame)
    deque(map(moved.__setitem__, outside, rest), 0)
    return moved
