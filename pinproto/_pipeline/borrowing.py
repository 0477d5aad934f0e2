"""Takes from a batch what its source may overwrite once it is asked for the next."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._compat.tensors import ignoring_subclasses
from .._devices import current_stream
from .._ops.move import pin_for_gpu
from .._transfer.forks import new_event
from .._transfer.pinning import is_pinned, pin_one
from .._tree.copies import private_copy
from .._tree.handlers import OPAQUE, OwnMethod
from .._tree.lookup import handler_of
from .._tree.registry import REGISTRY
from .._tree.search import NEVER_DATA, SCALARS, contents, holds_data, search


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
        if not self._settled and any(map(is_pinned, tensors)):
            if not (stream := current_stream(self._gpu)).query():
                event = new_event()
                event.record(stream)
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
        pins_itself = isinstance(REGISTRY.handler(type(obj), "pin_memory"), OwnMethod)
        with ignoring_subclasses():
            objects = set(map(id, theirs))
            storages = {id(tensor.untyped_storage()) for tensor in theirs}
            for tensor in strided_tensors_in(pinned):
                if id(tensor) in objects or id(tensor.untyped_storage()) not in storages:
                    continue
                data = tensor.data
                if not pins_itself and (new := pin_one(data, _no_blame)) is not data:
                    tensor.data = new  # it lay deeper than `pin_memory` reaches
                elif self.lasts or is_pinned(data):  # an upload reads it after `to` has returned
                    tensor.data = self.copy(data)
        return pinned


def strided_tensors_in(obj: Any) -> list[Tensor]:
    """The tensors with memory of their own in `obj`, including those that no handler reaches."""
    found, queue, seen = [], [obj], {id(obj)}
    for current in queue:
        for _, _, value in contents(current):
            if type(value) in SCALARS or id(value) in seen or issubclass(type(value), NEVER_DATA):
                continue
            seen.add(id(value))
            if holds_data(value) and value.layout is torch.strided:
                found.append(value)
            # An object that nothing opens may refer to a whole dataset.
            if handler_of(value, "open") is not OPAQUE or search(value).tensors:
                queue.append(value)
    return found


def _no_blame(error: BaseException, tensor: Tensor) -> None:
    pass
