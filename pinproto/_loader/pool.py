"""Starts, hears from and stops the worker processes."""

from __future__ import annotations

import os
import selectors
import signal
import socket
import time
import warnings
from contextlib import suppress
from functools import cache
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import torch

from .._transport.leases import Sender
from .._transport.memory import why_no_slots
from .._transport.package import Package
from .._transport.reader import Parcel
from .._transport.slots import Sizing
from . import worker
from .channel import CARRIES_DESCRIPTORS, Channel, Message
from .messages import IDLE, PACKAGE, Job, Timing
from .process import STACK_SIGNAL

_GRACE_SECONDS = 5.0  # for a worker to finish its batch before it is terminated, as in torch
# Unlike epoll, these keep no state in the kernel that a forked child would share.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)
# Otherwise the collector would close the sockets of a loader in a cycle before the loader could
# stop. A pool does not refer to the dataset, which may refer to the loader.
_open_pools: set[Pool] = set()


class Answer(NamedTuple):
    worker: int
    kind: int
    content: Any  # for a package, its `Parcel`
    snapshot: bytes | None
    timing: Timing
    hand_off: float


class Worker:
    """The main process's view of one worker."""

    def __init__(
        self, context: Any, worker_id: int, sizing: Sizing | None, job: Job | None
    ) -> None:
        self.id, self.sender = worker_id, Sender()
        self.activity = context.RawArray("q", [IDLE])
        (ours, theirs), (reports, their_reports) = socket.socketpair(), socket.socketpair()
        self.channel, self._reports = Channel(ours), Channel(reports)
        with theirs, their_reports:
            arguments = theirs, their_reports, self.activity, worker_id, sizing, job
            self.process: BaseProcess = context.Process(target=worker.run, args=arguments)
            self.process.daemon = True
            self.process.start()

    def stack(self) -> str:
        """Where it is now. This works even while it is stuck in compiled code."""
        if STACK_SIGNAL is None or self.process.pid is None or not self.process.is_alive():
            return ""
        self.last_words(0)
        os.kill(self.process.pid, STACK_SIGNAL)
        return self.last_words(1.0)

    def last_words(self, patience: float) -> str:
        """What `faulthandler` has written in it."""
        text, reports = b"", self._reports.socket
        reports.settimeout(patience)
        with suppress(OSError):
            while data := reports.recv(1 << 16):
                text += data
                reports.settimeout(min(patience, 0.05))
        return text.decode(errors="replace").strip()

    def cause_of_death(self) -> str:
        self.process.join(1.0)
        code = self.process.exitcode
        if code is None:
            return "it closed its connection"
        if code >= 0:
            return f"it ended with exit code {code}"
        name = next((known.name for known in signal.Signals if known == -code), str(-code))
        hint = ", which is what the system sends when memory runs out" if name == "SIGKILL" else ""
        return f"it was killed by signal {name}{hint}"

    def release(self) -> None:
        self.channel.close()
        self._reports.close()
        self.sender.close()


class Pool:
    """`dead` lists the workers that have ended, once all their answers have been received."""

    def __init__(self, context: Any, job: Job, sizing: Sizing, may_replace: bool) -> None:
        if cause := why_no_slots():
            _warn_of_slow_transport(cause)
        self.why_no_slots = cause
        self.locks_slots = sizing.fills_at_once
        self._context, self._sizing = context, None if cause else sizing
        # A started process waits for its arguments to be read, which is after it has imported
        # torch. So the job follows as a message, and the workers start side by side.
        is_sent = CARRIES_DESCRIPTORS and context.get_start_method() != "fork"
        # That strategy counts the readers of a shared tensor as it is pickled.
        strategy = torch.multiprocessing.get_sharing_strategy()  # type: ignore[no-untyped-call]
        is_sent = is_sent and strategy != "file_system"
        self._job_message = _pickled(job) if is_sent else None
        self.workers: list[Worker] = []
        self.processes: list[BaseProcess] = []
        self.dead: list[Worker] = []
        self._selector = _Selector()
        self._alarm, self._bell = socket.socketpair()
        self._bell.setblocking(False)
        self._selector.register(self._alarm, selectors.EVENT_READ)
        _open_pools.add(self)
        try:
            for worker_id in range(job.workers):
                self.workers.append(started := self._start(worker_id, job))
                self.processes.append(started.process)
        except BaseException:
            self.stop()
            self.release()
            raise
        if not may_replace:
            self._job_message = None

    def wait(self, timeout: float) -> list[Any]:
        """Wait until there is something to `read`. An interrupt here loses nothing."""
        ready: list[Any] = self._selector.select(timeout)
        return ready

    def read(self, ready: list[Any]) -> list[Answer]:
        answers = []
        for key, _ in ready:
            source = key.data
            if source is None:
                self._alarm.recv(4096)
                continue
            channel = source.channel
            if not channel.read():
                self._selector.unregister(channel.socket)
                self.dead.append(source)
            while channel.frames:
                kind, content, *rest = channel.take()
                if kind == PACKAGE:
                    content = Parcel(source.sender, Package._make(content))
                answers.append(Answer(source.id, kind, content, *rest))
        return answers

    def wake(self) -> None:
        """End another thread's `wait`."""
        with suppress(BlockingIOError):  # it is ringing already
            self._bell.send(b"!")

    def look_for_dead(self) -> None:
        """A process that a worker forked from compiled code may keep the socket open."""
        for each in self.workers:
            if not each.process.is_alive():
                each.channel.hang_up()

    def replace(self, dead: Worker, job: Job) -> None:
        _end([dead.process], grace=0)
        dead.release()
        self.workers[dead.id] = started = self._start(dead.id, job)
        self.processes[dead.id] = started.process

    def stop(self, grace: float = _GRACE_SECONDS) -> None:
        """End the processes. Any thread may call this, at any time."""
        for each in self.workers:
            each.channel.hang_up()
        _end(self.processes, grace)

    def release(self) -> None:
        """Let go of the sockets and the slots, once no thread is receiving."""
        for each in self.workers:
            each.release()
        self._selector.close()
        self._alarm.close()
        self._bell.close()
        self.workers, self.dead, self._job_message = [], [], None
        _open_pools.discard(self)

    def _start(self, worker_id: int, job: Job) -> Worker:
        started = Worker(self._context, worker_id, self._sizing, None if self._job_message else job)
        if self._job_message is not None:
            started.channel.post(self._job_message)
        self._selector.register(started.channel.socket, selectors.EVENT_READ, started)
        return started


def _end(processes: list[BaseProcess], grace: float) -> None:
    for force in BaseProcess.terminate, BaseProcess.kill, BaseProcess.join:
        deadline = time.monotonic() + grace
        try:
            for process in processes:
                process.join(max(0.0, deadline - time.monotonic()))
        finally:  # even after Ctrl-C
            processes = [process for process in processes if process.is_alive()]
            if force is not BaseProcess.join:
                for process in processes:
                    force(process)
        grace = 1.0


def _pickled(job: Job) -> Message:
    try:
        return Message(job)
    except Exception as error:
        error.add_note(
            "while pickling the dataset, collate_fn and worker_init_fn for the workers. "
            'Only multiprocessing_context="fork" can do without that.'
        )
        raise


@cache
def _warn_of_slow_transport(cause: str) -> None:
    warnings.warn(
        f"pinproto.DataLoader cannot use its fast hand-off, because {cause}. "
        "Torch's own transport carries the batches, which is slower.",
        stacklevel=1,
    )
