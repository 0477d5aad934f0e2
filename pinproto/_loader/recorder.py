"""Adds up where the time goes. It is always on, so each step is a few additions."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from .messages import Job, Timing
from .position import Request

_SLOWEST_KEPT = 5


class Recorder:
    def __init__(self) -> None:
        self.bytes_in_flight = 0
        self.why_no_slots: str | None = None
        self._last_delivery: float | None = None
        self.reset()

    def reset(self) -> None:
        self.batches = self.batches_by_torch = self.replaced_workers = 0
        self.starting = self.waiting = self.working = 0.0  # the consumer's seconds
        self.dataset = self.collate = self.hand_off = self.opening = self.upload = 0.0
        self.most_bytes_in_flight = self.bytes_in_flight
        self.slowest: list[tuple[float, Any]] = []
        self._slow_from = 0.0

    def begin_pass(self) -> None:
        self._last_delivery = None

    def add_wait(self, started: float, ended: float) -> None:
        if self._last_delivery is None:
            self.starting += ended - started
        else:
            self.working += started - self._last_delivery
            self.waiting += ended - started
        self._last_delivery = ended

    def add_batch(self, timing: Timing, hand_off: float, request: Request, job: Job) -> None:
        self.batches += 1
        self.dataset += timing[0]
        self.collate += timing[1]
        self.hand_off += hand_off
        if timing[2] > self._slow_from:
            index: Any = timing[3] if job.is_iterable else request.indices
            if not job.is_iterable and timing[3] >= 0:
                with suppress(LookupError, TypeError):  # the indices need not be a sequence
                    index = index[timing[3]]
            self._add_slow(timing[2], index)

    def hold(self, nbytes: int) -> None:
        self.bytes_in_flight += nbytes
        if self.bytes_in_flight > self.most_bytes_in_flight:
            self.most_bytes_in_flight = self.bytes_in_flight

    def _add_slow(self, seconds: float, index: Any) -> None:
        # One sample is slow in every epoch, and is listed once.
        same = [entry for entry in self.slowest if repr(entry[1]) == repr(index)]
        others = [entry for entry in self.slowest if not same or entry is not same[0]]
        others.append((max(seconds, same[0][0]) if same else seconds, index))
        self.slowest = sorted(others, key=lambda entry: -entry[0])[:_SLOWEST_KEPT]
        if len(self.slowest) == _SLOWEST_KEPT:
            self._slow_from = self.slowest[-1][0]
