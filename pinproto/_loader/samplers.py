"""What the loader knows of its samplers, and which epoch they are at."""

from __future__ import annotations

import copy
import inspect
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import data

from .messages import Stateful

# These draw everything when a pass starts, and keep nothing from one pass to the next.
_PREDICTABLE = frozenset(
    {list, tuple, range, data.SequentialSampler, data.RandomSampler, data.DistributedSampler}
    | {data.SubsetRandomSampler, data.WeightedRandomSampler}
)


class Listener:
    """Passes for the sampler that it wraps, and tells the loader of each call to `set_epoch`."""

    __slots__ = ("_epochs", "_stream", "_wrapped")

    def __init__(self, wrapped: Any, epochs: Epochs, stream: Any) -> None:
        for name, value in zip(self.__slots__, (epochs, stream, _bare(wrapped)), strict=True):
            object.__setattr__(self, name, value)

    def set_epoch(self, epoch: int) -> None:
        self._epochs.announce(operator.index(epoch))
        if hasattr(self._wrapped, "set_epoch"):
            self._wrapped.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        indices: Iterator[Any] = iter(self._wrapped)
        return indices

    def __len__(self) -> int:
        return len(self._wrapped)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._wrapped)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapped, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._wrapped, name, value)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return Listener, (self._wrapped, self._epochs, self._stream)


def _bare(sampler: Any) -> Any:
    return sampler._wrapped if type(sampler) is Listener else sampler


class Samplers:
    """A loader's batch sampler or sampler, and those that it wraps."""

    def __init__(self, outer: Any) -> None:
        self.outer = _bare(outer)
        # Torch's batch sampler only groups indices, so what matters is the sampler inside it.
        self.is_grouped = type(outer) is data.BatchSampler
        source = outer.sampler if self.is_grouped else outer
        self.source = _bare(source)
        self.is_predictable = type(self.source) in _PREDICTABLE
        self.chain: list[Any] = [self.outer]
        for sampler in self.chain:
            for name in "batch_sampler", "sampler":
                inner = _bare(getattr(sampler, name, None))
                if inner is not None and not any(inner is known for known in self.chain):
                    self.chain.append(inner)
        self.with_epochs = [each for each in self.chain if hasattr(each, "set_epoch")]
        if type(source) is Listener and source._stream is not None:  # it orders itself
            self.with_epochs.append(source._stream)

    @property
    def epoch(self) -> int | None:
        """The epoch that they were last told, if one of them shows it."""
        epochs = (getattr(each, "epoch", None) for each in self.with_epochs)
        return next((epoch for epoch in epochs if isinstance(epoch, int)), None)

    def set_epoch(self, epoch: int) -> None:
        for each in self.with_epochs:
            each.set_epoch(epoch)

    @property
    def generators(self) -> list[torch.Generator]:
        found = (getattr(each, "generator", None) for each in self.chain)
        return [generator for generator in found if isinstance(generator, torch.Generator)]

    @property
    def rank(self) -> int | None:
        """Which share of the samples a `DistributedSampler` takes."""
        shares = (each for each in self.chain if isinstance(each, data.DistributedSampler))
        return next((getattr(each, "rank", None) for each in shares), None)

    def stand_in(self, epoch: int | None) -> Any:
        """A copy of a predictable source, which draws from the global generator."""
        if not isinstance(self.source, data.Sampler):
            return self.source
        twin: Any = copy.copy(self.source)
        if hasattr(twin, "generator"):
            twin.generator = None
        if epoch is not None:
            twin.set_epoch(epoch)
        return twin


class _Untold(int):
    """An epoch that the user did not set, so that their own call shows even with this number."""


class Epochs:
    """Numbers the passes. The user may choose a number on the loader, or on its sampler."""

    def __init__(self) -> None:
        self.upcoming = 0
        self.user_sets_sampler = False
        self._last_seen: int | None = 0
        self._announced: int | None = None  # until a pass has taken it up
        self._latest: int | None = None
        self._offset = 0  # from a trainer's numbers to ours
        # A trainer may cycle a short loader within one of its epochs. We then count on from there.
        self.has_run_out = False  # since the latest announcement
        self._cycle: int | None = None
        # A trainer that took a stream's first batch before it announced any epoch is one batch
        # ahead of its training, and stays so. Lightning is, for a stream with no length.
        self.holds_first_batch = False
        self.trainer_reads_ahead: bool | None = None

    def watch(self, samplers: Samplers) -> None:
        if samplers.epoch == 0 and not any(isinstance(each, Stateful) for each in samplers.chain):
            for each in samplers.with_epochs:
                if isinstance(inspect.getattr_static(each, "epoch", None), int):
                    each.epoch = _Untold(0)
            self._last_seen = samplers.epoch

    def announce(self, epoch: int) -> None:
        if epoch != self._latest:  # accelerate repeats the number after a `break`
            if self._cycle is not None and epoch - 1 == self._latest:
                self._offset = self._cycle + 1 - epoch
            self._announced = self._latest = epoch
            self.has_run_out, self._cycle = False, None
        if self.trainer_reads_ahead is None:
            self.trainer_reads_ahead = self.holds_first_batch

    def note_first_batch(self, epoch: int) -> None:
        if self.has_run_out:
            self._cycle = epoch

    def renumber(self, told: int, epoch: int) -> None:
        """What was announced is the next pass, which is `epoch`."""
        self._announced, self._offset = told, epoch - told

    def told(self, samplers: Samplers) -> int | None:
        """The epoch that a sampler was told since the latest pass began."""
        # Any other sampler may count its epochs by itself.
        if self._announced is None and samplers.is_predictable:
            return samplers.epoch if self._has_changed(samplers) else None
        return self._announced

    def confirm(self, told: int, epoch: int, samplers: Samplers) -> None:
        """What was announced is the pass under way, which is `epoch`."""
        self._offset = epoch - told
        self.upcoming, self._announced, self._last_seen = epoch + 1, None, samplers.epoch

    def set(self, epoch: int, samplers: Samplers) -> None:
        samplers.set_epoch(epoch)
        self._announced, self._latest, self._offset = None, None, 0
        self.upcoming, self.user_sets_sampler, self._last_seen = epoch, False, samplers.epoch

    def restore(
        self, upcoming: int, sampler_epoch: int | None, by_user: bool, samplers: Samplers
    ) -> None:
        if sampler_epoch is not None:
            samplers.set_epoch(sampler_epoch)
        self._announced, self._latest, self._offset = None, None, 0
        self.upcoming, self.user_sets_sampler, self._last_seen = upcoming, by_user, samplers.epoch

    def notice(self, samplers: Samplers) -> None:
        """Follow a call to the sampler's own `set_epoch`."""
        epoch, has_changed = samplers.epoch, self._has_changed(samplers)
        if self._announced is not None and (epoch == self._announced or not has_changed):
            self.upcoming = self._announced + self._offset
            self.user_sets_sampler, self._last_seen = has_changed and epoch == self.upcoming, epoch
        elif epoch is not None and has_changed:
            self.upcoming, self.user_sets_sampler, self._last_seen = epoch, True, epoch
            self._announced = None

    def next_for_sampler(self, samplers: Samplers) -> int | None:
        """For a state between passes. A trainer that reads ahead would announce it too late."""
        is_ours_to_set = self.trainer_reads_ahead and not self.user_sets_sampler
        return self.upcoming if is_ours_to_set and samplers.epoch is not None else samplers.epoch

    def begin(self, samplers: Samplers, advances_sampler: bool) -> tuple[int, int | None]:
        """The new pass's epoch, and the one that its sampler must use."""
        self.notice(samplers)
        epoch, sampler_epoch = self.upcoming, samplers.epoch
        advances_sampler = advances_sampler or self._announced is not None
        self.upcoming, self._announced = epoch + 1, None
        if sampler_epoch is not None and advances_sampler and not self.user_sets_sampler:
            sampler_epoch = epoch
            # A predictable one has a stand-in. Left alone, it shows each call of the user's.
            if not samplers.is_predictable:
                is_watched = type(self._last_seen) is _Untold
                samplers.set_epoch(_Untold(epoch) if is_watched else epoch)
                self._last_seen = samplers.epoch
        return epoch, sampler_epoch

    def _has_changed(self, samplers: Samplers) -> bool:
        epoch, last = samplers.epoch, self._last_seen
        return epoch is not None and (
            epoch != last or (type(last) is _Untold and type(epoch) is not _Untold)
        )
