"""Uploads a batch on a side stream, and hands it over to the consumer's."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat.cuda import unpooled_stream
from .._devices import current_stream, selected
from .._ops.move import pin_for_gpu, record_stream
from .._ops.options import MoveOptions
from .._ops.own_to import call_own_to
from .._transfer.convert import Cast
from .._transfer.forks import keep_in_forks, new_event
from .._transfer.move import record
from .._transfer.shipment import Shipment
from .._tree.copies import private_copy, snapshot
from .._tree.flatten import Flat
from .._tree.handlers import OwnMethod
from .._tree.registry import REGISTRY
from .._tree.walk import Call
from .borrowing import Loan, strided_tensors_in

# The allocator keeps a pool per stream, so a new stream each epoch would strand memory.
side_stream = cache(unpooled_stream)


@dataclass(frozen=True)
class Uploader:
    """A stage that uploads to `gpu`. Its `start` methods differ in who else has the batch."""

    gpu: torch.device
    options: MoveOptions

    def start(self, batch: Any) -> Upload:
        """For any batch: once this returns, its source may refill it."""
        loan = Loan(self.gpu, lasts=True)
        with selected(self.gpu):
            copied = snapshot(batch, self.options.scope, loan.copy)
            upload = Upload(self, self._flatten(copied.batch), loan)
        upload.shares_objects = copied.shares_objects
        return upload

    def start_now(self, batch: Any) -> Upload:
        """Like `start`, for a batch that its source leaves alone until it is finished."""
        with selected(self.gpu):
            return Upload(self, self._flatten(batch), Loan(self.gpu, lasts=False))

    def start_owned(self, batch: Any) -> Upload:
        """For a batch that nobody else has, and that no download is still writing."""
        with selected(self.gpu):
            return Upload(self, self._flatten(batch))

    def start_in_place(self, batch: Any, region: Tensor) -> Upload | None:
        """For a batch in page-locked memory that torch's allocator does not track.

        Keep that memory as it is until the upload's `event` has passed. `region` is a byte tensor
        over the small tensors, which share one copy. The result is None, with nothing done, if an
        object has its own `to`, since that starts copies that the event does not cover.
        """
        if (flat := self._flatten(batch)).calls:
            return None
        with selected(self.gpu):
            return Upload(self, flat, region=region)

    def _flatten(self, batch: Any) -> Flat:
        return self.options.flatten(batch, self.gpu)


class _Early(NamedTuple):
    """An object that its own `to` has moved on the side stream."""

    moved: Any
    unmoved: Any


class Upload:
    """A batch on its way to the GPU.

    Attributes:
        event: Passes once the host tensors have been read.
        shares_objects: Whether `Uploader.start` met an object that it could not copy.
    """

    shares_objects = False

    def __init__(
        self, uploader: Uploader, flat: Flat, loan: Loan | None = None, region: Tensor | None = None
    ) -> None:
        self.uploader, self._flat, self._loan = uploader, flat, loan
        gpu, options = uploader.gpu, uploader.options
        producer, side = current_stream(gpu), side_stream(gpu)
        tensors = flat.tensors if loan is None else loan.take_tensors(flat.tensors)
        if flat.calls:
            flat.call_methods(self._pin_object)
        # What was made on the GPU is ordered by an event of its own, and holds up no upload.
        self._on_gpu = [t for t in tensors if t.is_cuda] + (loan.copies_on_gpu if loan else [])
        for call in flat.calls:
            self._on_gpu += [t for t in strided_tensors_in(call.obj) if t.is_cuda]
        self._produced = _event_on(producer) if self._on_gpu else None
        torch.cuda.set_stream(side)
        try:
            cast = Cast(options.dtype, flat.uncast)
            self._shipment = Shipment(tensors, gpu, cast, flat.blame, region)
            if flat.calls:
                flat.call_methods(self._start_object)
        except BaseException:
            side.synchronize()  # the caller gets no event, and may reuse the memory
            raise
        finally:
            torch.cuda.set_stream(producer)
        self.event = _event_on(side)
        if loan is not None and self._shipment.reads_sources:
            self.event.synchronize()

    def finish(self) -> Any:
        """The batch, safe on the calling thread's current stream. Call it once."""
        flat, shipment, on_gpu = self._flat, self._shipment, self._on_gpu
        del self._flat, self._shipment, self._on_gpu, self._loan
        stream = current_stream(self.uploader.gpu)
        self.event.wait(stream)
        if self._produced is not None:
            self._produced.wait(stream)
            _record(on_gpu, stream)
        moved = shipment.receive(stream)
        if flat.calls:
            flat.call_methods(self._finish_object)
        return flat.rebuild(moved)  # only now, since a join may launch kernels

    def take_back(self) -> Any:
        """The batch with its own devices and dtypes. Call it in place of `finish`."""
        for event in filter(None, (self.event, self._produced)):
            event.synchronize()
        self._flat.call_methods(lambda c: c.obj.unmoved if type(c.obj) is _Early else c.obj)
        return self._flat.rebuild(self._shipment.take_back())

    def _pin_object(self, call: Call) -> Any:
        if self._loan is None:
            return pin_for_gpu(call.obj, self.uploader.gpu, warn=False)
        return self._loan.take_object(call.obj)

    def _start_object(self, call: Call) -> Any:
        obj = call.obj
        # Without its own `record_stream`, what it allocates on this stream could not be protected.
        if not isinstance(REGISTRY.handler(type(obj), "record_stream"), OwnMethod):
            return obj
        if self._produced is not None:
            side = side_stream(self.uploader.gpu)
            self._produced.wait(side)
            _record(self._on_gpu, side)
        keep_in_forks(strided_tensors_in(obj))
        may_be_taken_back = self._loan is not None and self._loan.lasts
        return _Early(self._move(call, private_copy(obj) if may_be_taken_back else obj), obj)

    def _finish_object(self, call: Call) -> Any:
        if type(call.obj) is not _Early:
            return self._move(call, call.obj)
        moved = call.obj.moved
        record_stream(moved, current_stream(self.uploader.gpu))
        keep_in_forks(strided_tensors_in(moved))
        return moved

    def _move(self, call: Call, obj: Any) -> Any:
        return call_own_to(call, obj, self.uploader.gpu, self.uploader.options, True)


def _event_on(stream: torch.cuda.Stream) -> torch.cuda.Event:
    event = new_event()
    event.record(stream)
    return event


def _record(tensors: list[Tensor], stream: torch.Stream) -> None:
    record(tensors, stream)
    keep_in_forks(tensors)
