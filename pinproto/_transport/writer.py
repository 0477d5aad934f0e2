"""The worker's side: lays one batch out in slots."""

from __future__ import annotations

import ctypes
import math
import pickle
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage

from .._compat.tensors import has_names
from .._transfer.single import span
from .._tree.search import SCALARS
from .memory import LARGE_BYTES
from .package import Package, Table, View
from .pickling import NOTHING, BatchPickler
from .slots import Sizing, Slot, SlotPool
from .views import stretches

T = TypeVar("T")

# A bundle up to this size is cheaper to send than to lease.
_INLINE_BYTES = 8 << 10
# Only these can be quantized or conjugate views.
_UNUSUAL = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}
_UNUSUAL |= {d for d in vars(torch).values() if isinstance(d, torch.dtype) and d.is_complex}
_dtype, _shape, _nbytes, _is_cpu = map(attrgetter, ("dtype", "shape", "nbytes", "is_cpu"))


class Writer:
    """For each batch: `start`, any number of `empty`, and then `write`."""

    def __init__(self, sizing: Sizing) -> None:
        self._pool, self._pickler = SlotPool(sizing), BatchPickler()
        # A bundle that will be page-locked is uploaded from its slot, however small it is.
        self._inline_tensors = not sizing.fills_at_once
        self._allocated: dict[int, Slot] = {}  # by address

    def start(self) -> None:
        self._pool.start()
        self._allocated = {}

    def rest(self) -> None:
        self._pool.rest()

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """An uninitialized tensor. A large one is in a slot, so that `write` need not copy it."""
        numel = math.prod(shape)
        nbytes = numel * dtype.itemsize
        if nbytes < LARGE_BYTES or (slot := self._pool.take(nbytes)) is None:
            return torch.empty(shape, dtype=dtype, device="cpu")
        self._allocated[slot.map.address] = slot
        strides = [1] * len(shape)
        for dim in range(len(shape) - 1, 0, -1):
            strides[dim - 1] = strides[dim] * shape[dim]
        flat = torch.frombuffer(slot.window(), dtype=dtype, count=numel)
        return flat.as_strided_(shape, strides)

    def write(self, batch: object, seal: Callable[[Package], T]) -> T:
        """Write the batch, and have `seal` pickle its package. Send what that returns."""
        try:
            package = self._write(self._pickler.dumps(batch))
        finally:
            self._pickler.forget_batch()
        try:
            return seal(package)
        except Exception:
            self._pool.start_over(package)
            raise

    def _write(self, pickled: memoryview) -> Package:
        tensors, by_torch = self._pickler.tensors, self._pickler.by_torch
        dtypes = list(map(_dtype, tensors))
        views: list[View] = []
        if by_torch or not _are_simple(tensors, dtypes):
            views = _simplify(tensors, by_torch)
            dtypes = list(map(_dtype, tensors))
        if all(map(Tensor.is_contiguous, tensors)):
            sizes = list(map(_nbytes, tensors))
        else:
            tensors = list(map(_compact, tensors))
            sizes = [span(tensor) * tensor.element_size() for tensor in tensors]

        # From here on, arrays follow the tensors in each list.
        arrays = list(map(_writable, self._pickler.arrays))
        addresses = [*map(Tensor.data_ptr, tensors), *map(ctypes.addressof, arrays)]
        small, large, in_slots = [*sizes, *map(len, arrays)], {}, {}
        for position, nbytes in enumerate(small) if small and max(small) >= LARGE_BYTES else ():
            if nbytes >= LARGE_BYTES and (slot := self._slot_with(addresses[position], nbytes)):
                small[position], large[slot.number], in_slots[position] = 0, nbytes, ~slot.number
        *offsets, batch_start = accumulate([(nbytes + 15) & -16 for nbytes in small], initial=0)
        places = offsets.copy()
        for position, place in in_slots.items():
            places[position] = place

        table = Table(
            dtypes,
            list(map(tuple, map(_shape, tensors))),
            list(map(Tensor.stride, tensors)),
            sizes,
            places[: len(tensors)],
            views,
            list(zip(places[len(tensors) :], map(len, arrays), strict=True)),
        )
        pickled_table = pickle.dumps(tuple(table))
        table_start = batch_start + len(pickled)
        end = table_start + len(pickled_table)
        bundle, target = self._bundle(end, has_tensors=batch_start > 0)
        starts = map(ctypes.addressof(target).__add__, offsets)
        deque(map(ctypes.memmove, starts, addresses, small), 0)
        data = memoryview(target).cast("B")
        data[batch_start:table_start], data[table_start:end] = pickled, pickled_table
        news = self._pool.send(large | {bundle: end} if type(bundle) is int else large)
        return Package(bundle, batch_start, table_start, end, large, *news, by_torch)

    def _slot_with(self, address: int, nbytes: int) -> Slot | None:
        slot = self._allocated.pop(address, None)
        if slot is None and (slot := self._pool.take(nbytes)) is not None:
            ctypes.memmove(slot.map.address, address, nbytes)
        return slot

    def _bundle(
        self, nbytes: int, has_tensors: bool
    ) -> tuple[int | bytearray, ctypes.Array[ctypes.c_char]]:
        """What the package says of the bundle, and a buffer over it."""
        if nbytes <= _INLINE_BYTES and (self._inline_tensors or not has_tensors):
            inline = bytearray(nbytes)
            return inline, (ctypes.c_char * nbytes).from_buffer(inline)
        slot = self._pool.take(nbytes, must=True)
        assert slot is not None
        return slot.number, slot.map.window()


def is_a_few_plain_values(batch: Any) -> bool:
    """Such as a list of strings, which is fastest to send as it is."""
    items = batch if type(batch) in (list, tuple) else (batch,)
    return (
        len(items) <= 256
        and SCALARS.issuperset(map(type, items))
        and sum(map(sys.getsizeof, items)) <= 2 * _INLINE_BYTES  # more could fill the socket
    )


def _are_simple(tensors: list[Tensor], dtypes: list[torch.dtype]) -> bool:
    """Whether each is just the bytes of a private storage that no other one uses."""
    storages = list(map(Tensor.untyped_storage, tensors))
    return (
        all(map(_is_cpu, tensors))
        and len(set(map(id, storages))) == len(storages)
        and not any(map(UntypedStorage.is_shared, storages))
        and (_UNUSUAL.isdisjoint(dtypes) or not any(t.is_quantized or t.is_conj() for t in tensors))
        and not any(map(Tensor.is_neg, tensors))
        and not (has_names and any(map(has_names, tensors)))
    )


def _simplify(tensors: list[Tensor], by_torch: dict[int, Any]) -> list[View]:
    """Make `tensors` simple, in place. What cannot be goes to `by_torch`, or becomes a view."""
    sharing: defaultdict[int, dict[int, Tensor]] = defaultdict(dict)
    for position, tensor in enumerate(tensors):
        if tensor.is_conj() or tensor.is_neg():
            tensor = tensors[position] = tensor.resolve_conj().resolve_neg()
        if position not in by_torch:
            sharing[id(tensor.untyped_storage())][position] = tensor
    going_by_torch = set(map(id, by_torch.values()))
    views = []
    for identity, members in sharing.items():
        found = list(stretches(members)) if len(members) > 1 else []
        shared = [stretch for stretch in found if len(stretch.members) > 1]
        if (
            identity in going_by_torch
            or any(map(_needs_torch, members.values()))
            or not all(stretch.is_worth_copying for stretch in shared)
        ):
            by_torch.update(members)
            continue
        for stretch in shared:
            for start, _, _, position in stretch.members:
                view = members[position]
                layout = view.dtype, tuple(view.shape), view.stride()
                offset = (start - stretch.start) // view.element_size()
                views.append(View(position, len(tensors), *layout, offset))
            base = NOTHING.new_empty(0)
            nbytes = stretch.end - stretch.start
            tensors.append(base.set_(view.untyped_storage(), stretch.start, (nbytes,), (1,)))
    for position in (*by_torch, *(view.position for view in views)):
        tensors[position] = NOTHING
    return views


def _needs_torch(tensor: Tensor) -> bool:
    # Memory that is shared already stays shared, so that a write to the batch reaches its owner.
    return (
        not tensor.is_cpu
        or tensor.is_quantized
        or tensor.untyped_storage().is_shared()
        or bool(has_names and has_names(tensor))
    )


def _compact(tensor: Tensor) -> Tensor:
    """A slice must not drag a large base along."""
    return tensor.clone() if span(tensor) > 2 * tensor.numel() else tensor


def _writable(data: memoryview) -> ctypes.Array[ctypes.c_char]:
    """`data` as something that has an address."""
    kind = ctypes.c_char * len(data)
    return kind.from_buffer_copy(data) if data.readonly else kind.from_buffer(data)
