"""One tensor at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeAlias

import torch
from torch import Tensor

from .._compat.tensors import is_wrapper_subclass, sparse_components

# Told which tensor an error came from, so that the caller can add its path.
Blame: TypeAlias = Callable[[BaseException, Tensor], None]


def cast_for(tensor: Tensor, dtype: torch.dtype | None) -> torch.dtype | None:
    return dtype if dtype is not None and tensor.is_floating_point() else None


def move_one(
    tensor: Tensor,
    device: torch.device,
    dtype: torch.dtype | None,
    non_blocking: bool,
    blame: Blame,
) -> Tensor:
    try:
        return tensor.to(device, dtype and cast_for(tensor, dtype), non_blocking)
    except Exception as error:
        blame(error, tensor)
        raise


def wait_for(gpu: int) -> None:
    """Block until the GPU's current stream has run dry."""
    torch.accelerator.current_stream(gpu).synchronize()


def is_ordinary(tensor: Tensor) -> bool:
    """Whether the tensor is nothing but strided bytes."""
    return (
        type(tensor) is Tensor
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
    )


def pieces(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The strided tensors that hold these tensors' memory, such as a jagged one's offsets."""
    found = []
    for tensor in tensors:
        cls = type(tensor)
        if cls is not Tensor and is_wrapper_subclass(cls):
            names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
            parts = (getattr(tensor, name) for name in names)
            found += pieces(part for part in parts if isinstance(part, Tensor))
        elif tensor.layout is torch.strided:
            found.append(tensor.values() if tensor.is_nested else tensor)
        elif not tensor.is_mkldnn:
            found += sparse_components(tensor)
    return found


def span(tensor: Tensor) -> int:
    """Elements of storage from the tensor's first to its last."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.numel()
    return 1 + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill their span once each, in any order of dimensions."""
    if tensor.is_contiguous():
        return True
    expected = 1
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and step != expected:
            return False
        expected *= size
    return True
