"""Two simulated CUDA devices under a real CUDA build of PyTorch. See README.md."""

from __future__ import annotations

import ctypes
import hashlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from typing import Literal

Schedule = Literal["lazy", "side-first", "eager"]
_SCHEDULES: tuple[Schedule, ...] = ("lazy", "side-first", "eager")
FALLIBLE_CALLS = ("cudaHostRegister", "cudaHostUnregister")
_runtime: ctypes.CDLL


@dataclass
class Counts:
    """What this process asked of the runtime. Same order as `Counter` in runtime.cpp."""

    calls: int = 0  # any runtime call; the first one makes CUDA unusable in forked children
    contexts: int = 0  # bit i is set once device i has a context
    h2d: int = 0
    h2d_bytes: int = 0
    h2d_pageable: int = 0  # host-to-device copies whose source was not pinned
    d2h: int = 0
    d2d: int = 0
    kernels: int = 0
    host_waits: int = 0  # times the host blocked on the device
    pinned_allocs: int = 0
    pinned_bytes: int = 0  # page-locked now, torch's cache included
    registrations: int = 0  # calls of cudaHostRegister that succeeded
    possible_waits: int = 0  # pageable uploads to a busy stream, which CUDA may wait for


def install(*, kernels: bool = True) -> None:
    """Load the simulated runtime. Call it before `import torch`.

    With `kernels=False` launches are counted but compute nothing, and no Python sits
    between torch and the runtime: use that to time the host's share of a transfer.
    """
    global _runtime
    if "torch" in sys.modules:
        raise RuntimeError("cudasim.install() must run before torch is imported")
    _runtime = ctypes.CDLL(str(_build()), mode=ctypes.RTLD_GLOBAL)
    _runtime.sim_thread_launches.restype = _runtime.sim_thread_waits.restype = ctypes.c_int64
    if kernels:
        from . import kernels as cpu_kernels

        cpu_kernels.register(_runtime)


def counts() -> Counts:
    """Totals since the process started."""
    raw = (ctypes.c_int64 * len(fields(Counts)))()
    _runtime.sim_counts(raw)
    return Counts(*raw)


def thread_waits() -> int:
    """Times the calling thread has blocked on the device."""
    return _runtime.sim_thread_waits()


@contextmanager
def counting() -> Iterator[Counts]:
    """Yield a `Counts` that holds, after the block, what the block added."""
    before, added = counts(), Counts()
    yield added
    for field, old, new in zip(fields(Counts), astuple(before), astuple(counts()), strict=True):
        setattr(added, field.name, new - old)


def set_schedule(schedule: Schedule) -> None:
    """Choose when queued work runs: all late, side streams at once, or all at once."""
    _runtime.sim_schedule(_SCHEDULES.index(schedule))


def limit_pinned(nbytes: int | None) -> None:
    """Make page-locking fail with out-of-memory beyond `nbytes` in total."""
    _runtime.sim_pinned_limit(ctypes.c_int64(2**63 - 1 if nbytes is None else nbytes))


def fail_next(call: str, code: int, times: int = 1) -> None:
    """Make the next `times` uses of `call`, on any thread, fail with the CUDA error `code`."""
    if call not in FALLIBLE_CALLS:
        raise ValueError(f"only {FALLIBLE_CALLS} can be made to fail, not {call!r}")
    _runtime.sim_fail_next(call.encode(), code, times)


def _build() -> Path:
    source = Path(__file__).with_name("runtime.cpp")
    digest = hashlib.sha256(source.read_bytes()).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "cudasim")
    library = cache / f"{digest}.so"
    if not library.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            built = Path(scratch, "runtime.so")
            # The soname makes torch's dlopen of the driver find this library too.
            flags = ["-std=c++17", "-O2", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
            subprocess.run(["g++", *flags, str(source), "-o", str(built)], check=True)
            built.replace(library)
    return library
