"""Reads a batch's samples and collates them, in a worker or in the main process."""

from __future__ import annotations

import pickle
import reprlib
from collections.abc import Callable, Iterator, MutableSequence
from contextlib import suppress
from operator import sub
from time import perf_counter
from typing import Any, Final

import torch
from torch.profiler import record_function
from torch.utils.data import IterDataPipe, MapDataPipe, Subset, graph_settings

from .._compat.loading import is_profiling
from .messages import COLLATING, NO_TIME, READING, Begin, Job, Progress, Snapshot, Stateful
from .monai_draws import drawing_from_numpy, random_transforms
from .seeding import Reseeder, generators_changed_since, get_generators, set_generators
from .streams import forget_loaded_state, has_exact_state

EXHAUSTED: Final = object()
_brief = reprlib.Repr()
_brief.maxlist = _brief.maxtuple = 16
_brief.maxstring = _brief.maxother = 200


class Reader:
    """After each `read`, `timing` is that batch's."""

    def __init__(
        self,
        job: Job,
        collate: Callable[[Any], Any],
        activity: MutableSequence[int],
    ) -> None:
        self._job, self._collate = job, collate
        self._dataset, self._activity = job.dataset, activity
        self._epoch: int | None = None
        self._seed_sample: Reseeder | None = None
        self._seed_collate: Reseeder | None = None
        self._is_stateful = has_exact_state(job.dataset)
        self._monai_transforms: list[Any] = []
        self.has_stateful_iterator = False
        self.timing = NO_TIME

    def begin(self, epoch: int, resume: Progress | None) -> None:
        raise NotImplementedError

    def read(self, epoch: int, position: int, indices: Any) -> Any:
        """The batch, or `EXHAUSTED`."""
        if epoch != self._epoch:
            self._enter(epoch)
        if not self._monai_transforms:
            return self._read(position, indices)
        with drawing_from_numpy(self._monai_transforms):
            return self._read(position, indices)

    def _read(self, position: int, indices: Any) -> Any:
        times = [perf_counter()]
        profiling = is_profiling()
        if profiling:
            with record_function("pinproto.dataset"):
                samples, position, first = self._samples(position, indices, times)
        else:
            samples, position, first = self._samples(position, indices, times)
        if samples is EXHAUSTED:
            return EXHAUSTED
        self._activity[0] = COLLATING
        if self._seed_collate is not None:
            self._seed_collate(position)
        try:
            if profiling:
                with record_function("pinproto.collate"):
                    batch = self._collate(samples)
            else:
                batch = self._collate(samples)
        except Exception as error:
            raise _noted(error, f"while collating {self._name_batch(position, indices)}")  # noqa: B904
        spent = list(map(sub, times[1:], times)) or [0.0]
        slowest = max(spent)
        at = first + spent.index(slowest)
        self.timing = times[-1] - times[0], perf_counter() - times[-1], slowest, at
        return batch

    def snapshot(self) -> bytes | None:
        """The dataset's state, if it has one and one is due after this read."""
        raise NotImplementedError

    def _samples(self, position: int, indices: Any, times: list[float]) -> tuple[Any, int, int]:
        """The samples, the first one's position, and what `slowest_at` counts from."""
        raise NotImplementedError

    def _name_batch(self, position: int, indices: Any) -> str:
        raise NotImplementedError

    def _enter(self, epoch: int) -> None:
        self._epoch = epoch
        if self._job.seeding is not None:
            self._monai_transforms = random_transforms(self._job)


class MapReader(Reader):
    """With a seed, it seeds the global generators anew for each sample and each collation."""

    def begin(self, epoch: int, resume: Progress | None) -> None:
        self._reads_batches = _reads_batches(self._dataset)
        if resume is not None and resume.snapshot is not None:
            self._dataset.load_state_dict(Snapshot(*pickle.loads(resume.snapshot)).dataset)

    def snapshot(self) -> bytes | None:
        if not (self._is_stateful and self._job.snapshot_every):
            return None
        return pickle.dumps(tuple(Snapshot(self._dataset.state_dict())))

    def _samples(self, position: int, indices: Any, times: list[float]) -> tuple[Any, int, int]:
        dataset, activity, seed = self._dataset, self._activity, self._seed_sample
        if not self._job.batches or self._reads_batches:
            activity[0] = READING
            if seed is not None:
                seed(position)
            try:
                samples = dataset.__getitems__(indices) if self._job.batches else dataset[indices]
            except Exception as error:
                raise _noted(error, f"while reading {self._name_batch(position, indices)}")  # noqa: B904
            times.append(perf_counter())
            return samples, position, READING
        samples = []
        for offset, index in enumerate(indices):
            activity[0] = offset
            if seed is not None:
                seed(position + offset)
            try:
                samples.append(dataset[index])
            except Exception as error:
                raise _noted(error, f"while reading sample {brief(index)}")  # noqa: B904
            times.append(perf_counter())
        return samples, position, 0

    def _name_batch(self, position: int, indices: Any) -> str:
        return f"sample{'s' * self._job.batches} {brief(indices)}"

    def _enter(self, epoch: int) -> None:
        super()._enter(epoch)
        if (seeding := self._job.seeding) is not None:
            self._seed_sample = Reseeder(seeding.derive(epoch, "samples"))
            self._seed_collate = Reseeder(seeding.derive(epoch, "collate"))


class StreamReader(Reader):
    """The caller seeds the generators once, before `begin`.

    Seeding them for each sample would break a stream that seeds them alike in every worker, so
    that the workers agree on their shares.
    """

    _iterator: Iterator[Any] = iter(())
    _position = _reads = 0
    _has_ended = False

    def begin(self, epoch: int, resume: Progress | None) -> None:
        self._enter(epoch)
        resume = resume or Progress()
        self._at_start = get_generators() if self._job.seeding else {}
        self._open(resume.snapshot)
        *earlier_passes, reads = resume.reads
        for count in earlier_passes:
            self._skip(count)
            set_generators(self._at_start)
            self._open(None)
        if (found := self._skip(reads)) < reads:
            raise ValueError(
                f"cannot resume: {reads:,} batches of the dataset must be skipped, "
                f"but it has only {found:,}"
            )

    def snapshot(self) -> bytes | None:
        every, dataset, iterator = self._job.snapshot_every, self._dataset, self._iterator
        # Once it has ended, a dataset may describe the end or the next start, and nobody can tell.
        if not every or self._reads % every or self._has_ended:
            return None
        own = dataset.state_dict() if self._is_stateful and dataset is not iterator else None
        iterators = iterator.state_dict() if self.has_stateful_iterator else None  # type: ignore[attr-defined]
        if own is None and iterators is None:
            return None
        # Without a seed they start afresh, as in torchdata, whose streams may count on that.
        is_exact = self._job.seeding is not None and self._job.seeding.is_explicit
        generators = generators_changed_since(self._at_start) if is_exact else None
        return pickle.dumps(tuple(Snapshot(own, iterators, self._position, generators or None)))

    def _open(self, snapshot: bytes | None) -> None:
        saved = Snapshot(*pickle.loads(snapshot)) if snapshot else Snapshot()
        if saved.dataset is not None:
            self._dataset.load_state_dict(saved.dataset)
        elif self._job.snapshot_every:
            forget_loaded_state(self._dataset)
        iterator = self._iterator = iter(self._dataset)
        self.has_stateful_iterator = isinstance(iterator, Stateful)
        if saved.iterator is not None:
            iterator.load_state_dict(saved.iterator)
        set_generators(saved.generators or {})
        self._position, self._reads, self._has_ended = saved.samples, 0, False

    def _skip(self, reads: int) -> int:
        for done in range(reads):
            # An error was raised the first time.
            with suppress(Exception), drawing_from_numpy(self._monai_transforms):
                if (samples := self._samples(0, None, [])[0]) is EXHAUSTED:
                    return done
                self._job.collate_fn(samples)  # its draws are among the stream's
        return reads

    def _samples(self, position: int, indices: Any, times: list[float]) -> tuple[Any, int, int]:
        job, first, samples = self._job, self._position, []
        wanted = job.batch_size or 1
        self._reads += 1
        for position in range(first, first if self._has_ended else first + wanted):
            self._activity[0], self._position = position, position + 1
            try:
                samples.append(next(self._iterator))
            except StopIteration:
                self._has_ended = True
                break
            except Exception as error:
                raise _noted(error, f"while reading sample {position:,} of the stream")  # noqa: B904
            times.append(perf_counter())
        if not samples or (job.drop_last and len(samples) < wanted):
            return EXHAUSTED, first, first
        return samples if job.batches else samples[0], first, first

    def _name_batch(self, position: int, indices: Any) -> str:
        return f"the batch that starts at sample {position:,} of the stream"


def reader_class(job: Job) -> type[Reader]:
    return StreamReader if job.is_iterable else MapReader


def seed_datapipe(job: Job, begin: Begin) -> None:
    if begin.shared_seed is not None:
        shared = torch.Generator().manual_seed(begin.shared_seed)
        graph_settings.apply_random_seed(job.dataset, shared)


def shard_datapipe(job: Job, worker_id: int) -> None:
    if isinstance(job.dataset, IterDataPipe | MapDataPipe):
        shards, shard = max(1, job.workers) * job.world_size, worker_id * job.world_size + job.rank
        graph_settings.apply_sharding(job.dataset, shards, shard)


def brief(index: object) -> str:
    return _brief.repr(index)


def _reads_batches(dataset: object) -> bool:
    if type(dataset) is Subset:  # it has the method, if only to loop over its samples
        return _reads_batches(dataset.dataset)
    return bool(getattr(dataset, "__getitems__", None))


def _noted(error: Exception, note: str) -> Exception:
    if isinstance(error, StopIteration):  # it would pass for the end of the epoch
        cause, error = error, RuntimeError("the dataset or collate_fn raised StopIteration")
        error.__cause__ = cause
    vars(error).setdefault("__notes__", []).append(note)  # `add_note` fails on a frozen class
    return error
