"""The loop of a worker process."""

from __future__ import annotations

import os
import socket
from time import perf_counter
from typing import Any

from .._compat.loading import set_worker_info
from .._transport.collating import collating_into
from .._transport.package import Package
from .._transport.shared_collate import own_workers
from .._transport.slots import Sizing
from .._transport.writer import Writer, is_a_few_plain_values
from .channel import Channel, Message
from .failures import describe_failure
from .messages import END, FAILURE, IDLE, NO_TIME, PACKAGE, PLAIN, SENDING, Begin, Job
from .monai_draws import seed_transforms
from .process import prepare_process
from .reading import EXHAUSTED, reader_class, seed_datapipe, shard_datapipe
from .seeding import (
    Generators,
    generators_changed_since,
    get_generators,
    seed_worker,
    vary_by_epoch,
)

_IDLE_SECONDS = 2


def run(
    end: socket.socket,
    reports: socket.socket,
    shared_activity: Any,
    worker_id: int,
    sizing: Sizing | None,
    job: Job | None,
) -> None:
    """Answer tasks until the main process hangs up. Without `job`, the first message is the job."""
    prepare_process(reports)
    own_workers.add(os.getpid())
    channel = Channel(end)
    activity = memoryview(shared_activity).cast("B").cast("q")
    worker = _TaskRunner(worker_id, sizing, activity)
    if job is not None:
        worker.accept(job)
    if sizing is not None:
        channel.limit_waits(_IDLE_SECONDS)
    while True:
        try:
            if not (channel.frames or channel.read()):
                return
        except BlockingIOError:
            worker.rest()
        if channel.frames and (answer := worker.handle(channel)) is not None:
            try:
                channel.send(answer)
            except ConnectionError:
                return
            del answer
            activity[0] = IDLE


class _TaskRunner:
    def __init__(self, worker_id: int, sizing: Sizing | None, activity: Any) -> None:
        self._id, self._activity = worker_id, activity
        self._writer = None if sizing is None else Writer(sizing)
        self._has_job = self._has_begun = False
        self._epoch: int | None = None
        self._seeded_by_user: Generators = {}  # as `worker_init_fn` left them
        # Why this worker cannot do any task, or none of this pass.
        self._start_error: Exception | None = None
        self._pass_error: Exception | None = None

    def accept(self, job: Job) -> None:
        collate = job.collate_fn
        if self._writer is not None:
            collate = collating_into(self._writer, collate)
        self._job, self._has_job = job, True
        self._reader = reader_class(job)(job, collate, self._activity)

    def rest(self) -> None:
        if self._writer is not None:
            self._writer.rest()

    def handle(self, channel: Channel) -> Message | None:
        """Act on the next message, and return the answer if it is a task."""
        if not self._has_job and self._start_error is None:
            try:
                self.accept(channel.take())
            except Exception as error:
                error.add_note("while a worker unpickled the dataset and collate_fn")
                self._start_error = error
            return None
        try:
            message = channel.take()
            if type(message) is Begin:
                self._begin(message)
                return None
            if cause := self._start_error or self._pass_error:
                raise cause
            return self._answer(*message)
        except Exception as error:
            failure = describe_failure(error, self._id)
            return Message((FAILURE, failure, None, NO_TIME, 0.0), is_plain=True)

    def _begin(self, begin: Begin) -> None:
        if self._start_error is not None:
            return
        job, self._pass_error = self._job, None
        try:
            seed_datapipe(job, begin)
            if is_new := not self._has_begun:
                self._initialize(job.first_epoch if job.is_iterable else begin.epoch)
                self._has_begun = True
            if job.seeding is not None and not (is_new and begin.epoch == self._epoch):
                self._enter(begin.epoch)
                vary_by_epoch(self._seeded_by_user, begin.epoch)
            if begin.dataset_epoch is not None:
                job.dataset.set_epoch(begin.dataset_epoch)
            self._reader.begin(begin.epoch, begin.resume)
        except Exception as error:
            if self._has_begun:
                self._pass_error = error
            else:
                self._start_error = error
        self._activity[0] = IDLE

    def _initialize(self, epoch: int) -> None:
        job = self._job
        worker_seed = self._enter(epoch)
        if job.seeding is None:
            seed_transforms(job, worker_seed)
        shard_datapipe(job, self._id)
        if job.worker_init_fn is not None:
            before = get_generators()
            job.worker_init_fn(self._id)
            self._seeded_by_user = generators_changed_since(before) if job.is_iterable else {}

    def _enter(self, epoch: int) -> int:
        """Seed this process for the epoch, and return its seed."""
        job, self._epoch = self._job, epoch
        base_seed = job.base_seed if job.seeding is None else job.seeding.base_seed(epoch)
        seed_worker(base_seed, self._id)
        set_worker_info(self._id, job.workers, base_seed + self._id, job.dataset)
        return base_seed + self._id

    def _answer(self, epoch: int, position: int, indices: Any) -> Message:
        if epoch != self._epoch:  # the next epoch is starting early
            self._enter(epoch)
        reader, writer = self._reader, self._writer
        if writer is not None:
            writer.start()
        batch = reader.read(epoch, position, indices)
        self._activity[0], self._read_at = SENDING, perf_counter()
        if batch is EXHAUSTED:
            return Message((END, None, None, NO_TIME, 0.0), is_plain=True)
        self._snapshot = reader.snapshot()
        if is_a_few_plain_values(batch):
            return self._message(PLAIN, batch, is_plain=True)
        try:
            if writer is None:
                return self._message(PLAIN, batch, is_plain=False)
            return writer.write(batch, self._seal)
        except Exception as error:
            error.add_note("while a worker pickled the batch, to send it to the main process")
            raise

    def _seal(self, package: Package) -> Message:
        return self._message(PACKAGE, tuple(package), not (package.new_slots or package.by_torch))

    def _message(self, kind: int, content: object, is_plain: bool) -> Message:
        answer = kind, content, self._snapshot, self._reader.timing, perf_counter() - self._read_at
        return Message(answer, is_plain=is_plain)
