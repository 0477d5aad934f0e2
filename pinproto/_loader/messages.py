"""What the main process and a worker tell each other. A worker answers its tasks in order.

Two messages are sent for every batch, so they are plain tuples, which pickle several times faster:

- A task is the epoch, the position in it of the first sample, and the indices.
- An answer is the fields of `pool.Answer` that follow `worker`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Final, NamedTuple, Protocol, TypeAlias, runtime_checkable

from .seeding import Generators, Seeding

# A worker's shared `activity` is the offset in the batch of the sample being read, or one of these.
IDLE: Final = -1
READING: Final = -2  # the whole batch at once
COLLATING: Final = -3
SENDING: Final = -4

# The kinds of answer.
PACKAGE: Final = 0
PLAIN: Final = 1  # the batch itself
FAILURE: Final = 2
END: Final = 3  # of this worker's share of an iterable dataset


# A batch's seconds in the dataset, in collation and on its slowest sample, and that sample's offset
# in the batch or, for an iterable dataset, in the worker's stream.
Timing: TypeAlias = tuple[float, float, float, int]
NO_TIME: Final[Timing] = 0.0, 0.0, 0.0, 0


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


class Job(NamedTuple):
    """All that stays the same while a set of workers lives."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None
    is_iterable: bool
    batches: bool  # whether a task is a list of samples, or just one
    batch_size: int | None
    drop_last: bool
    workers: int
    base_seed: int
    seeding: Seeding | None
    first_epoch: int  # in which these workers, or those that they take over from, started
    snapshot_every: int  # batches between snapshots of the dataset's state; 0 for none
    rank: int
    world_size: int


class Progress(NamedTuple):
    """How to bring a fresh copy of the dataset to where one worker's is."""

    snapshot: bytes | None = None  # a pickled `Snapshot`
    reads: tuple[int, ...] = (0,)  # batches read since then, in each pass
    by_reading: Progress | None = None  # the way to a new snapshot from the one before

    def after_read(self, snapshot: bytes | None) -> Progress:
        by_reading = Progress(self.snapshot, (*self.reads[:-1], self.reads[-1] + 1))
        return by_reading if snapshot is None else Progress(snapshot, (0,), by_reading)

    def in_next_pass(self, finished: bool) -> Progress:
        # A dataset takes up a loaded state at its first read, which must be of the earlier pass.
        if not finished and self.by_reading is not None:
            return self.by_reading.in_next_pass(finished)
        # A finished pass made one more read, which ran what the dataset does after its last sample.
        return Progress(self.snapshot, (*self.reads[:-1], self.reads[-1] + finished, 0))


class Snapshot(NamedTuple):
    dataset: Any = None
    iterator: Any = None
    samples: int = 0
    generators: Generators | None = None  # the global ones that the stream has drawn from


class Begin(NamedTuple):
    """Start a pass."""

    epoch: int
    shared_seed: int | None  # for DataPipes, the same on every worker and rank
    resume: Progress | None
    dataset_epoch: int | None = None  # for its `set_epoch`
