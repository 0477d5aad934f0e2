"""Sets up a new worker process. Nothing here runs in the user's own."""

from __future__ import annotations

import ctypes
import faulthandler
import gc
import os
import signal
import socket
import sys

import torch

# Asks a worker for its stack. A process that does not expect this signal ignores it.
STACK_SIGNAL: int | None = getattr(signal, "SIGURG", None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_ALLOCATOR_SETTINGS = "mmap_threshold", "trim_threshold", "top_pad", "mmap_max"


def prepare_process(reports: socket.socket) -> None:
    # What the process inherited is not its own to free, and scanning it would copy its pages.
    gc.freeze()
    torch.set_num_threads(1)
    _keep_freed_memory()
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # not the handler that saves the user's model
    # Ctrl-C is for the main process to act on. Unlike SIG_IGN, no subprocess inherits this.
    signal.signal(signal.SIGINT, lambda number, frame: None)
    if STACK_SIGNAL is not None:
        reports.setblocking(False)
        faulthandler.enable(reports, all_threads=False)
        faulthandler.register(STACK_SIGNAL, reports, all_threads=True)


def _keep_freed_memory() -> None:
    """Keep glibc from handing each sample's memory back, only to fault it in for the next."""
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    if sys.platform != "linux" or any(
        f"MALLOC_{name.upper()}_" in os.environ or f"glibc.malloc.{name}" in tunables
        for name in _ALLOCATOR_SETTINGS
    ):
        return
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it accepts
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)
