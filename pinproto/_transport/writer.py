"""The worker's side: writes one batch into a slot."""

from __future__ import annotations

import ctypes
import io
import pickle
import sys
from collections.abc import Sequence
from functools import cached_property, lru_cache
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor

from .._compat.tensors import has_names, ignoring_subclasses, is_wrapper_subclass
from .._transfer.single import span
from .._tree.attributes import state_of
from .memory import LARGE_BYTES, PAGE, SharedMap, align
from .reader import Layout, large_tensor, set_attributes, small_tensor, wrapped_tensor
from .slots import Slot, SlotPool

# A tensor this large that is in shared memory already is cheaper to send by torch's transport.
_SHARED_BYTES = 2 << 20


class Writer:
    """Lays a batch out in a slot. Pickle finds the tensors, in objects of any kind."""

    def __init__(self, pool: SlotPool) -> None:
        self._pool = pool
        self.large_end = PAGE
        self.small_size = 0
        self.needs_worker = False  # some part travels by torch's transport, as a descriptor
        self.stacked_bytes = self.stacked_bytes_sent = 0
        self._layouts: dict[Layout, Layout] = {}
        # Offset and length. The mapping is kept so that nothing else can be given its addresses.
        self._stacked: list[tuple[SharedMap, int, int]] = []
        self._small: list[tuple[int, Tensor, int]] = []  # offset, source, length
        self._large: list[tuple[int, Tensor, int]] = []
        self._arrays: list[tuple[int, memoryview]] = []

    @cached_property
    def slot(self) -> Slot:
        return self._pool.take()

    def empty(self, shape: Sequence[int], dtype: torch.dtype, numel: int) -> Tensor:
        """A large tensor inside the slot, which `write` will not have to copy."""
        nbytes = numel * dtype.itemsize
        offset = self._claim(nbytes)
        self.slot.reserve(offset + nbytes)
        flat = torch.frombuffer(self.slot.window(), dtype=dtype, count=numel, offset=offset)
        self._stacked.append((self.slot.map, offset, nbytes))
        self.stacked_bytes += nbytes
        return flat.as_strided_(shape, torch.empty(shape, device="meta").stride())

    def write(self, batch: Any) -> tuple[int, int, int]:
        """Return where the small tensors start, where the pickle starts, and where it ends."""
        stream = io.BytesIO()
        pickler = _Pickler(stream, protocol=5, buffer_callback=self._place_array)
        pickler.dispatch_table = ForkingPickler(stream).dispatch_table
        pickler.writer = self
        pickler.dump(batch)
        # A second pickle, since the arrays' places are known only now.
        places = pickle.dumps([(offset, data.nbytes) for offset, data in self._arrays])

        small_start = self.large_end
        pickle_start = small_start + self.small_size
        end = pickle_start + len(places) + stream.tell()
        self.slot.reserve(end)
        address, memmove = self.slot.map.address, ctypes.memmove
        with ignoring_subclasses():
            for start, copies in (address, self._large), (address + small_start, self._small):
                for offset, tensor, nbytes in copies:
                    memmove(start + offset, tensor.data_ptr(), nbytes)
        target = memoryview(self.slot.map.window()).cast("B")
        pickles = (pickle_start, memoryview(places)), (end - stream.tell(), stream.getbuffer())
        for offset, data in (*self._arrays, *pickles):
            target[offset : offset + data.nbytes] = data
        self._small, self._large, self._layouts = [], [], {}
        return small_start, pickle_start, end

    def reduce_tensor(self, tensor: Tensor) -> Any:
        """Reduce a tensor's data, or return NotImplemented to leave it to torch."""
        if (
            tensor.layout is not torch.strided
            or not tensor.is_cpu
            or tensor.is_nested
            or tensor.is_quantized
            or (has_names and has_names(tensor))
        ):
            return NotImplemented
        nbytes = tensor.nbytes
        if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            tensor = tensor.resolve_conj().resolve_neg()
            if span(tensor) > 2 * tensor.numel():  # do not drag a large base along
                tensor = tensor.clone()
            nbytes = span(tensor) * tensor.element_size()
        layout = tensor.dtype, tuple(tensor.shape), tensor.stride(), nbytes
        layout = self._layouts.setdefault(layout, layout)  # pickle writes a repeated object once
        if nbytes < LARGE_BYTES:
            offset = self.small_size
            self.small_size = (offset + nbytes + 15) & -16
            self._small.append((offset, tensor, nbytes))
            return small_tensor, (layout, offset)
        for mapping, offset, length in self._stacked:
            if 0 <= (inside := tensor.data_ptr() - mapping.address - offset) < length:
                self.stacked_bytes_sent += nbytes
                return large_tensor, (layout, offset + inside)
        if nbytes >= _SHARED_BYTES and tensor.is_shared():  # type: ignore[no-untyped-call]
            return NotImplemented
        offset = self._claim(nbytes)
        self._large.append((offset, tensor, nbytes))
        return large_tensor, (layout, offset)

    def reduce_special_tensor(self, tensor: Tensor) -> Any:
        """Reduce one that has a class, attributes or `requires_grad` as well."""
        cls = type(tensor)
        if not _pickles_as_a_tensor(cls):
            return NotImplemented
        with ignoring_subclasses():
            requires_grad = tensor.requires_grad
            # Torch refuses a tensor that has a graph, and says why.
            data = self.reduce_tensor(tensor) if tensor.is_leaf else NotImplemented
        if data is NotImplemented:
            return NotImplemented
        attributes = state_of(cls).read(tensor) or None
        return wrapped_tensor, (cls, requires_grad, *data), attributes, None, None, set_attributes

    def _place_array(self, buffer: pickle.PickleBuffer) -> bool:
        data = buffer.raw()
        if data.nbytes < LARGE_BYTES:
            return True  # stays inside the pickle
        self._arrays.append((self._claim(data.nbytes), data))
        return False

    def _claim(self, nbytes: int) -> int:
        offset = self.large_end
        self.large_end = align(offset + nbytes, PAGE)
        return offset


class _Pickler(pickle.Pickler):
    writer: Writer

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if cls is Tensor and not (obj.__dict__ or obj.requires_grad):
            return self.writer.reduce_tensor(obj)
        if issubclass(cls, Tensor):
            return self.writer.reduce_special_tensor(obj)
        if cls is torch.TypedStorage or cls is torch.UntypedStorage:
            self.writer.needs_worker = True
        elif cls.__name__ == "ndarray" and "numpy" in sys.modules and not obj.flags.writeable:
            return obj.copy(order="K").__reduce_ex__(5)  # torch's transport makes it writable too
        return NotImplemented


@lru_cache(maxsize=1024)
def _pickles_as_a_tensor(cls: type[Tensor]) -> bool:
    hooks = "__reduce_ex__", "__reduce__", "__getstate__", "__setstate__"
    return cls is torch.nn.Parameter or (
        not is_wrapper_subclass(cls) and all(getattr(cls, h) is getattr(Tensor, h) for h in hooks)
    )
