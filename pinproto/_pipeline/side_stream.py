"""Uploads a batch on a side stream, and hands it over to the consumer's."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .._devices import selected
from .._ops.move import call_own_to, pin_for_gpu, record_stream
from .._transfer.convert import Cast
from .._transfer.region import upload_with_region
from .._transfer.single import is_ordinary
from .._transfer.upload import upload_settled
from .._transport.reader import Parcel
from .._tree.methods import Method
from .._tree.registry import rule_for
from .._tree.rule import OwnMethod
from .._tree.walk import Walk


@cache
def _side_stream(gpu: torch.device) -> torch.cuda.Stream:
    _protect_forked_children()
    # The allocator keeps a pool per stream, so a new stream each epoch would strand memory.
    return torch.cuda.Stream(gpu)  # type: ignore[no-untyped-call]


@cache
def _protect_forked_children() -> None:
    # Freeing an event, or a tensor recorded on a stream, calls CUDA, which aborts a forked
    # worker. So a child must never collect the garbage that it inherits.
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=gc.freeze)


class Uploader:
    """Its methods are stages: each starts an upload, and returns what hands the batch over."""

    def __init__(
        self, gpu: torch.device, dtype: torch.dtype | None, skip: frozenset[Hashable] | None
    ) -> None:
        self.gpu, self.dtype, self.skip = gpu, dtype, skip
        self._in_flight: tuple[torch.cuda.Event, Parcel] | None = None
        self._slots_are_safe = True

    def start(self, batch: Any) -> Callable[[], Any]:
        """For a batch whose memory its source will not write again."""
        return _Upload(self, self._walk(batch)).hand_over

    def start_borrowed(self, batch: Any) -> Callable[[], Any]:
        """For any batch: once this returns, the source may refill its host tensors."""
        started = _Upload(self, self._walk(batch))
        if started.reads_sources:
            started.event.synchronize()
        return started.hand_over

    def start_arrival(self, parcel: Any) -> Callable[[], Any]:
        """For what a worker sent. A parcel is uploaded straight from its slot if that is safe."""
        if type(parcel) is not Parcel:
            return self.start(parcel)
        if self._slots_are_safe and (opened := parcel.open_pinned(self.gpu)) is not None:
            batch, region = opened
            walk = self._walk(batch)
            if not walk.objects:
                started = _Upload(self, walk, parcel, region)
                self.settle()  # after the next copy is queued, so that the link never idles
                self._in_flight = started.event, parcel
                return started.hand_over
            self._slots_are_safe = False  # an object's own `to` starts copies that we cannot see
        return self.start(parcel.open())

    def _walk(self, batch: Any) -> Walk:
        return Walk(batch, "to", None, self.skip)

    def settle(self) -> None:
        """Wait for the last copy from a slot, and let go of that slot."""
        if self._in_flight is not None:
            self._in_flight[0].synchronize()
            self._in_flight = None


class _Upload:
    def __init__(
        self,
        uploader: Uploader,
        walk: Walk,
        parcel: Parcel | None = None,
        region: Tensor | None = None,
    ) -> None:
        gpu, dtype = self._gpu, self._dtype = uploader.gpu, uploader.dtype
        self._walk, self._parcel, self._skip = walk, parcel, uploader.skip
        self._moved_early: list[bool] = []
        with selected(gpu):
            tensors, side = walk.tensors, _side_stream(gpu)
            if parcel is None:
                self._follow_producer(walk, side)
            with torch.cuda.stream(side):
                if region is None:
                    self._moved = upload_settled(tensors, gpu, Cast(dtype), walk.blame)
                else:
                    self._moved = upload_with_region(tensors, region, gpu, Cast(dtype), walk.blame)
                walk.call_methods(self._start_object)
                self.event: torch.cuda.Event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
                self.event.record(side)

    def hand_over(self) -> Any:
        """Make the batch safe on the calling thread's current stream. Call it once."""
        stream = torch.cuda.current_stream(self._gpu)
        stream.wait_event(self.event)
        record_stream(self._moved, stream)
        moved_early = iter(self._moved_early)

        def finish_object(method: Method, obj: Any) -> Any:
            if not next(moved_early):
                return self._move_object(method, obj)
            record_stream(obj, stream)
            return obj

        self._walk.call_methods(finish_object)
        batch = self._walk.rebuild(self._moved)  # only now, since a join may launch kernels
        del self._walk, self._moved
        if self._parcel is not None:
            self._parcel.detach_survivors()
            self._parcel = None
        return batch

    def _follow_producer(self, walk: Walk, side: torch.cuda.Stream) -> None:
        """Order the side stream after whatever may still be writing the batch."""
        tensors = walk.tensors
        on_gpu = [t for t in tensors if t.is_cuda]
        pinned = [t for t in tensors if t.is_cpu and is_ordinary(t) and t.is_pinned()]
        self.reads_sources = bool(pinned or walk.objects)
        if pinned:
            torch.cuda.current_stream(self._gpu).synchronize()
        if on_gpu or walk.objects:
            side.wait_stream(torch.cuda.current_stream(self._gpu))
            record_stream(on_gpu, side)

    def _start_object(self, method: Method, obj: Any) -> Any:
        # Without its own `record_stream`, what it allocates on this stream could not be protected.
        early = isinstance(rule_for(type(obj), "record_stream"), OwnMethod)
        self._moved_early.append(early)
        pinned = pin_for_gpu(obj, self._gpu, warn=False)
        return self._move_object(method, pinned) if early else pinned

    def _move_object(self, method: Method, obj: Any) -> Any:
        return call_own_to(method, obj, self._gpu, self._dtype, True, self._skip)
