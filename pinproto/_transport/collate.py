"""`shared_collate`: where the hand-off meets a DataLoader."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar, cast, overload

import torch
from torch import Tensor
from torch.utils.data import default_collate, get_worker_info

from .._compat.loading import COLLATE_FNS, result_goes_to_queue, stock_stack
from .._compat.tensors import is_wrapper_subclass
from .._tree.search import SCALARS
from .collector import collector_paused
from .leases import Lease
from .memory import LARGE_BYTES, Receipt
from .reader import Parcel
from .slots import pool_of
from .writer import Writer

S = TypeVar("S")
B = TypeVar("B")


class SharedCollate(Generic[S, B]):
    """A collate function whose result, in a worker, crosses to the main process in a slot."""

    def __init__(self, collate_fn: Callable[[S], B]) -> None:
        while isinstance(collate_fn, SharedCollate):
            collate_fn = collate_fn.__wrapped__
        self.__wrapped__: Callable[[S], B] = collate_fn
        self._stacks_in_slot = True

    def __call__(self, samples: S) -> B:
        # Anything else that calls us, such as another collate function, needs the batch itself.
        if get_worker_info() is None or not result_goes_to_queue():
            return self.__wrapped__(samples)
        return cast(B, self._send(samples, as_parcel=False))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # `loader.collate_fn.max_length = 64` must reach the user's object.
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            setattr(self.__wrapped__, name, value)

    def __repr__(self) -> str:
        return f"shared_collate({self.__wrapped__!r})"

    def _send(self, samples: S, as_parcel: bool) -> Any:
        """Collate. The result unpickles as the batch or, if `as_parcel`, perhaps as a `Parcel`."""
        pool = pool_of(os.getpid())
        if pool is None:
            return self.__wrapped__(samples)
        writer = Writer(pool)
        # `default_collate` would stack into a new shared file. Its table is the documented way
        # to change that, and reaches it inside a user's collate function too.
        ours = COLLATE_FNS[Tensor] is stock_stack
        if ours:
            COLLATE_FNS[Tensor] = _Stacker(writer if self._stacks_in_slot else None)
        try:
            batch = self.__wrapped__(samples)
        finally:
            if ours:
                COLLATE_FNS[Tensor] = stock_stack
        if _is_a_few_plain_values(batch):
            return batch
        with collector_paused():
            layout = writer.write(batch)
        if 2 * writer.stacked_bytes_sent < writer.stacked_bytes:
            self._stacks_in_slot = False  # they are only temporaries, and would bloat the slot
        slot = writer.slot
        pool.mark_sent(slot, layout[-1])
        inodes = tuple(slot.inode for slot in pool.slots)
        place = slot.descriptor, slot.inode, slot.map.size, slot.generation
        receipt = pool.pid, pool.lifeline, inodes, *place, *layout
        return _Envelope(receipt, as_parcel and not writer.needs_worker)


@overload
def shared_collate(collate_fn: None = None) -> Callable[[list[Any]], Any]: ...
@overload
def shared_collate(collate_fn: Callable[[S], B]) -> Callable[[S], B]: ...
def shared_collate(collate_fn: Callable[[Any], Any] | None = None) -> Callable[[Any], Any]:
    """Wrap a collate function so that workers hand batches over through reused shared memory.

    Pass the result as the `collate_fn` of any DataLoader class. Outside a worker, and on systems
    other than Linux, it only calls `collate_fn`.

    Args:
        collate_fn: By default torch's `default_collate`.
    """
    if collate_fn is not None and not callable(collate_fn):
        raise TypeError(f"collate_fn must be callable, not {collate_fn!r}")
    return SharedCollate(default_collate if collate_fn is None else collate_fn)


def _is_a_few_plain_values(batch: Any) -> bool:
    """Such as a list of strings, which the loader's queue carries faster by itself."""
    items = batch if type(batch) in (list, tuple) else (batch,)
    return len(items) <= 256 and SCALARS.issuperset(map(type, items))


class _Stacker:
    """Stacks tensors for `default_collate`, the large ones straight into the slot."""

    def __init__(self, writer: Writer | None) -> None:
        self._writer, self._thread = writer, threading.get_ident()

    def __call__(self, batch: Sequence[Tensor], *, collate_fn_map: Any = None) -> Any:
        first = batch[0]
        if (
            first.is_nested
            or first.layout is not torch.strided
            or not first.is_cpu
            or first.is_quantized
            or is_wrapper_subclass(type(first))
        ):
            return stock_stack(batch, collate_fn_map=collate_fn_map)
        shape, numel = (len(batch), *first.shape), len(batch) * first.numel()
        is_large = numel * first.element_size() >= LARGE_BYTES
        if self._writer and is_large and self._thread == threading.get_ident():
            out = self._writer.empty(shape, first.dtype, numel)
        else:
            out = torch.empty(shape, dtype=first.dtype, device=first.device)
        return torch.stack(tuple(batch), out=out)


class _Envelope:
    """Unpickles as the batch that it stands for."""

    def __init__(self, receipt: tuple[Any, ...], as_parcel: bool) -> None:
        self._arguments = receipt, as_parcel

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, self._arguments


def _receive(fields: tuple[Any, ...], as_parcel: bool) -> Any:
    receipt = Receipt(*fields)
    parcel = Parcel(receipt, Lease(receipt))
    return parcel if as_parcel else parcel.open()
