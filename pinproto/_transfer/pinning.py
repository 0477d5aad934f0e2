"""Page-locked memory, and what happens when there is none to be had.

Call these with the target GPU selected, or GPU 0 may get a context.
"""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from .._compat.tensors import is_wrapper_subclass
from .._tree.diagnostics import warn_caller
from .single import Blame, is_dense, pieces


@cache
def warn_pinning_failed() -> None:
    warn_caller(
        "pinproto could not page-lock host memory, and goes on with pageable memory. "
        "Results are the same, but transfers are slower."
    )


def is_pinning_failure(error: RuntimeError) -> bool:
    """Recognise a refusal to page-lock, and warn about the first."""
    refused = any(
        cause in str(error)
        for cause in ("out of memory", "OS call failed", "invalid argument", "not supported")
    ) and ("CUDA error" in str(error) or "HIP error" in str(error))
    if refused:
        warn_pinning_failed()
    return refused


def is_pinned(tensor: Tensor) -> bool:
    """Whether any of the tensor's memory is."""
    if not tensor.is_cpu or tensor.is_quantized:
        return False
    if type(tensor) is Tensor and tensor.layout is torch.strided:
        return tensor.is_pinned()
    return any(piece.is_pinned() for piece in pieces([tensor]))


def host_buffer(numel: int, dtype: torch.dtype, pinned: bool) -> Tensor:
    try:
        return torch.empty(numel, dtype=dtype, device="cpu", pin_memory=pinned)
    except RuntimeError as error:
        if not is_pinning_failure(error):
            raise
        return host_buffer(numel, dtype, pinned=False)


def pin_all(tensors: list[Tensor], blame: Blame) -> list[Tensor]:
    try:
        if all(type(t) is Tensor and t.is_cpu and t.is_contiguous() for t in tensors):
            return list(map(Tensor.pin_memory, tensors))
    except RuntimeError:
        pass  # one at a time, which tells what can be left and whom to blame
    return [pin_one(tensor, blame) for tensor in tensors]


def pin_one(tensor: Tensor, blame: Blame, dense: bool = False) -> Tensor:
    """With `dense`, a pinned tensor with gaps is copied too, as its upload would not be direct."""
    if not tensor.is_cpu or tensor.is_quantized or tensor.is_mkldnn:
        return tensor
    try:
        if type(tensor) is not Tensor and is_wrapper_subclass(type(tensor)):
            return tensor  # it names no inner tensors, and has no data of its own
        strided = tensor.layout is torch.strided and not tensor.is_nested
        if strided and not is_dense(tensor) and (dense or not tensor.is_pinned()):
            # Torch would refuse an expanded tensor, and pin the gaps of a sliced one.
            return tensor.clone().pin_memory()
        return tensor.pin_memory()
    except Exception as error:
        if isinstance(error, RuntimeError) and is_pinning_failure(error):
            return tensor
        blame(error, tensor)
        raise
