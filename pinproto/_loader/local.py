"""Makes the batches in the main process, for a loader with no workers."""

from __future__ import annotations

from typing import Any

from .delivery import Delivery
from .messages import IDLE, Begin, Job
from .passes import Pass, Runner
from .position import Request
from .reading import EXHAUSTED, reader_class, seed_datapipe, shard_datapipe
from .recorder import Recorder
from .seeding import keeping_generators


class LocalRunner(Runner):
    """It fetches nothing ahead, which would reorder the dataset's and the model's random draws."""

    def __init__(self, job: Job, delivery: Delivery, recorder: Recorder) -> None:
        super().__init__(job, delivery, recorder)
        self._reader = reader_class(job)(job, 0, job.collate_fn, [IDLE])

    def begin(self, new: Pass) -> None:
        super().begin(new)
        resume = new.position.workers[0] if new.position is not None and new.resumes else None
        seed_datapipe(self.job, Begin(new.epoch, new.shared_seed, resume))
        shard_datapipe(self.job, 0)
        if self.job.seeding is None:
            self._reader.begin(new.epoch, resume)
        else:
            with keeping_generators():
                self._reader.begin(new.epoch, resume)

    def _next(self) -> Any:
        self._is_midway, request, snapshot = True, None, None
        try:
            if (request := self._pass.order.pull()) is None:
                batch = EXHAUSTED
            elif self.job.seeding is None:
                batch = self._reader.read(request.epoch, request.position, request.indices)
            else:
                with keeping_generators():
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
