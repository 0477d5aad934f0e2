"""Many small tensors as one flat tensor, and back to tensors with their own storage."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from collections.abc import Set as AbstractSet

import torch
from torch import Tensor

from .._compat.tensors import has_names
from .._compat.transfer import clone_all, flatten, unflatten
from . import limits

BATCHED_DTYPES = frozenset(
    {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
    | {torch.half, torch.bfloat16, torch.float, torch.double, torch.cfloat, torch.cdouble}
)
# Not every release has batched kernels for these, so they travel as integers of their size.
_STAND_INS = {
    torch.uint16: torch.int16,
    torch.uint32: torch.int32,
    torch.uint64: torch.int64,
    **{d: torch.uint8 for n, d in vars(torch).items() if n.startswith("float8_")},
}
PACKABLE_DTYPES = BATCHED_DTYPES | _STAND_INS.keys()
# Below this mean size, a second host copy costs less than one Python call per tensor.
_TINY_BYTES = 4 << 10
# Up to 32,768 elements `cat` is a loop of plain copies. Past that, each input costs far more.
_SERIAL_NUMEL = 24_000


class Pack:
    """Tensors of one dtype and device that travel together. Use it under `moving_bytes`."""

    def __init__(self, indexes: list[int], tensors: list[Tensor], sizes: list[int]) -> None:
        self.indexes, self._sizes = indexes, sizes
        self.dtype, self.device = tensors[0].dtype, tensors[0].device
        self.numel = sum(sizes)
        self.nbytes = self.numel * self.dtype.itemsize
        self._layouts = self._pieces = tensors
        self._strides = list(map(Tensor.stride, tensors))
        self._vectors = self._strides.count((1,)) == len(tensors)
        if not self._vectors and not all(map(Tensor.is_contiguous, tensors)):
            # A clone has the strides that `Tensor.to` gives, and travels in its memory order.
            self._layouts = [t if t.is_contiguous() else t.clone() for t in tensors]
            self._strides = list(map(Tensor.stride, self._layouts))
            self._pieces = [
                t if t.is_contiguous() else t.as_strided((t.numel(),), (1,)) for t in self._layouts
            ]

    def flat(self) -> Tensor:
        return torch.cat(self._pieces) if self._vectors else flatten(self._pieces)

    def write_to(self, buffer: Tensor) -> Tensor:
        pieces = self._pieces
        if not self._vectors and self.nbytes < _TINY_BYTES * len(pieces):
            step = max(1, _SERIAL_NUMEL * len(pieces) // self.numel)
            pieces = [flatten(pieces[at : at + step]) for at in range(0, len(pieces), step)]
        elif not self._vectors:
            pieces = list(map(Tensor.flatten, pieces))
        return torch.cat(pieces, out=buffer)

    def views(self, flat: Tensor) -> Sequence[Tensor]:
        """The tensors, as views of `flat`."""
        if self._vectors:
            return flat.split_with_sizes(self._sizes)
        views = unflatten(flat, self._layouts)
        if list(map(Tensor.stride, views)) == self._strides:
            return views
        return [
            view if view.stride() == stride else view.as_strided(view.shape, stride)
            for view, stride in zip(views, self._strides, strict=True)
        ]

    def unpack(self, flat: Tensor) -> Sequence[Tensor]:
        return separate(self.views(as_batched(flat)), flat.dtype)


def as_batched(flat: Tensor) -> Tensor:
    return flat.view(_STAND_INS[flat.dtype]) if flat.dtype in _STAND_INS else flat


def separate(views: Sequence[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    """Give each view of an `as_batched` tensor its own storage and version counter."""
    copies = clone_all(views)
    return [copy.view(dtype) for copy in copies] if dtype in _STAND_INS else copies


def small_groups(
    tensors: list[Tensor], target: torch.device, apart: AbstractSet[int]
) -> list[list[int]]:
    """The positions of tensors that gain from travelling together, by device and dtype.

    The positions `apart` share no group with the others.
    """
    host: defaultdict[torch.dtype, list[int]] = defaultdict(list)
    gpus: defaultdict[tuple[int, torch.dtype], list[int]] = defaultdict(list)
    tracking, strided, small = torch.is_grad_enabled(), torch.strided, limits.SMALL_BYTES
    for index, tensor in enumerate(tensors):
        if (
            type(tensor) is Tensor
            and tensor.layout is strided
            and not (tensor.is_nested or (tracking and tensor.requires_grad))
            and 0 < tensor.nbytes <= small
        ):
            if tensor.is_cpu:
                host[tensor.dtype].append(index)
            elif tensor.is_cuda:
                gpus[tensor.get_device(), tensor.dtype].append(index)
    groups = [g for g in (*host.values(), *gpus.values()) if tensors[g[0]].device != target]
    if sum(map(len, groups)) < limits.MIN_TENSORS:
        return []
    if apart:
        halves = ([i for i in g if (i in apart) is side] for g in groups for side in (False, True))
        return list(filter(None, halves))
    return groups


def make_packs(tensors: list[Tensor], groups: list[list[int]]) -> Iterator[Pack]:
    """The packs for `small_groups`. None is larger than the staging limit."""
    for indexes in groups:
        members = [tensors[i] for i in indexes]
        if (
            len(members) > 1
            and members[0].dtype in PACKABLE_DTYPES
            and not (has_names and any(map(has_names, members)))
        ):
            yield from _bounded(indexes, members)


def _bounded(indexes: list[int], members: list[Tensor]) -> Iterator[Pack]:
    sizes = list(map(Tensor.numel, members))
    if sum(sizes) * members[0].element_size() <= limits.STAGING_BYTES or len(members) == 1:
        yield Pack(indexes, members, sizes)
    else:
        half = len(members) // 2
        yield from _bounded(indexes[:half], members[:half])
        yield from _bounded(indexes[half:], members[half:])
