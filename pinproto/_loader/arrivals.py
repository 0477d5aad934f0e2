"""Stages the loader's batches as they arrive from its workers, before they are asked for.

Fetching ahead instead would advance the sampler early, and hold each batch back until the next
one exists. Torch's pin thread calls `pin_memory()` on whatever arrives, so that is our cue.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from torch.utils.data import get_worker_info

from .._pipeline.ahead import Stage, run_stage
from .._pipeline.lane import Lane
from .._transport.collate import SharedCollate

inboxes: WeakValueDictionary[int, Inbox] = WeakValueDictionary()


class Addressing:
    """A collate function that sends each batch to the inbox at `address`."""

    def __init__(self, collate_fn: Callable[[Any], Any], address: int) -> None:
        self._collate, self._address = SharedCollate(collate_fn), address

    def __call__(self, samples: Any) -> Arrival:
        worker = get_worker_info()
        assert worker is not None
        return Arrival(self._address, worker.id, self._collate._send(samples, as_parcel=True))


class Arrival:
    """A batch, or a parcel with one in it."""

    def __init__(self, address: int, worker: int, content: Any) -> None:
        self.address, self.worker, self.content = address, worker, content
        self.staged: Future[Callable[[], Any]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Arrival, (self.address, self.worker, self.content)

    def pin_memory(self) -> Arrival:
        if (inbox := inboxes.get(self.address)) is not None:
            inbox.receive(self)
        return self


class Inbox:
    def __init__(self, stage: Stage, lane: Lane, only_next: bool, workers: int | None) -> None:
        """With `only_next`, stage just the batch that is due next, to spare the GPU's memory.

        `workers` is how many take turns, or None if batches are delivered as they come.
        """
        self._stage, self._lane, self._only_next, self._workers = stage, lane, only_next, workers
        self._lock = threading.Lock()
        self._waiting: list[Arrival] = []
        self._due = 0  # a guess at the next batch's worker; a wrong one only costs overlap

    def receive(self, arrival: Arrival) -> None:
        with self._lock:
            if self._only_next:
                self._waiting.append(arrival)
                self._start_next()
            else:
                self._start(arrival)

    def collect(self, arrival: Arrival) -> Callable[[], Any]:
        """A stage, for the consumer's thread."""
        with self._lock:
            staged = self._start(arrival)
            if arrival in self._waiting:
                self._waiting.remove(arrival)
            self._due = (arrival.worker + 1) % (self._workers or 1)
            self._start_next()
        try:
            return staged.result()
        finally:  # an error's traceback holds this frame, which must not hold the error
            arrival.staged = None
            del staged

    def close(self) -> None:
        self._lane.close()
        self._waiting = []

    def _start_next(self) -> None:
        for arrival in self._waiting:
            if self._workers is None or arrival.worker == self._due:
                self._start(arrival)
                return

    def _start(self, arrival: Arrival) -> Future[Callable[[], Any]]:
        if arrival.staged is None:
            arrival.staged = self._lane.submit(partial(run_stage, self._stage, arrival.content))
            arrival.content = None
        return arrival.staged
