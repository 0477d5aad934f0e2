"""How far a pass has come, as of the last batch delivered."""

from __future__ import annotations

import zlib
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .._tree.search import SCALARS
from .channel import Message
from .messages import Job, Progress


@dataclass(slots=True, eq=False)
class Request:
    """One batch that the sampler asked for."""

    epoch: int
    number: int
    position: int  # of its first sample in the epoch
    indices: Any
    size: int = 0
    sampler_state: bytes | None = None  # just after it, if the sampler has one
    sampler_reads: int = 0  # or else so many batches before that
    message: Message | None = None
    deaths: int = 0  # of workers, while they made it


@dataclass(eq=False)
class Position:
    epoch: int
    sampler_epoch: int | None = None
    dataset_epoch: int | None = None
    batches: int = 0  # all of the first so many were delivered
    samples: int = 0
    # Later ones that were delivered out of order. None until the sampler has given them again.
    ahead: dict[int, Request | None] = field(default_factory=dict)
    last: Request | None = None
    checksum: int | None = None  # of the last one's indices, when there is no `last`
    sampler_state: bytes | None = None
    sampler_reads: int = 0  # batches taken from the sampler since that state
    sampler_is_behind: bool = False  # that state is from the end of the pass before
    generators: list[Tensor] = field(default_factory=list)  # the samplers', at the start
    workers: list[Progress] = field(default_factory=list)
    first_epoch: int | None = None  # of the workers
    turn: int = 0  # the worker that delivers next
    is_finished: bool = False

    @property
    def has_started(self) -> bool:
        return bool(self.batches or self.ahead)

    def deliver(self, request: Request) -> None:
        self.ahead[request.number] = request
        while (done := self.ahead.get(self.batches)) is not None:
            del self.ahead[self.batches]
            self.batches, self.samples = self.batches + 1, done.position + done.size
            self.last, self.sampler_is_behind = done, False
            self.sampler_state, self.sampler_reads = done.sampler_state, done.sampler_reads

    def record(self, request: Request, worker: int, snapshot: bytes | None, job: Job) -> None:
        """The user has been given this batch, or its error."""
        self.turn = worker + 1
        if job.is_iterable:
            self.batches += 1
        else:
            self.deliver(request)
        if job.is_iterable or snapshot is not None:
            self.workers[worker] = self.workers[worker].after_read(snapshot)


def checksum(indices: Any) -> int | None:
    """Tells whether a sampler gives the same batch again. None if its indices cannot be read."""
    try:
        return zlib.crc32(repr(_plain(indices)).encode())
    except TypeError:
        return None


def _plain(index: Any) -> object:
    index = index.tolist() if hasattr(index, "tolist") else index  # from NumPy or torch
    if isinstance(index, list | tuple):
        return list(index) if SCALARS.issuperset(map(type, index)) else list(map(_plain, index))
    if type(index) not in SCALARS:
        raise TypeError("its text may hold an address")
    return index
