"""Uploads a batch on a side stream, and hands it over to the consumer's."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.accelerator import current_stream

from .._compat.cuda import unpooled_stream
from .._devices import selected
from .._ops.move import call_own_to
from .._transfer.convert import Cast
from .._transfer.forks import new_event
from .._transfer.move import record
from .._transfer.shipment import Shipment
from .._transfer.single import is_ordinary
from .._tree.walk import Walk

# The allocator keeps a pool per stream, so a new stream each epoch would strand memory.
side_stream = cache(unpooled_stream)


@dataclass(frozen=True)
class Uploader:
    """A stage that uploads to `gpu`. Its `start` methods differ in who else has the batch."""

    gpu: torch.device
    dtype: torch.dtype | None
    skip: frozenset[Hashable] | None

    def start(self, batch: Any) -> Upload:
        """For any batch: once this returns, its source may refill it."""
        return self.start_now(batch)

    def start_now(self, batch: Any) -> Upload:
        """Like `start`, for a batch that is finished before its source is asked for another."""
        walk = Walk(batch, "to", None, self.skip)
        if any(t.is_cpu and is_ordinary(t) and t.is_pinned() for t in walk.tensors):
            current_stream(self.gpu.index).synchronize()
        upload = Upload(self, walk)
        if upload.reads_sources:
            upload.event.synchronize()
        return upload

    def start_owned(self, batch: Any) -> Upload:
        """For a batch that nobody else has."""
        return Upload(self, Walk(batch, "to", None, self.skip))

    def start_in_place(self, batch: Any, region: Tensor) -> Upload | None:
        """For a batch in page-locked memory that torch's allocator does not track."""
        walk = Walk(batch, "to", None, self.skip)
        return None if walk.objects else Upload(self, walk, region)


class Upload:
    def __init__(self, uploader: Uploader, walk: Walk, region: Tensor | None = None) -> None:
        self.uploader, self._walk = uploader, walk
        gpu, tensors = uploader.gpu, walk.tensors
        with selected(gpu):
            producer, side = current_stream(gpu.index), side_stream(gpu)
            if on_gpu := [t for t in tensors if t.is_cuda]:
                side.wait_stream(torch.cuda.current_stream(gpu))
                record(on_gpu, side)
            torch.cuda.set_stream(side)
            try:
                self._shipment = Shipment(tensors, gpu, Cast(uploader.dtype), walk.blame, region)
            finally:
                torch.cuda.set_stream(producer)  # type: ignore[arg-type]
            self.reads_sources = self._shipment.reads_sources
            self.event = new_event()
            self.event.record(side)

    def take_back(self) -> Any:
        self.event.synchronize()
        return self._walk.rebuild(self._shipment.take_back())

    def finish(self) -> Any:
        to, walk, shipment = self.uploader, self._walk, self._shipment
        del self._walk, self._shipment
        stream = current_stream(to.gpu.index)
        self.event.wait(stream)
        moved = shipment.receive(stream)
        walk.call_methods(lambda m, obj: call_own_to(m, obj, to.gpu, to.dtype, True, to.skip))
        return walk.rebuild(moved)
