"""The main process's side: which slots are mapped, and who still reads them."""

from __future__ import annotations

import atexit
import os
import threading
import weakref
from functools import cache
from typing import Any

import torch

from .._transfer.pinning import page_lock
from .memory import Receipt, SharedMap

# Once the user holds this many of a worker's slots, later batches are copied out whole.
_MAX_LENT = 6

_workers: dict[tuple[int, int], _Worker] = {}
_forks = 0
_releasing = threading.Lock()


class Lease:
    """Keeps a worker from writing to a slot until the last window on it has died."""

    def __init__(self, receipt: Receipt) -> None:
        self._worker = _worker_of(receipt)
        self._slot = self._worker.slot_of(receipt)
        self._generation = receipt.generation
        self._forks, self._pid = _forks, os.getpid()
        self._windows: dict[int, tuple[weakref.ref[Any], int, int]] = {}

    def window(self, start: int, end: int) -> Any:
        """A buffer over the slot, whose holder reads only from `start` to `end`."""
        window = self._slot.window()
        reference = weakref.ref(window, self._window_died)
        self._windows[id(reference)] = reference, start, end
        window.lease = self
        return window

    def start_lending(self) -> bool:
        """Whether the user may have views of this slot."""
        if self._slot.is_locked or len(self._worker.lent) >= _MAX_LENT:
            return False
        self._worker.lent[id(self)] = self
        return True

    def page_lock(self, gpu: torch.device) -> bool:
        slot = self._slot
        if not slot.tried_locking:
            slot.tried_locking = True
            slot.is_locked = page_lock(slot, slot.address, slot.size, gpu)
        return slot.is_locked

    def trim(self) -> None:
        """Free the pages that no window reads. Only for a slot whose worker has ended."""
        if self._forks == _forks:
            position = 0
            for start, end in sorted(entry[1:] for entry in list(self._windows.values())):
                self._slot.discard(position, start)
                position = max(position, end)
            self._slot.discard(position, self._slot.size)

    def _window_died(self, reference: weakref.ref[Any]) -> None:
        del self._windows[id(reference)]
        if self._pid != os.getpid():
            return
        if not self._windows:
            self._worker.lent.pop(id(self), None)
            # A child forked meanwhile may still read these pages, so they are never reused.
            spoiled = self._forks != _forks
            self._slot.header.value = -self._generation if spoiled else self._generation
        elif self._worker.has_ended and id(self) in self._worker.lent:
            self.trim()


class _Slot(SharedMap):
    tried_locking = is_locked = False


class _Worker:
    def __init__(self) -> None:
        self.slots: dict[int, _Slot] = {}
        self.lent: dict[int, Lease] = {}
        self.has_ended = False

    def slot_of(self, receipt: Receipt) -> _Slot:
        slots = self.slots
        for dropped in slots.keys() - receipt.slots:
            del slots[dropped]
        slot = slots.get(receipt.inode)
        if slot is None or slot.size != receipt.size:
            descriptor = _open(receipt.pid, receipt.descriptor, receipt.inode, os.O_RDWR)
            try:
                slot = slots[receipt.inode] = _Slot(descriptor, receipt.size)
            finally:
                os.close(descriptor)
        return slot

    def watch(self, key: tuple[int, int], lifeline: int) -> None:
        """Release the slots when the worker ends, however it does. Runs on its own thread."""
        os.read(lifeline, 1)
        os.close(lifeline)
        with _releasing:
            self.has_ended, self.slots = True, {}
            del _workers[key]
            for lease in list(self.lent.values()):
                lease.trim()


def _worker_of(receipt: Receipt) -> _Worker:
    key = receipt.pid, receipt.lifeline[1]
    worker = _workers.get(key)
    if worker is None:
        _follow_forks_and_exit()
        lifeline = _open(receipt.pid, *receipt.lifeline, os.O_RDONLY)
        worker = _workers[key] = _Worker()
        name = "pinproto-watch"
        threading.Thread(target=worker.watch, args=(key, lifeline), name=name, daemon=True).start()
    return worker


def _open(pid: int, descriptor: int, inode: int, flags: int) -> int:
    path = f"/proc/{pid}/fd/{descriptor}"
    try:
        if os.stat(path).st_ino == inode:  # the pid may belong to another process by now
            return os.open(path, flags)
    except (FileNotFoundError, ProcessLookupError):
        pass
    raise RuntimeError(f"DataLoader worker (pid {pid}) ended before its batch was read")


@cache
def _follow_forks_and_exit() -> None:
    def count() -> None:
        global _forks
        _forks += 1

    def unmap_in_child() -> None:
        global _releasing
        _releasing = threading.Lock()
        for worker in _workers.values():
            worker.slots = {}
        _workers.clear()

    os.register_at_fork(before=count, after_in_child=unmap_in_child)
    # Workers end at exit. A watcher that was unlocking their slots then would abort the process.
    atexit.register(lambda: _releasing.acquire(timeout=2))
