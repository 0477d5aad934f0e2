"""What both sides agree on: how a slot is mapped, and the message that describes it."""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref
from functools import cache
from typing import Any, NamedTuple

PAGE = mmap.PAGESIZE
# From this size on, a tensor arrives as a view of the slot. Smaller ones are copied out, so that
# keeping one holds nothing else.
LARGE_BYTES = 256 << 10
_MADV_POPULATE_WRITE = 23


class Receipt(NamedTuple):
    """Sent as a plain tuple, which pickles faster."""

    pid: int
    lifeline: tuple[int, int]  # descriptor and inode of a pipe that closes when the worker ends
    slots: tuple[int, ...]  # the inodes of all the slots that the worker still has
    descriptor: int
    inode: int
    size: int
    generation: int  # written to the header to free the slot; negated, to have it discarded
    small_start: int
    pickle_start: int
    end: int


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    address, size, integer = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mmap.argtypes = address, size, integer, integer, integer, ctypes.c_long
    libc.munmap.argtypes = address, size
    libc.madvise.argtypes = address, size, integer
    return libc


class SharedMap:
    """A mapping of a file. Unlike `mmap.mmap`, it holds no descriptor."""

    def __init__(self, descriptor: int, size: int) -> None:
        access = mmap.PROT_READ | mmap.PROT_WRITE
        self.address: int = _libc().mmap(None, size, access, mmap.MAP_SHARED, descriptor, 0)
        if self.address == -1:
            raise out_of_memory(size, os.strerror(ctypes.get_errno()))
        self.size = size
        self.header = ctypes.c_int64.from_address(self.address)
        self._array = ctypes.c_char * size
        weakref.finalize(self, _libc().munmap, self.address, size).atexit = False

    def window(self) -> Any:
        """A new buffer over the whole mapping, which stays mapped as long as the buffer lives."""
        window: Any = self._array.from_address(self.address)
        window.owner = self
        return window

    def prefault(self, start: int, end: int) -> None:
        """One call in place of a page fault per page. Kernels before 5.14 ignore it."""
        _libc().madvise(self.address + start, end - start, _MADV_POPULATE_WRITE)

    def discard(self, start: int, end: int) -> None:
        """Give the whole pages between these offsets back to the system."""
        start, end = align(start, PAGE), end // PAGE * PAGE
        if start < end:
            _libc().madvise(self.address + start, end - start, mmap.MADV_REMOVE)


def align(offset: int, boundary: int) -> int:
    return -(-offset // boundary) * boundary


def out_of_memory(nbytes: int, cause: str) -> MemoryError:
    return MemoryError(
        f"a batch needs {nbytes / 2**20:,.1f} MiB ({nbytes:,} bytes) of shared memory: {cause}. "
        "Use smaller batches, fewer workers or a lower prefetch_factor."
    )
