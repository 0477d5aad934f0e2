"""To a GPU, from the host or from another GPU."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.accelerator import current_stream

from .._compat.transfer import is_transforming, moving_bytes
from .._devices import selected
from . import limits
from .convert import Cast
from .packing import Pack, make_packs, small_groups
from .pinning import host_buffer
from .single import Blame, move_one


def upload(
    tensors: list[Tensor], device: torch.device, cast: Cast, blame: Blame, may_wait: bool = False
) -> list[Tensor]:
    """Queue the copies on the current stream. A pageable source is read now.

    With `may_wait`, the host may wait for the stream if that saves copies.
    """
    moved: list[Any] = [None] * len(tensors)
    if len(tensors) >= limits.MIN_TENSORS and not is_transforming():
        with selected(device), moving_bytes():
            for pack, flat in upload_packs(tensors, device, cast, may_wait):
                deque(map(moved.__setitem__, pack.indexes, pack.unpack(flat)), 0)
    dtype, exempt = cast
    for index, done in enumerate(moved):
        if done is None:
            wanted = None if index in exempt else dtype
            moved[index] = move_one(tensors[index], device, wanted, True, blame)
    return moved


def upload_packs(
    tensors: list[Tensor], device: torch.device, cast: Cast, may_wait: bool
) -> Iterator[tuple[Pack, Tensor]]:
    """Each pack that can be made safely, with its flat tensor on the selected `device`."""
    # A graph would replay the copy from a staging buffer, not from the sources.
    if torch.cuda.is_current_stream_capturing():
        return
    groups = small_groups(tensors, device, cast.exempt)
    staged = 0
    for pack in make_packs(tensors, _readable(tensors, groups, device, may_wait)):
        # Reusing a pinned buffer would take a wait, so past the limit the driver stages.
        staged += pack.nbytes if pack.device.type == "cpu" else 0
        yield pack, _send(pack, device, cast, pinned=staged <= limits.STAGING_BYTES)


def _readable(
    tensors: list[Tensor], groups: list[list[int]], device: torch.device, may_wait: bool
) -> list[list[int]]:
    """The groups, less the tensors that the host must not read yet.

    A queued download may still write any pinned tensor, and leaves no mark on it if it goes
    through `.data` or NumPy. Only an idle stream proves that there is none.
    """
    if not groups or (stream := current_stream(device.index)).query():
        return groups
    pageable = [
        [i for i in group if not tensors[i].is_pinned()] if tensors[group[0]].is_cpu else group
        for group in groups
    ]
    if may_wait and sum(map(len, groups)) - sum(map(len, pageable)) >= limits.MIN_TENSORS:
        stream.synchronize()
        return groups
    return pageable


def _send(pack: Pack, device: torch.device, cast: Cast, pinned: bool) -> Tensor:
    if pack.device.type == "cpu":
        flat = pack.write_to(host_buffer(pack.numel, pack.dtype, pinned))
    else:
        flat = pack.flat()
    return flat.to(device, non_blocking=True).to(device, cast.at(pack.indexes[0], flat))
