"""Tensor subclasses, names and sparse layouts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import private

_C: Any = torch._C
ignoring_subclasses = private("torch._C:DisableTorchFunctionSubclass")
# Unlike `as_subclass`, it makes no view.
make_subclass: Callable[[Any, Tensor, bool], Tensor] = private("torch:Tensor._make_subclass")
_sent = private("torch.multiprocessing.reductions:shared_cache", {})
_FEW_SENT = 128  # torch itself sweeps when there are more
# Named tensors exist in older releases only.
has_names: Callable[[Tensor], bool] | None = getattr(Tensor, "has_names", None)


def is_wrapper_subclass(cls: type[Tensor]) -> bool:
    """Whether the class defines its own operators, so that its storage may not be its data."""
    return cls.__torch_dispatch__ is not Tensor.__torch_dispatch__


def intercepts_functions(cls: type[Tensor]) -> bool:
    hook: Any = cls.__torch_function__
    stock: Any = Tensor.__torch_function__
    return getattr(hook, "__func__", hook) not in (stock.__func__, _C._disabled_torch_function_impl)


def sparse_components(tensor: Tensor) -> tuple[Tensor, ...]:
    if tensor.is_sparse:  # the public getters raise unless the tensor is coalesced
        return tensor._indices(), tensor._values()
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()


def free_sent_storages() -> None:
    """Finish freeing the dead storages that were once sent to another process.

    Torch keeps weak references to them, which in older releases keep their attributes alive.
    """
    # The collector may run this on a thread that holds the lock.
    if 0 < len(_sent) <= _FEW_SENT and _sent.lock.acquire(blocking=False):
        try:
            _sent.free_dead_references()
        finally:
            _sent.lock.release()
