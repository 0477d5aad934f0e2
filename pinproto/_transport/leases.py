"""The main process's side: which slots are mapped, and who still reads them."""

from __future__ import annotations

import ctypes
import os
import weakref
from functools import cache, partial
from typing import TypeAlias

from .._compat.tensors import free_sent_storages
from .memory import RETURNED, SPOILED, SlotMap
from .package import Package

# A buffer over a slot. The slot is leased for as long as this object lives.
Lease: TypeAlias = "ctypes.Array[ctypes.c_char]"

# Each tensor that the user keeps is a mapping, and Linux allows a process 65,530 of them.
_MOST_KEPT = 16_384
_kept: list[weakref.ref[Lease]] = []
_senders: weakref.WeakSet[Sender] = weakref.WeakSet()


class MappedSlot:
    def __init__(self, mapping: SlotMap) -> None:
        self.map = mapping
        self.is_locked = self.is_dropped = False
        self._used = 0
        self._lease: weakref.ref[Lease] | None = None
        # A weak reference is true, so as a callback this sets the flag, and runs no Python code.
        # An interrupt that arrived in Python code there would be discarded.
        returned = ctypes.c_bool.from_buffer(mapping.bytes, RETURNED)
        self._give_back = partial(setattr, returned, "value")

    def lease(self, nbytes: int) -> Lease:
        lease = self.map.window()
        self._used, self._lease = nbytes, weakref.ref(lease, self._give_back)
        return lease

    @property
    def is_leased(self) -> bool:
        return self._lease is not None and self._lease() is not None

    def drop(self) -> None:
        """The worker will not use it again. A tensor that still does then holds only itself."""
        self.is_dropped = True
        if self._lease is not None and (lease := self._lease()) is not None and not self.is_locked:
            self.map.discard_from(self._used)
            _kept.append(weakref.ref(lease))
            if not len(_kept) % 1024:
                _forget_dead()

    def disown(self) -> None:
        self._lease = None


class Sender:
    """The slots of one worker."""

    def __init__(self) -> None:
        self.slots: dict[int, MappedSlot] = {}
        _follow_forks()
        _senders.add(self)

    def update(self, package: Package) -> None:
        free_sent_storages()  # they may hold leases
        for number, mapping in package.new_slots.items():
            self.slots[number] = MappedSlot(mapping)
        for number in package.dropped:
            if number in self.slots:
                self.slots.pop(number).drop()

    def close(self) -> None:
        free_sent_storages()
        slots, self.slots = self.slots, {}
        for slot in slots.values():
            slot.drop()


def may_lend() -> bool:
    """Whether the process can afford more tensors that are views of slots."""
    if len(_kept) >= _MOST_KEPT:
        _forget_dead()
    return len(_kept) < _MOST_KEPT


def _forget_dead() -> None:
    _kept[:] = [lease for lease in _kept if lease() is not None]


@cache
def _follow_forks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_spoil_leased_slots, after_in_child=_disown_slots)


def _spoil_leased_slots() -> None:
    """The child may read a batch that it inherits at any time, so its slots are never reused."""
    for sender in list(_senders):
        for slot in list(sender.slots.values()):
            if slot.is_leased:
                slot.map.bytes[SPOILED] = True


def _disown_slots() -> None:
    for sender in list(_senders):
        for slot in sender.slots.values():
            slot.disown()
        sender.slots = {}
