"""Anonymous shared files, and the layout of a slot that both sides agree on."""

from __future__ import annotations

import ctypes
import mmap
import os
import re
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

PAGE = mmap.PAGESIZE
# From this size on, a tensor arrives as a view of its own slot. Smaller ones are copied out.
LARGE_BYTES = 256 << 10
# A slot's first page is its header. The main process sets these bytes, and the worker reads them.
RETURNED, SPOILED = 0, 1

_MAP_FIXED, _MFD_CLOEXEC, _MADV_POPULATE_WRITE = 0x10, 1, 23
_CHECK_MEMORY_FROM = 64 << 20


class SlotMap:
    """One process's mapping of a slot. It holds no descriptor, and unmapping runs no Python."""

    def __init__(self, descriptor: int, capacity: int) -> None:
        self.capacity, self.size = capacity, PAGE + capacity
        # `mmap.mmap` would keep a copy of the descriptor, so map the file over a blank mapping.
        try:
            self.bytes = mmap.mmap(-1, self.size, mmap.MAP_PRIVATE)
        except OSError as error:
            raise out_of_memory(capacity, str(error.strerror)) from None
        self.header_address = ctypes.addressof(ctypes.c_char.from_buffer(self.bytes))
        self.address = self.header_address + PAGE
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
        if _libc().mmap(self.header_address, self.size, access, flags, descriptor, 0) == -1:
            raise out_of_memory(capacity, os.strerror(ctypes.get_errno()))
        self._window_type = ctypes.c_char * capacity

    def window(self) -> ctypes.Array[ctypes.c_char]:
        """A new buffer over the data. Every view made from it keeps it, and it keeps the map."""
        return self._window_type.from_buffer(self.bytes, PAGE)

    def fill(self, start: int, end: int) -> None:
        """Back this range of the data with memory, in one call and not a fault per page."""
        with suppress(OSError):  # kernels before 5.14 cannot
            self.bytes.madvise(_MADV_POPULATE_WRITE, PAGE + start, end - start)

    def discard_from(self, start: int) -> None:
        """Give the pages past this much data back to the system."""
        if (start := align(start, PAGE)) < self.capacity:
            with suppress(OSError):
                self.bytes.madvise(mmap.MADV_REMOVE, PAGE + start)


def new_file(capacity: int) -> int:
    """The descriptor of an anonymous file, which takes no memory until it is written."""
    # Through libc, because conda-forge's Pythons are built without `os.memfd_create`.
    descriptor: int = _libc().memfd_create(b"pinproto", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        os.ftruncate(descriptor, PAGE + capacity)
    except OSError as error:
        os.close(descriptor)
        raise out_of_memory(capacity, str(error.strerror)) from None
    return descriptor


def why_no_slots() -> str | None:
    """What keeps this system from making slots, if anything does."""
    if sys.platform != "linux":
        return "it needs Linux"
    try:
        os.close(new_file(0))
    except OSError as error:
        return f"the system refuses memfd_create ({error.strerror})"
    return None


def check_available(nbytes: int) -> None:
    """Asking for more memory than there is would wake the out-of-memory killer, not fail."""
    if nbytes >= _CHECK_MEMORY_FROM:
        with suppress(OSError):
            for kib in re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text()):
                if nbytes > int(kib) << 10:
                    raise out_of_memory(nbytes, f"the system has {int(kib) >> 10:,} MiB available")


def align(offset: int, boundary: int) -> int:
    return -(-offset // boundary) * boundary


def out_of_memory(nbytes: int, cause: str) -> MemoryError:
    return MemoryError(
        f"a batch needs {nbytes / 2**20:,.1f} MiB ({nbytes:,} bytes) of shared memory: {cause}. "
        "Use smaller batches, fewer workers or a lower prefetch_factor."
    )


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    integer = ctypes.c_int
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, integer, integer, integer, ctypes.c_long
    return libc
