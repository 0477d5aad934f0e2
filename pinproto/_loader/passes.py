"""One pass over the data, and what both ways of running it have in common."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from time import perf_counter
from typing import Any

from torch.profiler import record_function

from .._compat.loading import is_profiling
from .._pipeline.stages import Staged, stray_stop
from .delivery import Delivery
from .messages import Job
from .order import Order
from .position import Position
from .recorder import Recorder


@dataclass
class Pass:
    epoch: int
    order: Order
    shared_seed: int | None
    position: Position | None  # None unless the loader is stateful
    resumes: bool  # whether the datasets must be brought to `position`
    reported_length: int | None  # what an iterable dataset said that its length is
    dataset_epoch: int | None = None  # what `set_epoch` told it since its workers started


class Runner:
    """Yields the batches of one pass after another."""

    # Whether `prefetch` may read it ahead. Not if it borrows the global generators, keeps a state,
    # or can be restarted under that thread.
    may_change_thread = False

    def __init__(self, job: Job, delivery: Delivery, recorder: Recorder) -> None:
        self.job, self._delivery, self._recorder = job, delivery, recorder
        self.processes: list[BaseProcess] = []
        self.delivered = 0
        self.is_closed = False
        # Set during the steps that Ctrl-C, or the like, would leave half done.
        self._is_midway = False
        self._failure: str | None = None
        self._pass: Pass

    @property
    def can_go_on(self) -> bool:
        return not (self.is_closed or self._is_midway or self._failure)

    @property
    def position(self) -> Position | None:
        return self._pass.position

    def begin(self, new: Pass) -> None:
        self._pass, self.delivered = new, 0
        self._recorder.begin_pass()

    def next(self) -> Any:
        if not self.can_go_on:
            raise self._why_not()
        started = perf_counter()
        try:
            if is_profiling():
                with record_function("enumerate(DataLoader)#pinproto.__next__"):
                    batch = self._next()
            else:
                batch = self._next()
        finally:
            self._recorder.add_wait(started, perf_counter())
        self.delivered += 1
        if (length := self._pass.reported_length) is not None and self.delivered > length:
            warnings.warn(
                f"Length of IterableDataset {self.job.dataset} was reported to be {length}, but "
                f"{self.delivered} samples have been fetched. With workers, each reads its own "
                "copy of the dataset, so `__iter__` must pick that worker's share.",
                stacklevel=3,
            )
        return batch

    def close(self) -> None:
        self.is_closed = True

    def _next(self) -> Any:
        raise NotImplementedError

    def _why_not(self) -> Exception:
        if self._failure is not None:
            return RuntimeError(self._failure)
        if self._is_midway and not self.is_closed:
            return RuntimeError(
                "this pass over the loader was interrupted in the middle of a batch, which would "
                "be missing. Start a new pass with iter(loader)."
            )
        return StopIteration()

    def _end_pass(self) -> StopIteration:
        if self._pass.position is not None:
            self._pass.position.is_finished = True
        self._is_midway = False
        return StopIteration()

    def _stage(self, content: Any, is_local: bool) -> Staged:
        delivery, started = self._delivery, perf_counter()
        start = delivery.start_local if is_local else delivery.start
        try:
            if is_profiling():
                with record_function(f"pinproto.{delivery.name}"):
                    return start(content)
            return start(content)
        except StopIteration as error:
            raise stray_stop() from error
        finally:
            self._recorder.upload += perf_counter() - started
