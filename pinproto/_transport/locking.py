"""Page-locks slots, so that the GPU reads a batch where the worker wrote it."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .._transfer.pinning import warn_pinning_failed
from .leases import MappedSlot

_PORTABLE = 1  # cudaHostRegisterPortable: locked for every GPU
_NOT_REGISTERED = 713
_DURING_CAPTURE = range(900, 911)  # CUDA's and HIP's errors about a graph capture under way
_SHUTTING_DOWN = -2  # ours: the interpreter starts no more threads
_LONGEST_PAUSE = 4096  # batches


class _Locked:
    """Every slot that this process has locked. CUDA must unlock one before it is unmapped."""

    def __init__(self) -> None:
        self.slots: dict[MappedSlot, torch.device] = {}
        self.guard = threading.Lock()


_by_process: dict[int, _Locked] = {}


class PageLocker:
    """Locks the slots of one loader. Use it from one thread at a time."""

    def __init__(self, gpu: torch.device) -> None:
        self._gpu = gpu
        self._locked = _by_process.setdefault(os.getpid(), _Locked())
        self._pause, self._next_pause = 0, 1

    def lock(self, slots: Iterable[MappedSlot]) -> bool:
        """Whether all of one batch's slots are locked now. After a refusal it tries less often."""
        self.unlock_unused()
        unlocked = [slot for slot in slots if not slot.is_locked]
        if not unlocked:
            return True
        if self._pause:
            self._pause -= 1
            return False
        for slot in unlocked:
            place = slot.map.header_address, slot.map.size, _PORTABLE
            if code := _call(self._gpu, _runtime().cudaHostRegister, *place):
                if code not in (*_DURING_CAPTURE, _SHUTTING_DOWN):
                    warn_pinning_failed()
                    self._pause = self._next_pause
                    self._next_pause = min(2 * self._next_pause, _LONGEST_PAUSE)
                return False
            with self._locked.guard:
                slot.is_locked, self._locked.slots[slot] = True, self._gpu
        return True

    def unlock_unused(self) -> None:
        """Unlock the slots that their workers have dropped. One that fails waits for next time."""
        with self._locked.guard:
            slots = self._locked.slots
            for slot in [slot for slot in slots if slot.is_dropped and not slot.is_leased]:
                code = _call(slots[slot], _runtime().cudaHostUnregister, slot.map.header_address)
                if code not in (0, _NOT_REGISTERED):
                    return
                del slots[slot]


def _runtime() -> Any:
    return torch.cuda.cudart()  # type: ignore[no-untyped-call]


def _call(gpu: torch.device, function: Callable[..., Any], *arguments: int) -> int:
    """The call's error code.

    A failure stays on as its thread's "last error", and would fail that thread's next kernel. So
    the call gets a thread of its own.
    """
    codes = []

    def run() -> None:
        torch.cuda.set_device(gpu)
        codes.append(int(function(*arguments)))

    thread = threading.Thread(target=run, name="pinproto-lock")
    try:
        thread.start()
    except RuntimeError:
        return _SHUTTING_DOWN
    thread.join()
    return codes[0] if codes else -1
