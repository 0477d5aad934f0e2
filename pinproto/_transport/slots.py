"""The worker's side: slots that size themselves, and the choice of one for each batch."""

from __future__ import annotations

import gc
import os
import re
import weakref
from collections import deque
from functools import cache
from pathlib import Path
from typing import Any

from .memory import PAGE, SharedMap, align, out_of_memory

# A new slot costs several batches' time, so sizes follow a long history. An outlier is soon let go.
_HISTORY, _RECENT = 32, 8
_SPARE = 2  # free slots kept however long they idle
_IDLE_BATCHES = 32
_CHECK_MEMORY_FROM = 64 << 20


class Slot:
    def __init__(self) -> None:
        self.descriptor = os.memfd_create("pinproto")
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self.inode = os.fstat(self.descriptor).st_ino
        self.reserved = 0  # bytes that are backed by memory
        self.generation = 0  # of the batch last sent in it
        self.last_used = 0
        self.map: SharedMap
        self._windows: list[weakref.ref[Any]] = []
        self.reserve(PAGE)

    def reserve(self, nbytes: int) -> None:
        """Back the first `nbytes` now, so that a shortage is an error here and not a bus error."""
        start, end = self.reserved, align(nbytes, PAGE)
        if end <= start:
            return
        if end - start >= _CHECK_MEMORY_FROM and end - start > (free := _available_memory()):
            raise out_of_memory(nbytes, f"the system has {free / 2**20:,.0f} MiB available")
        try:
            if not start or end > self.map.size:
                size = align(end + end // 4, PAGE)  # costs no memory until written or page-locked
                os.ftruncate(self.descriptor, size)
                self.map = SharedMap(self.descriptor, size)
            os.posix_fallocate(self.descriptor, start, end - start)
        except OSError as error:
            raise out_of_memory(nbytes, str(error.strerror)) from None
        self.map.prefault(start, end)
        self.reserved = end

    def window(self) -> Any:
        """A buffer for a tensor that the collate function will see, and might keep."""
        window = self.map.window()
        self._windows.append(weakref.ref(window))
        return window

    @property
    def is_returned(self) -> bool:
        return abs(self.map.header.value) == self.generation

    def is_reusable(self) -> bool:
        self._windows = [window for window in self._windows if window() is not None]
        return not self._windows and self.map.header.value >= 0


class SlotPool:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        reader, self._writer = os.pipe()
        self.lifeline = reader, os.fstat(reader).st_ino
        self.slots: list[Slot] = []
        self._sizes: deque[int] = deque(maxlen=_HISTORY)
        self._batches = 0

    def take(self) -> Slot:
        """A slot that nobody reads, after dropping those that are spoiled, oversized or surplus."""
        self._batches += 1
        sizes = list(self._sizes) or [0]
        largest = min(max(sizes) * 3 // 2, max(sizes[-_RECENT:]) * 8) + 16 * PAGE
        free: list[Slot] = []
        for slot in [slot for slot in self.slots if slot.is_returned]:
            surplus = len(free) >= _SPARE and self._batches - slot.last_used > _IDLE_BATCHES
            if surplus or slot.reserved > largest or not slot.is_reusable():
                self.slots.remove(slot)
            else:
                free.append(slot)
        if not free:
            free.append(Slot())
            self.slots += free
        free[0].last_used = self._batches
        return free[0]

    def mark_sent(self, slot: Slot, nbytes: int) -> None:
        slot.generation += 1
        self._sizes.append(nbytes)


@cache
def pool_of(own_pid: int) -> SlotPool | None:
    """This process's pool, or None where another process could not open its slots."""
    try:
        os.close(os.memfd_create("pinproto"))
        pid = int(os.readlink("/proc/self"))  # differs from ours inside some PID namespaces
        # A process that changed its user, or runs a set-uid program, hides its descriptors.
        visible = os.stat(f"/proc/{pid}/fd").st_uid == os.geteuid()
    except (AttributeError, OSError):
        return None
    if not visible:
        return None
    # A batch of many objects sets off full collections, which need not scan every loaded module.
    gc.freeze()
    return SlotPool(pid)


def _available_memory() -> int:
    # Asking for more than this would wake the out-of-memory killer instead of failing.
    return int(re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())[0]) << 10
