"""Turns what users call a device into one `torch.device`, touching CUDA only for CUDA."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any, TypeAlias

import torch
from torch.utils.data import get_worker_info

from ._compat.cuda import forked_after_cuda

DeviceLike: TypeAlias = torch.device | str | int

CPU = torch.device("cpu")
_CURRENT_GPU = torch.device("cuda")
_ALREADY = nullcontext()
_checked: dict[DeviceLike, torch.device] = {}


def parse(device: DeviceLike) -> torch.device:
    """Check the name alone. An integer is a CUDA index."""
    if isinstance(device, bool) or not isinstance(device, DeviceLike):
        raise TypeError(f"device must be a torch.device, a string or an index, not {device!r}")
    try:
        parsed = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"unknown device {device!r}: {error}") from None
    return CPU if parsed.type == "cpu" else parsed


def resolve(device: DeviceLike) -> torch.device:
    """The device that tensors will report, with a bare "cuda" read from the calling thread."""
    try:
        found = _checked[device]
    except (KeyError, TypeError):
        found = None
    if found is None:
        found = _checked[device] = _check(parse(device))
    return resolve(torch.cuda.current_device()) if found is _CURRENT_GPU else found


def pin_target(device: DeviceLike | None) -> torch.device:
    """The GPU to pin for, or another device when nothing should be pinned."""
    if cuda_is_off_limits():
        return CPU
    if device is None:
        return resolve("cuda") if _checked.get("cuda") or torch.cuda.is_available() else CPU
    return resolve(device)


def selected(gpu: torch.device) -> AbstractContextManager[Any]:
    """Make `gpu` the current device. Pinning gives the current device a context."""
    return _ALREADY if torch.cuda.current_device() == gpu.index else torch.cuda.device(gpu)


def current_stream(gpu: torch.device) -> torch.cuda.Stream:
    """`torch.cuda.current_stream`, without making a new object each time."""
    return _cuda_stream(gpu.index, torch.accelerator.current_stream(gpu.index).stream_id)


@lru_cache(maxsize=256)
def _cuda_stream(index: int, stream_id: int) -> torch.cuda.Stream:
    return torch.cuda.current_stream(index)


def cuda_is_off_limits() -> bool:
    return get_worker_info() is not None or forked_after_cuda()


def _check(device: torch.device) -> torch.device:
    if device.type != "cuda":
        return device
    if forked_after_cuda():
        raise RuntimeError(
            f"cannot use {device} in a process that was forked after CUDA started. "
            "Move batches in the main process, or use the 'spawn' start method."
        )
    if not torch.cuda.is_available():
        cause = "no GPU is visible" if torch.version.cuda else "this torch was built without it"
        raise RuntimeError(f"cannot use {device}: CUDA is not available ({cause})")
    if device == _CURRENT_GPU:
        return _CURRENT_GPU
    if device.index >= (count := torch.cuda.device_count()):
        raise ValueError(f"cannot use {device}: this process sees {count} CUDA device(s)")
    return device
