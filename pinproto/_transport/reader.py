"""The main process's side: turns a leased slot back into a batch."""

from __future__ import annotations

import ctypes
import io
import pickle
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._compat.tensors import ignoring_subclasses, make_subclass
from .._devices import CPU
from .._tree.attributes import state_of
from .collector import collector_paused
from .leases import Lease
from .memory import Receipt

Layout = tuple[torch.dtype, tuple[int, ...], tuple[int, ...], int]  # dtype, shape, strides, bytes


class Parcel:
    """A batch that is still in its slot."""

    def __init__(self, receipt: Receipt, lease: Lease) -> None:
        self._receipt, self._lease = receipt, lease
        self._window = lease.window(0, receipt.end)
        self._borrowed: list[weakref.ref[Tensor]] = []

    def open(self) -> Any:
        """The batch, for the user to keep."""
        return _Unpickler(self, lend=self._lease.start_lending()).load()

    def open_pinned(self, gpu: torch.device) -> tuple[Any, Tensor] | None:
        """The batch with every tensor in page-locked memory, and the bytes of the small ones.

        Torch does not track that memory. Keep the parcel until the copies from it have ended,
        and call `detach_survivors` before the user sees any of the batch. If the slot cannot be
        page-locked, return None.
        """
        if not self._lease.page_lock(gpu):
            return None
        start, end = self._receipt.small_start, self._receipt.pickle_start
        small = torch.frombuffer(self._window, dtype=torch.uint8)[start:end]
        return _BorrowingUnpickler(self, lend=False).load(), small

    def detach_survivors(self) -> None:
        """Give each tensor of `open_pinned` that is still alive its own memory, in place."""
        with ignoring_subclasses():
            for reference in self._borrowed:
                if (tensor := reference()) is not None:
                    tensor.data = tensor.clone()
        self._borrowed = []


class _Unpickler(pickle.Unpickler):
    def __init__(self, parcel: Parcel, lend: bool) -> None:
        self.parcel, self.lend = parcel, lend
        self.small_start = parcel._receipt.small_start
        self.small_address = ctypes.addressof(parcel._window) + self.small_start
        self.bytes = memoryview(parcel._window).cast("B")
        stream = io.BytesIO(self.bytes[parcel._receipt.pickle_start : parcel._receipt.end])
        arrays = [self.array(*place) for place in pickle.load(stream)]
        super().__init__(stream, buffers=arrays)

    def load(self) -> Any:
        with collector_paused():
            try:
                return super().load()
            finally:  # the memo holds our own methods: a cycle that would keep the lease
                self.memo.clear()

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and name.endswith("_tensor"):
            return getattr(self, name)
        return super().find_class(module, name)

    def array(self, offset: int, nbytes: int) -> Any:
        if not self.lend:
            return bytearray(self.bytes[offset : offset + nbytes])
        window = self.parcel._lease.window(offset, offset + nbytes)
        return memoryview(window).cast("B")[offset : offset + nbytes]

    def small_tensor(self, layout: Layout, offset: int) -> Tensor:
        dtype, shape, stride, nbytes = layout
        tensor = torch.empty_strided(shape, stride, dtype=dtype, device=CPU)
        ctypes.memmove(tensor.data_ptr(), self.small_address + offset, nbytes)
        return tensor

    def large_tensor(self, layout: Layout, offset: int) -> Tensor:
        if not self.lend:
            return self.small_tensor(layout, offset - self.small_start)
        return _view(self.parcel._lease.window(offset, offset + layout[3]), layout, offset)

    def wrapped_tensor(
        self, cls: type[Tensor], requires_grad: bool, read: Callable[..., Tensor], place: Any
    ) -> Tensor:
        return make_subclass(cls, read(*place), requires_grad)


class _BorrowingUnpickler(_Unpickler):
    def small_tensor(self, layout: Layout, offset: int) -> Tensor:
        if not layout[3]:
            return super().small_tensor(layout, offset)
        return self.large_tensor(layout, self.small_start + offset)

    def large_tensor(self, layout: Layout, offset: int) -> Tensor:
        tensor = _view(self.parcel._window, layout, offset)
        self.parcel._borrowed.append(weakref.ref(tensor))
        return tensor

    def wrapped_tensor(
        self, cls: type[Tensor], requires_grad: bool, read: Callable[..., Tensor], place: Any
    ) -> Tensor:
        if requires_grad:  # the graph will refer to it, so it cannot be borrowed
            return make_subclass(cls, read(*place).clone(), True)
        tensor = make_subclass(cls, read(*place), False)
        self.parcel._borrowed.append(weakref.ref(tensor))
        return tensor


def _view(window: Any, layout: Layout, offset: int) -> Tensor:
    """A tensor whose storage is just its own bytes of the slot."""
    dtype, shape, stride, nbytes = layout
    flat = torch.frombuffer(window, dtype=dtype, count=nbytes // dtype.itemsize, offset=offset)
    return flat if stride == (1,) else flat.as_strided_(shape, stride)


def set_attributes(tensor: Tensor, attributes: dict[str, Any]) -> None:
    state_of(type(tensor)).write(tensor, attributes)


# Pickle stores a function by its name. These three stand for the unpickler's methods.
def small_tensor(*layout: Any) -> NoReturn:
    raise pickle.UnpicklingError("this pickle can only be read from its slot")


def large_tensor(*layout: Any) -> NoReturn:
    small_tensor()


def wrapped_tensor(*layout: Any) -> NoReturn:
    small_tensor()
