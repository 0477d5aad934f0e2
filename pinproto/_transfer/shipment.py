"""An upload in two halves: sent on one stream, and received on another."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat.transfer import is_transforming, moving_bytes
from . import limits
from .convert import Cast
from .forks import keep_in_forks
from .move import record
from .packing import PACKABLE_DTYPES, as_batched, make_packs, separate, small_groups
from .pinning import host_buffer, is_pinned, pin_one
from .single import Blame, is_dense, is_ordinary


class _Bundle(NamedTuple):
    """Tensors that arrive in one flat tensor."""

    positions: list[int]
    sent: Tensor
    cast: Tensor  # `sent` itself, unless they are cast
    views: Sequence[Tensor]  # of `cast`


class Shipment:
    """Tensors on their way to `gpu`, whose copies are queued on the current stream.

    Make it with `gpu` selected, from host tensors that nothing is still writing. Every copy
    starts from pinned memory, so none waits for the stream. `region` is a byte tensor over
    pinned memory: the tensors inside it share one copy, and are not copied on the host.
    """

    def __init__(
        self,
        tensors: list[Tensor],
        gpu: torch.device,
        cast: Cast,
        blame: Blame,
        region: Tensor | None = None,
    ) -> None:
        self._gpu, self._cast = gpu, cast
        self._origins = [tensor.device for tensor in tensors]
        self._bundles: list[_Bundle] = []
        self._singles: dict[int, Tensor] = {}
        self.reads_sources = False  # whether a queued copy reads one of the host tensors
        if region is not None:
            self._send_region(tensors, region)
        elif len(tensors) >= limits.MIN_TENSORS and not is_transforming():
            self._send_packs(tensors)
        if not self._bundles:
            self._send_singles(tensors, range(len(tensors)), blame)
        elif sum(len(bundle.positions) for bundle in self._bundles) < len(tensors):
            left = set(range(len(tensors))).difference(*(b.positions for b in self._bundles))
            self._send_singles(tensors, sorted(left), blame)

    def receive(self, stream: torch.Stream) -> list[Tensor]:
        """The tensors, for use on the current `stream`, which has waited for the copies.

        Small tensors get their own memory only now. It then belongs to `stream`, which spares
        each of them a record and an event.
        """
        moved: list[Any] = [None] * len(self._origins)
        if self._bundles:
            with moving_bytes():
                for positions, _, cast, views in self._bundles:
                    cast.record_stream(stream)
                    deque(map(moved.__setitem__, positions, separate(views, cast.dtype)), 0)
        if singles := list(self._singles.values()):
            record(singles, stream)
            keep_in_forks(singles)
        for at, tensor in self._singles.items():
            dtype = self._cast.dtype and self._cast.at(at, tensor)
            moved[at] = tensor if dtype is None else tensor.to(dtype)
        return moved

    def take_back(self) -> list[Tensor]:
        """The tensors with the devices and dtypes that they had. The copies must have ended."""
        found = dict(self._singles)
        for positions, sent, _, views in self._bundles:
            for at, view in zip(positions, views, strict=True):
                found[at] = sent.as_strided(view.shape, view.stride(), view.storage_offset())
        record(list(found.values()), torch.accelerator.current_stream(self._gpu.index))
        return [found[at].to(origin, copy=True) for at, origin in enumerate(self._origins)]

    def _send_singles(self, tensors: list[Tensor], positions: Iterable[int], blame: Blame) -> None:
        for at in positions:
            tensor = tensors[at]
            pinned = pin_one(tensor, blame, dense=True)
            if pinned is tensor and is_pinned(tensor):
                self.reads_sources = True
                keep_in_forks([tensor])
            try:
                self._singles[at] = pinned.to(self._gpu, None, True)
            except Exception as error:
                blame(error, tensor)
                raise

    def _send_packs(self, tensors: list[Tensor]) -> None:
        with moving_bytes():
            for pack in make_packs(tensors, small_groups(tensors, self._gpu, self._cast.exempt)):
                if pack.device.type == "cpu":
                    flat = pack.write_to(host_buffer(pack.numel, pack.dtype, pinned=True))
                else:
                    flat = pack.flat()
                sent = flat.to(self._gpu, None, True)
                cast = sent.to(self._gpu, self._cast.at(pack.indexes[0], sent))
                self._bundles.append(
                    _Bundle(pack.indexes, sent, cast, pack.views(as_batched(cast)))
                )

    def _send_region(self, tensors: list[Tensor], region: Tensor) -> None:
        start, exempt = region.data_ptr(), self._cast.exempt
        end = start + region.nbytes
        groups: defaultdict[tuple[torch.dtype, bool, bool], list[int]] = defaultdict(list)
        for at, tensor in enumerate(tensors):
            if (
                is_ordinary(tensor)
                and start <= tensor.data_ptr() < end
                and tensor.dtype in PACKABLE_DTYPES
                and not (tensor.requires_grad or tensor.is_conj() or tensor.is_neg())
            ):
                # One tensor with gaps would send its whole group down the slow kernel.
                groups[tensor.dtype, is_dense(tensor), at in exempt].append(at)
        if not groups:
            return
        self.reads_sources = True
        with moving_bytes():
            uploaded = region.to(self._gpu, None, True)
            for (dtype, _, _), positions in groups.items():
                size = dtype.itemsize
                sent = uploaded[: region.nbytes // size * size].view(dtype)
                cast = sent.to(self._gpu, self._cast.at(positions[0], sent))
                cut = as_batched(cast).as_strided
                views = [
                    cut(t.shape, t.stride(), (t.data_ptr() - start) // size)
                    for t in map(tensors.__getitem__, positions)
                ]
                self._bundles.append(_Bundle(positions, sent, cast, views))
