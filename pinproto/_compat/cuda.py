"""The state of CUDA in this process, and what torch has no call for."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from functools import cache

import torch

_NON_BLOCKING = 1  # cudaStreamNonBlocking: no implicit waits for the default stream

forked_after_cuda: Callable[[], bool] = getattr(torch.cuda, "_is_in_bad_fork", bool)


@cache
def _loaded_function(name: str) -> Callable[..., int] | None:
    """A C function of a library that torch has loaded, if this system lets us look it up."""
    return getattr(ctypes.PyDLL(None), name, None) if os.name == "posix" else None


def unpooled_stream(gpu: torch.device) -> torch.cuda.Stream:
    """A stream that no `torch.cuda.Stream()` will ever equal. It is never destroyed.

    Torch hands out 32 streams in turn, and its own `cudaStreamCreate` makes one that takes turns
    with the default stream.
    """
    runtime = "hip" if torch.version.hip else "cuda"
    create, handle = _loaded_function(f"{runtime}StreamCreateWithFlags"), ctypes.c_void_p()
    with torch.cuda.device(gpu):
        torch.cuda.set_device(gpu)  # torch may put off the switch until the device has a context
        if create is not None and create(ctypes.byref(handle), _NON_BLOCKING) == 0:
            return torch.cuda.ExternalStream(handle.value, gpu)  # type: ignore[no-untyped-call]
    # The high-priority pool is the one that users draw from least.
    return torch.cuda.Stream(gpu, priority=-1)  # type: ignore[no-untyped-call]


def set_own_thread_count(count: int) -> None:
    """Set the intra-op threads of the calling thread alone.

    `torch.set_num_threads` would also set them for every thread that starts later.
    """
    if (set_count := _loaded_function("omp_set_num_threads")) is not None:
        torch.get_num_threads()  # torch sets a thread's count on first use, which would undo ours
        set_count(count)
