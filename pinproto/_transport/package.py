"""What a worker sends for one batch."""

from __future__ import annotations

import os
from multiprocessing import reduction
from typing import Any, NamedTuple, Protocol

import torch

from .memory import SlotMap


class Package(NamedTuple):
    """Where a batch is. The bundle holds the small tensors, then the batch, then the `Table`."""

    bundle: int | bytearray  # the number of its slot, or its bytes if they are few
    batch_start: int
    table_start: int
    end: int
    large: dict[int, int]  # the bytes used, by slot
    dropped: list[int]  # slots that the worker will not use again
    new_slots: dict[int, Any]  # sent as a `NewSlot`, which arrives as a `SlotMap`
    by_torch: dict[int, Any]  # tensors and storages that torch carries, by their place in the table


class Table(NamedTuple):
    """The batch's tensors, by column. The pickled batch refers to them by position."""

    dtypes: list[torch.dtype]
    shapes: list[tuple[int, ...]]
    strides: list[tuple[int, ...]]
    sizes: list[int]  # in bytes, from the first element to the last
    places: list[int]  # an offset in the bundle, or `~slot`
    views: list[View]
    arrays: list[tuple[int, int]]  # the place and size of each large NumPy array


class View(NamedTuple):
    """A tensor that shares its storage with others. That storage is the table's entry `base`."""

    position: int
    base: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int


class Handle(Protocol):
    """A descriptor on its way to another process."""

    def detach(self) -> int: ...


class NewSlot:
    """A slot that the main process has not mapped yet. It can be pickled once."""

    def __init__(self, descriptor: int, capacity: int) -> None:
        self._descriptor, self._capacity = descriptor, capacity

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return _map, (reduction.DupFd(self._descriptor), self._capacity)
        finally:
            os.close(self._descriptor)


def _map(handle: Handle, capacity: int) -> SlotMap:
    descriptor = handle.detach()
    try:
        return SlotMap(descriptor, capacity)
    finally:
        os.close(descriptor)
