"""Lets a trainer tell a seeded loader the epoch, in the only way that trainers do: by its sampler.

Lightning opens a pass first and calls `set_epoch` on the sampler afterwards. It restores no loader
from an end-of-epoch checkpoint, and never asks for a batch past the last. So the number that it
announces is the only sign that the open pass is of the wrong epoch.
"""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

from .iterator import LoaderIterator, Owner
from .passes import Pass
from .samplers import Listener, Samplers
from .streams import is_hub_stream

if TYPE_CHECKING:
    from .loader import DataLoader


def listen(loader: DataLoader[Any], *, made_sampler: bool) -> None:
    """Put a `Listener` where trainers look. The user's own objects stay as they are."""
    stream = loader.dataset if is_hub_stream(loader.dataset) else None
    holder = loader.batch_sampler if loader.batch_size is not None else loader
    if holder is not loader or made_sampler:
        vars(holder)["sampler"] = Listener(loader.sampler, loader._epochs, stream)


class ListeningIterator(LoaderIterator):
    """Follows an epoch that is announced after the pass was opened."""

    def __init__(
        self, owner: Owner, samplers: Samplers, loader: DataLoader[Any], new: Pass
    ) -> None:
        super().__init__(owner, samplers.outer)
        # A loader keeps the iterator of its persistent workers, and a cycle would keep both.
        self._loader: Any = weakref.proxy(loader) if loader.persistent_workers else loader
        self._epochs, self._samplers, self._epoch = loader._epochs, samplers, new.epoch
        self._is_resumed = new.position is not None and new.position.has_started
        self._calls = 0

    def __next__(self) -> Any:
        self._calls += 1
        told = self._follow_announcement() if self._calls <= 2 else None
        self._before_batch()
        try:
            return self._runner.next()
        except StopIteration:
            if told is None or told == self._epoch:
                self._epochs.has_run_out = True
                raise
        # The resumed pass had nothing left, and the trainer has moved on.
        self._epochs.renumber(told, self._epoch + 1)
        self._start_again()
        return next(self)

    def __del__(self) -> None:
        self._epochs.holds_first_batch = False

    def _before_batch(self) -> None:
        pass

    def _follow_announcement(self) -> int | None:
        """Return the epoch that was announced before the first batch of a resumed pass."""
        epochs, is_first = self._epochs, self._calls == 1
        told = epochs.told(self._samplers) if is_first or epochs.trainer_reads_ahead else None
        if is_first and told not in (None, self._epoch) and not self._is_resumed:
            self._start_again()
            self._calls = 1
        elif told is not None:
            # The rest of a resumed pass is never dropped. A trainer that was stopped in the middle
            # of an epoch counts that rest as one more.
            epochs.confirm(told, self._epoch if self._is_resumed else told, self._samplers)
        elif is_first:
            epochs.note_first_batch(self._epoch)
        epochs.holds_first_batch = is_first and self._runner.job.is_iterable
        return told if is_first and self._is_resumed else None

    def _start_again(self) -> None:
        vars(self).update(vars(iter(self._loader)))
