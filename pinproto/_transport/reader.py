"""The main process's side: turns leased slots back into a batch."""

from __future__ import annotations

import io
import pickle
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .._compat.tensors import ignoring_subclasses, make_subclass
from . import pickling
from .collector import collector_paused
from .leases import Sender, may_lend
from .package import Package, Table

_FEW_OBJECTS_BYTES = 1024  # of pickle


class Parcel:
    """A batch that is still in its slots. Dropping it gives them back."""

    def __init__(self, sender: Sender, package: Package) -> None:
        sender.update(package)
        self._package = package._replace(new_slots={}) if package.new_slots else package
        used = package.large
        self.nbytes = package.end + sum(used.values())
        if package.by_torch:
            self.nbytes += sum(map(_size, package.by_torch.values()))
        if type(package.bundle) is int:
            used = used | {package.bundle: package.end}
        self.slots = {number: sender.slots[number] for number in used}
        self._leases = {number: slot.lease(used[number]) for number, slot in self.slots.items()}
        bundle = self._leases[package.bundle] if isinstance(package.bundle, int) else package.bundle
        self._bundle = memoryview(bundle).cast("B")
        self._borrowed: list[weakref.ref[Tensor]] = []

    @property
    def is_all_in_slots(self) -> bool:
        return isinstance(self._package.bundle, int) or not self._package.batch_start

    @property
    def has_parts_by_torch(self) -> bool:
        return bool(self._package.by_torch)

    def open(self) -> Any:
        """The batch, for the user to keep."""
        if self._package.end - self._package.batch_start < _FEW_OBJECTS_BYTES:
            return self._unpickle(borrow=False)
        with collector_paused():
            return self._unpickle(borrow=False)

    def borrow(self) -> tuple[Any, Tensor]:
        """The batch with every tensor as a view of its slot, and the bytes of the small ones.

        Call `detach_survivors` before the user sees any of it.
        """
        small = torch.frombuffer(self._bundle, dtype=torch.uint8)[: self._package.batch_start]
        return self._unpickle(borrow=True), small

    def detach_survivors(self) -> None:
        """Give each borrowed tensor that is still alive its own memory, in place."""
        copies: dict[int, UntypedStorage] = {}
        with ignoring_subclasses():
            for tensor in [t for reference in self._borrowed if (t := reference()) is not None]:
                storage = tensor.untyped_storage()
                if storage.data_ptr() not in copies:
                    copies[storage.data_ptr()] = storage.clone()  # type: ignore[no-untyped-call]
                layout = int(tensor.storage_offset()), tensor.shape, tensor.stride()
                tensor.data = _view(copies[storage.data_ptr()], tensor.dtype, *layout)
        self._borrowed = []

    def _unpickle(self, borrow: bool) -> Any:
        package, bundle = self._package, self._bundle
        table = Table._make(pickle.loads(bundle[package.table_start : package.end]))
        entries: list[Any] = []
        append, frombuffer = entries.append, torch.frombuffer
        for dtype, shape, stride, nbytes, place in zip(*table[:5], strict=True):
            if not nbytes:
                append(torch.empty_strided(shape, stride, dtype=dtype, device="cpu"))
                continue
            if place < 0:
                memory = self._large(place, nbytes, borrow)
            else:
                memory = bundle[place : place + nbytes]
                memory = memory if borrow else bytearray(memory)  # type: ignore[assignment]
            tensor = frombuffer(memory, dtype=dtype)
            # `share_memory_()` swaps a storage's data pointer, which would let go of the memory
            # under a running kernel or a NumPy view. An attribute lasts as long as the storage.
            tensor.untyped_storage()._pinproto_memory = memory  # type: ignore[attr-defined]
            append(tensor if stride == (1,) else tensor.as_strided_(shape, stride))
        for view in table.views:
            storage = entries[view.base].untyped_storage()
            entries[view.position] = _view(
                storage, view.dtype, view.offset, view.shape, view.stride
            )
        if borrow:
            self._borrowed = list(map(weakref.ref, entries))
        for position, carried in package.by_torch.items():
            entries[position] = carried
        unpickler = _Unpickler(
            io.BytesIO(bundle[package.batch_start : package.table_start]),
            buffers=[self._array(*array) for array in table.arrays],
        )
        labelled = self._label_borrowed if borrow else make_subclass
        unpickler.supplied = {"entry": entries.__getitem__, "labelled": labelled}
        return unpickler.load()

    def _large(self, place: int, nbytes: int, borrow: bool) -> memoryview:
        data = memoryview(self._leases[~place]).cast("B")[:nbytes]
        # Torch does not track a locked slot, so the user's own uploads from it would be unsafe.
        if borrow or (may_lend() and not self.slots[~place].is_locked):
            return data
        return memoryview(bytearray(data))

    def _array(self, place: int, nbytes: int) -> memoryview | bytearray:
        if place < 0:
            return self._large(place, nbytes, borrow=False)
        return bytearray(self._bundle[place : place + nbytes])

    def _label_borrowed(self, cls: type[Tensor], data: Tensor, requires_grad: bool) -> Tensor:
        if requires_grad:  # the graph will refer to it, so it cannot be borrowed
            return make_subclass(cls, data.clone(), True)
        tensor = make_subclass(cls, data, False)
        if _is_strided(data) and hasattr(data.untyped_storage(), "_pinproto_memory"):
            self._borrowed.append(weakref.ref(tensor))
        return tensor


class _Unpickler(pickle.Unpickler):
    supplied: dict[str, Callable[..., Any]]

    def find_class(self, module: str, name: str) -> Any:
        if module == pickling.__name__ and name in self.supplied:
            return self.supplied[name]
        return super().find_class(module, name)


def _size(carried: Tensor | UntypedStorage) -> int:
    return carried.nbytes if isinstance(carried, Tensor) else carried.nbytes()


def _is_strided(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def _view(
    storage: UntypedStorage,
    dtype: torch.dtype,
    offset: int,
    shape: tuple[int, ...],
    stride: tuple[int, ...],
) -> Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, offset, shape, stride)
