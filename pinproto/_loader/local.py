"""Makes the batches in the main process, for a loader with no workers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .._compat.cuda import set_own_thread_count
from .delivery import Delivery
from .messages import IDLE, Begin, Job, Progress
from .passes import Pass, Runner
from .position import Request
from .reading import EXHAUSTED, reader_class, seed_datapipe, shard_datapipe
from .recorder import Recorder
from .seeding import Generators, Reseeder, get_generators, keeping_generators, set_generators


class LocalRunner(Runner):
    """It fetches nothing ahead, which would reorder the dataset's and the model's random draws."""

    def __init__(self, job: Job, delivery: Delivery, recorder: Recorder) -> None:
        super().__init__(job, delivery, recorder)
        self._reader = reader_class(job)(job, job.collate_fn, [IDLE])
        self._stream_generators: Generators = {}

    def begin(self, new: Pass) -> None:
        super().begin(new)
        resume = new.position.workers[0] if new.position is not None and new.resumes else None
        seed_datapipe(self.job, Begin(new.epoch, new.shared_seed, resume))
        shard_datapipe(self.job, 0)
        if self.job.seeding is None:
            return self._reader.begin(new.epoch, resume)
        with self._as_in_a_worker():
            Reseeder(self.job.seeding.derive(new.epoch, "stream"))(0)
            self._reader.begin(new.epoch, resume)
            # A state may be loaded into this very dataset later, when it has moved on.
            if new.position and not new.resumes and self._reader.has_stateful_iterator:
                new.position.workers[0] = Progress(self._reader.snapshot())

    def _next(self) -> Any:
        self._is_midway, request, snapshot = True, None, None
        try:
            if (request := self._pass.order.pull()) is None:
                batch = EXHAUSTED
            elif self.job.seeding is None:
                batch = self._reader.read(request.epoch, request.position, request.indices)
            else:
                with self._as_in_a_worker():
                    batch = self._reader.read(request.epoch, request.position, request.indices)
                    snapshot = self._reader.snapshot()
            if batch is not EXHAUSTED and self._delivery.changes_batches:
                batch = self._stage(batch, is_local=True).finish()
        except Exception:  # it is raised in the batch's place
            self._delivered(request, snapshot)
            raise
        if request is None or batch is EXHAUSTED:
            raise self._end_pass()
        self._recorder.add_batch(self._reader.timing, 0.0, request, self.job)
        self._delivered(request, snapshot)
        return batch

    def _delivered(self, request: Request | None, snapshot: bytes | None) -> None:
        if (position := self._pass.position) is not None and request is not None:
            position.record(request, 0, snapshot, self.job)
        self._is_midway = False

    @contextmanager
    def _as_in_a_worker(self) -> Iterator[None]:
        """With generators of its own, and on one thread, since more would round sums otherwise."""
        threads = torch.get_num_threads()
        with keeping_generators():
            set_generators(self._stream_generators)
            if self.job.seeding is not None and self.job.seeding.is_explicit:
                set_own_thread_count(1)
            try:
                yield
            finally:
                set_own_thread_count(threads)
                self._stream_generators = get_generators() if self.job.is_iterable else {}
