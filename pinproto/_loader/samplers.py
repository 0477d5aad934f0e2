"""What the loader knows of its samplers, and which epoch they are at."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch.utils import data

# These draw everything when a pass starts, and keep nothing from one pass to the next.
_PREDICTABLE = frozenset(
    {list, tuple, range, data.SequentialSampler, data.RandomSampler, data.DistributedSampler}
    | {data.SubsetRandomSampler, data.WeightedRandomSampler}
)


class Samplers:
    """A loader's batch sampler or sampler, and those that it wraps."""

    def __init__(self, outer: Any) -> None:
        self.outer = outer
        # Torch's batch sampler only groups indices, so what matters is the sampler inside it.
        self.is_grouped = type(outer) is data.BatchSampler
        self.source: Any = self.outer.sampler if self.is_grouped else outer
        self.is_predictable = type(self.source) in _PREDICTABLE
        self.chain: list[Any] = [outer]
        for sampler in self.chain:
            for inner in (getattr(sampler, name, None) for name in ("batch_sampler", "sampler")):
                if inner is not None and not any(inner is known for known in self.chain):
                    self.chain.append(inner)
        self.with_epochs = [each for each in self.chain if hasattr(each, "set_epoch")]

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
    def shares_out_ranks(self) -> bool:
        return any(isinstance(each, data.DistributedSampler) for each in self.chain)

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


class Epochs:
    """Numbers the passes. The user may choose a number on the loader, or on its sampler."""

    def __init__(self) -> None:
        self.upcoming = 0
        self.user_sets_sampler = False
        self._last_seen: int | None = 0

    def set(self, epoch: int, samplers: Samplers) -> None:
        samplers.set_epoch(epoch)
        self.upcoming, self.user_sets_sampler, self._last_seen = epoch, False, samplers.epoch

    def restore(
        self, upcoming: int, sampler_epoch: int | None, by_user: bool, samplers: Samplers
    ) -> None:
        if sampler_epoch is not None:
            samplers.set_epoch(sampler_epoch)
        self.upcoming, self.user_sets_sampler, self._last_seen = upcoming, by_user, samplers.epoch

    def notice(self, samplers: Samplers) -> None:
        """Follow a call to the sampler's own `set_epoch`."""
        if (epoch := samplers.epoch) is not None and epoch != self._last_seen:
            self.upcoming, self.user_sets_sampler, self._last_seen = epoch, True, epoch

    def begin(self, samplers: Samplers, advances_sampler: bool) -> tuple[int, int | None]:
        """The new pass's epoch, and the one that its sampler must use."""
        self.notice(samplers)
        epoch, sampler_epoch = self.upcoming, samplers.epoch
        self.upcoming += 1
        if sampler_epoch is not None and advances_sampler and not self.user_sets_sampler:
            sampler_epoch = epoch
            # A predictable one has a stand-in. Left alone, it shows each call of the user's.
            if not samplers.is_predictable:
                samplers.set_epoch(epoch)
                self._last_seen = samplers.epoch
        return epoch, sampler_epoch
