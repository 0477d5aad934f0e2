"""Batched copies, and the modes that a coalesced transfer must respect."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import private

_C: Any = torch._C
flatten: Callable[[Sequence[Tensor]], Tensor] = private("torch._C:_nn.flatten_dense_tensors")
unflatten: Callable[[Tensor, Sequence[Tensor]], Sequence[Tensor]] = private(
    "torch._C:_nn.unflatten_dense_tensors"
)
copy_all: Callable[[list[Tensor], list[Tensor]], None] = private("torch:_foreach_copy_")


def _allocate_and_copy(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    copies = list(map(torch.empty_like, tensors))
    copy_all(copies, list(tensors))
    return copies


# On a GPU, one launch per 64 or more dense tensors of one dtype.
clone_all: Callable[[Sequence[Tensor]], Sequence[Tensor]] = getattr(
    torch, "_foreach_clone", _allocate_and_copy
)


@contextmanager
def moving_bytes() -> Iterator[None]:
    """Switch off autograd's view tracking, which doubles the cost of a view, and autocast."""
    with _C._AutoDispatchBelowADInplaceOrView(), _C._DisableAutocast():
        yield


def strengthen(reference: weakref.ref[object]) -> object:
    """What the reference refers to. Older releases must be told that a storage has a new owner."""
    target = reference()
    if (take_ownership := getattr(target, "_fix_weakref", None)) is not None:
        take_ownership()
    return target


def is_transforming() -> bool:
    """Whether something records or rewrites each operation, and so must see `Tensor.to`."""
    return bool(
        _C._are_functorch_transforms_active()
        or _C._len_torch_dispatch_stack()
        or _C._is_tracing()
        or forward_ad._current_level >= 0
    )
