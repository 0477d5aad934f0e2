"""`DataLoader`: torch's, with the fast hand-off, pinning and prefetching added around it."""

from __future__ import annotations

import copy
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils import data

from .._devices import DeviceLike, pin_target, selected
from .._ops import move as _ops
from .._pipeline.ahead import Ahead, Stage
from .._pipeline.destination import Destination, PinMemoryMap, check_map, pinning_stage
from .._pipeline.lane import Lane
from .._pipeline.side_stream import Uploader
from .._transport.collate import SharedCollate
from .._transport.reader import Parcel
from .arrivals import Addressing, Inbox, inboxes

T_co = TypeVar("T_co", covariant=True)

_addresses = itertools.count(1)


class DataLoader(data.DataLoader[T_co]):
    """`torch.utils.data.DataLoader` with a faster path from the workers to the device.

    It takes all of torch's arguments, and with the same seed yields the same batches.

    Args:
        device: Where batches arrive. For CUDA they are pinned, uploaded on a side stream and
            prefetched. For any other device nothing is pinned, whatever `pin_memory` says.
        pin_memory_map: Called as `pin_memory_map(batch, device)` to pin a batch.
        dtype: As for `to`. Needs `device`.
        skip: As for `to`. Needs `device`.
    """

    # Lightning rebuilds a loader from this signature, and from attributes of the same names.
    def __init__(
        self,
        dataset: data.Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: data.Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: data.Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        device: DeviceLike | None = None,
        pin_memory_map: PinMemoryMap = _ops.pin_memory,
        dtype: torch.dtype | None = None,
        skip: _ops.Skip = (),
        **kwargs: Any,
    ) -> None:
        check_map(pin_memory_map)
        self.device, self.pin_memory_map = device, pin_memory_map
        self.dtype, self.skip = dtype, _ops.skipped_names(skip)
        self._destination()
        super().__init__(
            dataset, batch_size, shuffle, sampler, batch_sampler, num_workers, collate_fn,
            pin_memory, drop_last, timeout, worker_init_fn, multiprocessing_context, generator,
            **kwargs,
        )  # fmt: skip
        if num_workers:  # accelerate builds a stock loader from this attribute
            self.collate_fn = SharedCollate(self.collate_fn)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        stage, gpu, uploader = self._plan()
        if not self.num_workers:
            # Fetching ahead would reorder the dataset's and the model's random draws.
            source = self._stock_iterator(self.collate_fn, pin_thread=False)
            return source if stage is None else _Iterator(source, stage)
        # Persistent workers keep the address that they started with.
        address = id(self) if self.persistent_workers else -next(_addresses)
        collate, staged = Addressing(self.collate_fn, address), stage or _opening(_unchanged)
        if gpu is None:
            source = self._stock_iterator(collate, pin_thread=False)
            return _Iterator(source, lambda arrival: staged(arrival.content))
        lane = Lane(gpu, uploader.settle if uploader else None)
        turns = self.num_workers if self.in_order else None
        # Before the workers restart, or their first batches would go to the last epoch's inbox.
        inbox = inboxes[address] = Inbox(staged, lane, uploader is not None, turns)
        try:
            with selected(gpu):
                source = self._stock_iterator(collate, pin_thread=True)
        except BaseException:
            inbox.close()
            raise
        return _Iterator(source, inbox.collect, inbox.close)

    def _destination(self) -> Destination | None:
        if self.device is not None:
            return Destination(self.device, self.dtype, self.skip)
        if self.dtype is not None or self.skip:
            raise ValueError("dtype and skip apply to the move, so they need device= as well")
        return None

    def _plan(self) -> tuple[Stage | None, torch.device | None, Uploader | None]:
        """What to do to each batch, the GPU that it is done for, and the uploader that does it."""
        destination = self._destination()
        if destination is not None:
            uploader = destination.uploader()
            if uploader is None:
                return _opening(destination.move_on_delivery), None, None
            return self._uploading(uploader), uploader.gpu, uploader
        if not self.pin_memory:
            return None, None, None
        target = pin_target(self.pin_memory_device or None)
        stage = _opening(pinning_stage(self.pin_memory_map, target))
        if target.type == "cuda":
            return stage, target, None
        return None if self.pin_memory_map is _ops.pin_memory else stage, None, None

    def _uploading(self, uploader: Uploader) -> Stage:
        pin = self.pin_memory_map
        if pin is not _ops.pin_memory:
            return _opening(lambda batch: uploader.start(pin(batch, uploader.gpu)))
        return uploader.start_arrival if self.num_workers else uploader.start_borrowed

    def _stock_iterator(self, collate_fn: Callable[[Any], Any], pin_thread: bool) -> Iterator[Any]:
        """Torch's own iterator, made from a twin so that our attributes stay as they were set."""
        changes = {"collate_fn": collate_fn, "pin_memory": pin_thread, "pin_memory_device": ""}
        twin = copy.copy(self)
        vars(twin).update(changes)
        iterator = super(DataLoader, twin).__iter__()
        # Torch keeps persistent workers on the loader.
        vars(self).update({k: v for k, v in vars(twin).items() if k not in changes})
        return iterator


class _Iterator(Ahead[Any]):
    def __init__(self, source: Any, stage: Stage, release: Callable[[], None] = lambda: None):
        super().__init__(source, stage)
        self._source = source
        self._release = weakref.finalize(self, release)
        self._release.atexit = False

    def __len__(self) -> int:
        return len(self._source)

    def close(self) -> None:
        self._release()
        super().close()
        self._source = ()


def _unchanged(batch: Any) -> Callable[[], Any]:
    return lambda: batch


def _opening(stage: Stage) -> Stage:
    return lambda item: stage(item.open() if type(item) is Parcel else item)
