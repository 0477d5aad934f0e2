"""Keeps a forked process from freeing the CUDA objects that pinproto made.

Freeing an event, a tensor that is recorded on a stream, or a pinned tensor that was uploaded,
calls CUDA, and that aborts a forked process. A worker would do so when it collects a reference
cycle that it inherited. So just before a fork these objects are given an owner, which only the
parent lets go of.
"""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

from .._compat.transfer import strengthen
from .single import pieces

_MIN_SWEEP = 256


class _Registry:
    def __init__(self) -> None:
        # The references have no callbacks, in which a KeyboardInterrupt would be lost.
        self._references: list[weakref.ref[object]] = []
        self._sweep_at = _MIN_SWEEP
        self._sweeping = threading.Lock()
        self._held: list[list[object]] = []  # one list for each fork that is under way

    def add(self, objects: Iterable[object]) -> None:
        self._references += map(weakref.ref, objects)
        if len(self._references) > self._sweep_at and self._sweeping.acquire(blocking=False):
            try:
                seen = self._references[:]  # other threads may append meanwhile
                alive = {id(ref): ref for ref in seen if ref() is not None}
                self._references[: len(seen)] = alive.values()
                self._sweep_at = _MIN_SWEEP + 2 * len(alive)
            finally:
                self._sweeping.release()

    def hold(self) -> None:
        self._held.append(list(map(strengthen, self._references[:])))

    def release(self) -> None:
        del self._held[:1]


_registry = _Registry()
if sys.platform != "win32":
    os.register_at_fork(before=_registry.hold, after_in_parent=_registry.release)


def keep_in_forks(tensors: Iterable[Tensor]) -> None:
    """Protect these tensors' memory. A storage's Python object lives as long as the storage."""
    _registry.add([piece.untyped_storage() for piece in pieces(tensors)])


def new_event() -> torch.cuda.Event:
    """A protected event. A thread that waits for it sleeps, and does not spin."""
    event: torch.cuda.Event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
    _registry.add((event,))
    return event
