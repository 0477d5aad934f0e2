"""Pickles a batch without its data. Pickle finds the tensors, in objects of any kind."""

from __future__ import annotations

import io
import pickle
import sys
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from operator import methodcaller
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor

from .._compat.tensors import ignoring_subclasses, is_wrapper_subclass, make_subclass
from .._tree.attributes import state_of
from .memory import LARGE_BYTES

Reducer: TypeAlias = Callable[[Any], Any]

_PROTOCOL = 5
_reduce_itself: Reducer = methodcaller("__reduce_ex__", _PROTOCOL)
_PICKLING_HOOKS = "__reduce_ex__", "__reduce__", "__getstate__", "__setstate__"
_MOST_CLASSES = 4096  # some programs make a class per batch


class BatchPickler(dict[type, Reducer]):
    """After `dumps`, its lists hold what the pickle refers to. It is also its dispatch table."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.arrays: list[memoryview] = []
        self.by_torch: dict[int, Any] = {}

    def dumps(self, batch: object) -> memoryview:
        stream = io.BytesIO()
        pickler = pickle.Pickler(stream, _PROTOCOL, buffer_callback=self._keeps_in_band)
        pickler.dispatch_table = self
        pickler.dump(batch)
        return stream.getbuffer()

    def forget_batch(self) -> None:
        self.tensors, self.arrays, self.by_torch = [], [], {}
        if len(self) > _MOST_CLASSES:
            self.clear()

    def __missing__(self, cls: type) -> Reducer:
        reducer = _registered_reducer(cls)
        if cls is Tensor:
            reducer = self._reduce_tensor
        elif issubclass(cls, Tensor) and _pickles_as_a_tensor(cls):
            reducer = self._reduce_labelled
        elif cls is torch.UntypedStorage:
            reducer = self._leave_to_torch
        elif cls is getattr(sys.modules.get("numpy"), "ndarray", None):
            reducer = _reduce_array
        elif reducer is None and issubclass(cls, type):
            raise KeyError(cls)  # a class is pickled by its name
        self[cls] = reducer or _reduce_itself
        return self[cls]

    def _reduce_tensor(self, tensor: Tensor) -> Any:
        if tensor.__dict__ or tensor.requires_grad:
            return self._reduce_labelled(tensor)
        if tensor.layout is not torch.strided or tensor.is_nested:
            return _reduce_as_torch_does(tensor)  # its parts come back here
        tensors = self.tensors
        tensors.append(tensor)
        return entry, (len(tensors) - 1,)

    def _reduce_labelled(self, tensor: Tensor) -> Any:
        """Reduce one that has a class, attributes or `requires_grad` as well as data."""
        cls = type(tensor)
        with ignoring_subclasses():
            if not tensor.is_leaf:
                return _reduce_as_torch_does(tensor)  # which refuses, and says why
            parts = cls, make_subclass(Tensor, tensor, False), tensor.requires_grad
        return labelled, parts, state_of(cls).read(tensor) or None, None, None, set_attributes

    def _leave_to_torch(self, storage: torch.UntypedStorage) -> Any:
        self.by_torch[len(self.tensors)] = storage
        self.tensors.append(NOTHING)
        return entry, (len(self.tensors) - 1,)

    def _keeps_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        data = buffer.raw()
        if data.nbytes < LARGE_BYTES:
            return True
        self.arrays.append(data)
        return False


# Holds the place in the table of an entry whose data travels in another way.
NOTHING = torch.empty(0, dtype=torch.uint8, device="cpu")


def _registered_reducer(cls: type) -> Reducer | None:
    """What `copyreg` or `multiprocessing` was told to use."""
    return ForkingPickler(io.BytesIO()).dispatch_table.get(cls)


def _reduce_as_torch_does(tensor: Tensor) -> Any:
    return (_registered_reducer(Tensor) or _reduce_itself)(tensor)


def _reduce_array(array: Any) -> Any:
    # Torch's transport makes an array writable too.
    return _reduce_itself(array if array.flags.writeable else array.copy(order="K"))


def _pickles_as_a_tensor(cls: type[Tensor]) -> bool:
    return cls is torch.nn.Parameter or (
        not is_wrapper_subclass(cls)
        and all(getattr(cls, hook) is getattr(Tensor, hook) for hook in _PICKLING_HOOKS)
    )


def set_attributes(tensor: Tensor, attributes: dict[str, Any]) -> None:
    state_of(type(tensor)).write(tensor, attributes)


# Pickle stores a function by its name. The reader supplies the real ones for these two.
def entry(position: int) -> NoReturn:
    raise pickle.UnpicklingError("this pickle can only be read beside its table")


def labelled(cls: type[Tensor], data: Tensor, requires_grad: bool) -> NoReturn:
    entry(0)
