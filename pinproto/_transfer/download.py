"""To the host, complete on return."""

from __future__ import annotations

from collections import deque
from typing import Any, NamedTuple

from torch import Tensor

from .._compat.transfer import is_transforming, moving_bytes
from .._devices import CPU
from . import limits
from .convert import Cast
from .packing import Pack, make_packs, small_groups
from .pinning import is_pinning_failure
from .single import Blame, is_ordinary, move_one, wait_for


def download(tensors: list[Tensor], cast: Cast, blame: Blame) -> list[Tensor]:
    """Copy through pinned memory, wait once, and hand back ordinary pageable tensors."""
    moved: list[Any] = [None] * len(tensors)
    if len(tensors) > 1 and not is_transforming():
        _download_staged(tensors, cast, moved)
    for index, tensor in enumerate(tensors):
        if moved[index] is None:
            moved[index] = move_one(tensor, CPU, cast.at(index, tensor), False, blame)
    return moved


def _download_staged(tensors: list[Tensor], cast: Cast, moved: list[Any]) -> None:
    staging = _Staging(cast, moved)
    unpacked = set(range(len(tensors)))
    if len(tensors) >= limits.MIN_TENSORS:
        with moving_bytes():
            for pack in make_packs(tensors, small_groups(tensors, CPU, cast.exempt)):
                staging.add(pack.flat(), pack.indexes[0], pack)
                unpacked.difference_update(pack.indexes)
    singles = [i for i in unpacked if tensors[i].is_cuda and is_ordinary(tensors[i])]
    if sum(tensors[i].nbytes for i in singles) > limits.STAGING_BYTES:
        # One wait is out of reach, so spare the large ones their second host copy.
        singles = [i for i in singles if tensors[i].nbytes <= limits.SMALL_BYTES]
    if len(singles) > 1 or staging.pending:  # a lone download waits once either way
        for index in singles:
            staging.add(tensors[index], index)
    staging.flush()


class _Pending(NamedTuple):
    staged: Tensor
    position: int
    pack: Pack | None


class _Staging:
    """Copies on their way to pinned memory."""

    def __init__(self, cast: Cast, moved: list[Any]) -> None:
        self.cast, self.moved = cast, moved
        self.pending: list[_Pending] = []
        self.devices: set[int] = set()
        self.nbytes = 0

    def add(self, source: Tensor, position: int, pack: Pack | None = None) -> None:
        dtype = self.cast.at(position, source)
        if dtype is not None:
            source = source.to(dtype)  # a cast on the host would read the copy before it ends
        if self.nbytes + source.nbytes > limits.STAGING_BYTES:
            self.flush()
        try:
            staged = source.to(CPU, non_blocking=True)
        except RuntimeError as error:
            if not is_pinning_failure(error):
                raise
            staged = source.to(CPU)
        self.pending.append(_Pending(staged, position, pack))
        self.devices.add(source.get_device())
        self.nbytes += source.nbytes

    def flush(self) -> None:
        for device in self.devices:
            wait_for(device)
        for staged, position, pack in self.pending:
            if pack is None:
                self.moved[position] = staged.clone()
            else:
                with moving_bytes():
                    deque(map(self.moved.__setitem__, pack.indexes, pack.unpack(staged)), 0)
        self.pending, self.devices, self.nbytes = [], set(), 0
