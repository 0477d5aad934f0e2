"""Takes from a batch what its source may overwrite once it is asked for the next."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._compat.tensors import ignoring_subclasses, is_wrapper_subclass
from .._ops.move import pin_for_gpu
from .._transfer.forks import new_event
from .._transfer.pinning import is_pinned, pin_one
from .._tree.copies import private_copy
from .._tree.search import find_tensors


class Loan:
    """One batch that still belongs to its source. Use it with `gpu` selected.

    Attributes:
        lasts: Whether the source goes on before the batch is delivered.
        copies_on_gpu: The copies that were queued on the source's stream.
    """

    def __init__(self, gpu: torch.device, lasts: bool) -> None:
        self.lasts = lasts
        self.copies_on_gpu: list[Tensor] = []
        self._gpu, self._settled = gpu, False

    def settle(self, tensors: list[Tensor]) -> None:
        """Wait until the host may read these. A queued download may be writing a pinned one."""
        if self._settled or torch.accelerator.current_stream(self._gpu.index).query():
            self._settled = True
        elif any(map(is_pinned, tensors)):
            event = new_event()
            event.record(torch.cuda.current_stream(self._gpu))
            event.synchronize()
            self._settled = True

    def copy(self, tensor: Tensor) -> Tensor:
        """A copy in the same kind of memory."""
        if tensor.is_cuda:
            self.copies_on_gpu.append(copy := tensor.clone())
            return copy
        self.settle([tensor])
        return pin_one(tensor.clone(), _no_blame) if is_pinned(tensor) else tensor.clone()

    def take_tensors(self, tensors: list[Tensor]) -> list[Tensor]:
        """The tensors to upload. One that is there already would otherwise stay the source's."""
        self.settle(tensors)
        if not self.lasts:
            return tensors
        return [self.copy(t) if t.is_cuda and t.device == self._gpu else t for t in tensors]

    def take_object(self, obj: Any) -> Any:
        """A pinned copy of an object that has its own `to`, which may work in place."""
        theirs = strided_tensors_in(obj)
        self.settle(theirs)
        pinned = pin_for_gpu(private_copy(obj), self._gpu, warn=False)
        with ignoring_subclasses():
            objects = set(map(id, theirs))
            storages = {id(tensor.untyped_storage()) for tensor in theirs}
            for tensor in strided_tensors_in(pinned):
                shared = id(tensor) not in objects and id(tensor.untyped_storage()) in storages
                # A copy from pinned memory is still running after `to` has returned.
                if shared and (self.lasts or is_pinned(tensor)):
                    tensor.data = self.copy(tensor.data)
        return pinned


def strided_tensors_in(obj: Any) -> list[Tensor]:
    """Every tensor with memory of its own that a search of `obj` finds, at any depth."""
    return [
        tensor
        for _, tensor in find_tensors(obj)
        if tensor.layout is torch.strided and not is_wrapper_subclass(type(tensor))
    ]


def _no_blame(error: BaseException, tensor: Tensor) -> None:
    pass
