"""Delivers the workers' batches to the consumer."""

from __future__ import annotations

import os
import sys
from concurrent.futures import Future, wait
from time import monotonic, perf_counter
from typing import Any

from torch.profiler import record_function

from .._compat.loading import is_profiling
from .._pipeline.lane import Lane
from .._pipeline.stages import Staged, stray_stop
from .._transport.reader import Parcel
from .delivery import Delivery, opened
from .dispatch import BatchTicket, Dispatcher, WorkerDied, nbytes_of
from .failures import Failure
from .messages import END, FAILURE, Job
from .passes import Pass, Runner
from .pool import Answer
from .recorder import Recorder

_CHECK_SECONDS = 1.0  # between looks at workers that have gone quiet
_CLOSE_SECONDS = 2.0


class Engine(Runner):
    def __init__(
        self,
        dispatcher: Dispatcher,
        job: Job,
        delivery: Delivery,
        recorder: Recorder,
        timeout: float,
        is_persistent: bool,
    ) -> None:
        super().__init__(job, delivery, recorder)
        self._dispatcher, self._timeout, self._is_persistent = dispatcher, timeout, is_persistent
        self._pool, self._scheduler = dispatcher.pool, dispatcher.scheduler
        self.processes, self._pid = self._pool.processes, os.getpid()
        self.may_change_thread = job.seeding is None and not is_persistent
        recorder.why_no_slots = self._pool.why_no_slots
        # Between two calls of `next`, the lane has the dispatcher. `_take_over` gets it back.
        self._lane: Lane | None = None
        self._lanes_turn: Future[None] | None = None
        self._is_wanted_back = False
        self._staged: Staged | Exception | None = None  # for the batch that is due

    def begin(self, new: Pass) -> None:
        self._take_over()
        self._is_midway, self._staged = True, None
        super().begin(new)
        if self._delivery.gpu is not None:  # a new one, as it takes over the consumer's modes
            last, self._lane = self._lane, Lane(self._delivery.gpu)
            if last is not None:
                last.close()
        self._dispatcher.begin(new)
        self._hand_over()
        self._is_midway = False

    def close(self) -> None:
        if self.is_closed or self._pid != os.getpid() or sys.is_finalizing():
            return
        self.is_closed = self._is_wanted_back = True
        self._pool.wake()
        try:
            self._pool.stop(*((0.0,) if self._failure else ()))
        finally:
            if self._lane is None:
                self._release()
            else:
                wait([self._lane.submit(self._release)], _CLOSE_SECONDS)

    def _next(self) -> Any:
        try:
            ticket, was_late = self._wait_for_due()
        except StopIteration:
            raise
        except Exception as error:
            if self.is_closed:  # by another thread
                raise StopIteration from None
            if self._is_midway or isinstance(error, WorkerDied):
                self._failure = f"the loader stopped after this error: {error}"
                self.close()
            raise
        answer, staged = ticket.result, self._staged
        assert answer is not None
        ticket.result = self._staged = None
        self._scheduler.take(was_late)
        self._dispatcher.refill()
        self._recorder.bytes_in_flight -= nbytes_of(answer)
        self._hand_over()
        try:
            batch = self._finish(answer, staged)
            self._recorder.add_batch(answer.timing, answer.hand_off, ticket.work, self.job)
        except Exception:  # it is raised in the batch's place
            self._delivered(ticket, answer)
            del answer, staged  # the traceback holds this frame, which must not hold the error
            raise
        self._delivered(ticket, answer)
        return batch

    def _wait_for_due(self) -> tuple[BatchTicket, bool]:
        """The batch to deliver, staged if there is a lane, and whether it had to be waited for."""
        scheduler, dispatcher = self._scheduler, self._dispatcher
        self._take_over()
        self._is_midway, deadline = True, None
        if scheduler.wants_news or scheduler.due() is None:
            dispatcher.accept(self._pool.read(self._pool.wait(0)))
        while True:
            if self.is_closed:
                raise StopIteration
            if self._pool.dead:
                dispatcher.replace_dead()
            if (ticket := scheduler.due()) is None:
                if not scheduler.open:
                    raise self._end_pass()
                deadline = self._wait(deadline)
            elif ticket.result is not None and ticket.result.kind == END:
                scheduler.retire(ticket.result.worker)
                scheduler.take(was_late=False)
                dispatcher.refill()
            elif self._lane is not None and self._staged is None and _has_batch(ticket):
                self._is_midway = False
                self._lanes_turn = self._lane.submit(self._stage_due)
                self._take_over()
                self._is_midway = True
            else:
                return ticket, deadline is not None

    def _wait(self, deadline: float | None) -> float:
        """Wait for an answer. Return when to give up on the next."""
        patience = self._timeout or float("inf")
        deadline = monotonic() + patience if deadline is None else deadline
        self._dispatcher.deepen()
        self._is_midway = False
        seconds = min(_CHECK_SECONDS, max(0.0, deadline - monotonic()))
        if is_profiling():
            with record_function("pinproto.wait"):
                ready = self._pool.wait(seconds)
        else:
            ready = self._pool.wait(seconds)
        if not ready and monotonic() >= deadline:
            raise self._timed_out()
        self._is_midway = True
        if not ready:
            self._pool.look_for_dead()
        elif answers := self._pool.read(ready):
            self._dispatcher.accept(answers)
            return monotonic() + patience  # as in torch, any answer is a sign of life
        return deadline

    def _timed_out(self) -> RuntimeError:
        queues, due = self._scheduler.queues, self._scheduler.open[0]
        busy = [number for number, queue in enumerate(queues) if queue]
        worker = self._pool.workers[busy[0] if due.worker is None else due.worker]
        return RuntimeError(
            f"DataLoader timed out after {self._timeout} seconds. Worker {worker.id} "
            f"(pid {worker.process.pid}) stalled {self._dispatcher.activity_of(worker)}.\n"
            f"{worker.stack()}"
        )

    def _finish(self, answer: Answer, staged: Staged | Exception | None) -> Any:
        content = answer.content
        if answer.kind == FAILURE:
            raise content.exception() if type(content) is Failure else content
        if isinstance(staged, Exception):
            raise staged
        if type(content) is Parcel and content.has_parts_by_torch:
            self._recorder.batches_by_torch += 1
        if staged is not None:
            return staged.finish()
        started = perf_counter()
        try:
            if is_profiling():
                with record_function("pinproto.hand_off"):
                    batch = opened(content)
            else:
                batch = opened(content)
        except StopIteration as error:
            raise stray_stop() from error
        self._recorder.opening += perf_counter() - started
        if self._delivery.changes_batches:
            return self._stage(batch, is_local=True).finish()
        return batch

    def _delivered(self, ticket: BatchTicket, answer: Answer) -> None:
        if (position := self._pass.position) is not None and ticket.work.number >= 0:
            position.record(ticket.work, answer.worker, answer.snapshot, self.job)
        self._is_midway = False

    def _end_pass(self) -> StopIteration:
        end = super()._end_pass()
        if self._is_persistent:
            self._hand_over()
        else:
            self.close()
        return end

    def _hand_over(self) -> None:
        if self._lane is not None and self._scheduler.open:
            self._lanes_turn = self._lane.submit(self._look_ahead)

    def _take_over(self) -> None:
        if (turn := self._lanes_turn) is not None:
            if not turn.done():
                self._is_wanted_back = True
                self._pool.wake()
            failed = turn.exception() is not None  # an interrupt during this wait loses nothing
            self._lanes_turn, self._is_wanted_back = None, self.is_closed
            if failed:
                self._is_midway = True
                turn.result()

    def _look_ahead(self) -> None:
        """On the lane: receive until the next batch is there, and stage it."""
        while not (self._is_wanted_back or self._pool.dead):
            if (ticket := self._scheduler.due()) is not None:
                return self._stage_due() if _has_batch(ticket) else None
            self._dispatcher.accept(self._pool.read(self._pool.wait(_CHECK_SECONDS)))

    def _stage_due(self) -> None:
        ticket = self._scheduler.due()
        assert ticket is not None and ticket.result is not None
        try:
            self._staged = self._stage(ticket.result.content, is_local=False)
        except Exception as error:
            self._staged = error

    def _release(self) -> None:
        self._scheduler.new_pass()
        self._scheduler.drop_early()
        self._staged, self._recorder.bytes_in_flight = None, 0
        self._pool.release()
        self._delivery.close()
        if self._lane is not None:
            self._lane.close()


def _has_batch(ticket: BatchTicket) -> bool:
    return ticket.result is not None and ticket.result.kind not in (END, FAILURE)
