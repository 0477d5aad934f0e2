"""To the host, complete on return."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._compat.transfer import is_transforming, moving_bytes
from .._devices import CPU
from . import limits
from .packing import Pack, make_packs
from .pinning import is_pinning_failure
from .single import Blame, cast_for, is_ordinary, move_one, wait_for


def download(tensors: list[Tensor], dtype: torch.dtype | None, blame: Blame) -> list[Tensor]:
    """Copy through pinned memory, wait once, and hand back ordinary pageable tensors."""
    moved: list[Any] = [None] * len(tensors)
    if not is_transforming():
        _download_staged(tensors, dtype, moved)
    return [
        move_one(tensor, CPU, dtype, False, blame) if done is None else done
        for tensor, done in zip(tensors, moved, strict=True)
    ]


def _download_staged(tensors: list[Tensor], dtype: torch.dtype | None, moved: list[Any]) -> None:
    staging = _Staging(dtype, moved)
    unpacked = set(range(len(tensors)))
    if len(tensors) >= limits.MIN_TENSORS:
        with moving_bytes():
            for pack in make_packs(tensors, CPU):
                staging.add(pack.flat(), pack.indexes, partial(_unpack, pack))
                unpacked.difference_update(pack.indexes)
    singles = [i for i in unpacked if tensors[i].is_cuda and is_ordinary(tensors[i])]
    limit = limits.STAGING_BYTES if len(tensors) > 1 else limits.LONE_DOWNLOAD_BYTES
    if sum(tensors[i].nbytes for i in singles) > limit:
        # One wait is out of reach, so spare the large ones their second host copy.
        singles = [i for i in singles if tensors[i].nbytes <= min(limit, limits.SMALL_BYTES)]
    for index in singles:
        staging.add(tensors[index], (index,), lambda staged: (staged.clone(),))
    staging.flush()


def _unpack(pack: Pack, staged: Tensor) -> Sequence[Tensor]:
    with moving_bytes():
        return pack.unpack(staged)


class _Staging:
    """Copies on their way to pinned memory."""

    def __init__(self, dtype: torch.dtype | None, moved: list[Any]) -> None:
        self.dtype, self.moved = dtype, moved
        self.pending: list[tuple[Tensor, Sequence[int], Callable[[Tensor], Sequence[Tensor]]]] = []
        self.devices: set[int] = set()
        self.nbytes = 0

    def add(
        self, source: Tensor, indexes: Sequence[int], finish: Callable[[Tensor], Sequence[Tensor]]
    ) -> None:
        if (cast := cast_for(source, self.dtype)) is not None:
            source = source.to(cast)  # a cast on the host would read the copy before it ends
        if self.nbytes + source.nbytes > limits.STAGING_BYTES:
            self.flush()
        try:
            staged = source.to(CPU, non_blocking=True)
        except RuntimeError as error:
            if not is_pinning_failure(error):
                raise
            staged = source.to(CPU)
        self.pending.append((staged, indexes, finish))
        self.devices.add(source.get_device())
        self.nbytes += source.nbytes

    def flush(self) -> None:
        for device in self.devices:
            wait_for(device)
        for staged, indexes, finish in self.pending:
            deque(map(self.moved.__setitem__, indexes, finish(staged)), 0)
        self.pending, self.devices, self.nbytes = [], set(), 0
