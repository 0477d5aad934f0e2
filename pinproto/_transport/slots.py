"""The worker's side: which slot each large tensor gets."""

from __future__ import annotations

import ctypes
import itertools
import os
import weakref
from bisect import bisect_left, insort_left
from operator import attrgetter
from typing import NamedTuple

from .memory import PAGE, RETURNED, SPOILED, SlotMap, align, check_available, new_file
from .package import NewSlot, Package

# Each new slot is a descriptor in flight. A batch that needs more copies the rest, and the pool
# catches up over the next batches.
_MOST_NEW_SLOTS = 64
_KEPT_AT_REST = 4  # batches
_by_size = attrgetter("filled")


class Sizing(NamedTuple):
    loosest_fit: int  # a slot takes a tensor down to this fraction of its size
    patience: int  # batches for which an unused slot is kept
    fills_at_once: bool


ON_DEMAND = Sizing(loosest_fit=4, patience=64, fills_at_once=False)
# Page-locking a slot stalls the GPU and fills all of it, so such slots are kept and reused more.
FOR_LOCKING = Sizing(loosest_fit=32, patience=1024, fills_at_once=True)


class Slot:
    def __init__(self, number: int, mapping: SlotMap) -> None:
        self.number, self.map = number, mapping
        self.filled = 0  # bytes that are backed by memory
        self.last_used = 0
        self._window: weakref.ref[ctypes.Array[ctypes.c_char]] | None = None

    def window(self) -> ctypes.Array[ctypes.c_char]:
        """A buffer for a tensor that a collate hook will see, and might keep."""
        window = self.map.window()
        self._window = weakref.ref(window)
        return window

    @property
    def is_free(self) -> bool:
        return bool(self.map.bytes[RETURNED]) and (self._window is None or self._window() is None)


class SlotPool:
    """For each batch: `start`, any number of `take`, and then `send` unless the batch failed."""

    def __init__(self, sizing: Sizing) -> None:
        self._sizing = sizing
        self._numbers = itertools.count()
        self._batches = 0
        self._free: list[Slot] = []  # by size, and the latest first among equals
        self._taken: list[Slot] = []
        self._out: list[Slot] = []
        self._new: dict[int, NewSlot] = {}
        self._dropped: list[int] = []
        self._has_looked = False

    def start(self) -> None:
        self._batches += 1
        self._has_looked = False
        if self._taken:
            self._let_go({})
        if not self._batches % 8:
            self._free = [slot for slot in self._free if self._keeps(slot)]

    def take(self, nbytes: int, *, must: bool = False) -> Slot | None:
        """A slot that nobody reads. Unless it `must`, None if too many are new already."""
        if not self._has_looked:  # as late as possible, when the most have come back
            self._collect()
        slot = self._best_fit(nbytes)
        if slot is None:
            if len(self._new) >= _MOST_NEW_SLOTS and not must:
                return None
            slot = self._make(nbytes)
        self._taken.append(slot)
        slot.last_used = self._batches
        if nbytes > slot.filled:
            end = slot.map.capacity if self._sizing.fills_at_once else align(nbytes, PAGE)
            slot.map.fill(slot.filled, end)
            slot.filled = end
        return slot

    def send(self, used: dict[int, int]) -> tuple[list[int], dict[int, NewSlot]]:
        """Hand over the slots in `used`. Return what the main process must drop, and map."""
        self._let_go(used)
        news = self._dropped, self._new
        self._dropped, self._new = [], {}
        return news

    def rest(self) -> None:
        """No batch has been asked for in a while, so free what the last few did not need."""
        if not self._sizing.fills_at_once:  # the GPU would go on reading the old pages
            self._collect()
            for slot in self._free:
                if slot.filled and self._batches - slot.last_used >= _KEPT_AT_REST:
                    slot.map.discard_from(0)
                    slot.filled = 0
            self._free.sort(key=_by_size)

    def start_over(self, undelivered: Package) -> None:
        """A package was lost with its news, so the main process may lack a slot. Drop them all."""
        self._dropped += [*undelivered.dropped, *(slot.number for slot in self._free + self._out)]
        self._free, self._out = [], []

    def _let_go(self, sent: dict[int, int]) -> None:
        for slot in self._taken:
            slot.map.bytes[RETURNED] = slot.number not in sent
        self._out += self._taken
        self._taken = []

    def _collect(self) -> None:
        self._has_looked = True
        out, self._out = self._out, []
        for slot in out:
            is_free = slot.is_free  # read first: a slot is spoiled before it is returned
            if not self._keeps(slot):
                continue
            if is_free:
                insort_left(self._free, slot, key=_by_size)
            else:
                self._out.append(slot)

    def _keeps(self, slot: Slot) -> bool:
        if slot.map.bytes[SPOILED] or self._batches - slot.last_used > self._sizing.patience:
            self._dropped.append(slot.number)
            return False
        return True

    def _best_fit(self, nbytes: int) -> Slot | None:
        free = self._free
        at = bisect_left(free, nbytes, key=_by_size)
        if at < len(free) and free[at].filled <= self._sizing.loosest_fit * max(nbytes, PAGE):
            return free.pop(at)
        return free.pop(at - 1) if at and free[at - 1].map.capacity >= nbytes else None

    def _make(self, nbytes: int) -> Slot:
        check_available(nbytes)
        # Room to grow costs no memory until it is filled.
        capacity = max(PAGE, 1 << (nbytes - 1).bit_length())
        descriptor = new_file(capacity)
        try:
            slot = Slot(next(self._numbers), SlotMap(descriptor, capacity))
        except MemoryError:
            os.close(descriptor)
            raise
        self._new[slot.number] = NewSlot(descriptor, capacity)
        return slot
