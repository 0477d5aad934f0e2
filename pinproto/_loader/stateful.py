"""`StatefulDataLoader`: a loader that can stop after any batch and go on from there."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Iterable, Mapping, Sized
from contextlib import suppress
from multiprocessing.context import BaseContext
from typing import Any, TypeVar

import torch
from torch.utils import data

from .._compat.loading import index_sampler
from .._devices import DeviceLike
from .._ops.move import pin_memory as pin_batch
from .._pipeline.destination import check_count
from ..fields import Fields
from ..protocols import PinMemoryMap, Skip
from .announcing import ListeningIterator
from .iterator import LoaderIterator, Owner
from .loader import DataLoader, ranks
from .messages import Progress
from .passes import Pass
from .position import Position
from .samplers import Samplers
from .seeding import Seeding, draw_seed
from .state import Setup, State, decode, encode
from .streams import remembers_passes

T_co = TypeVar("T_co", covariant=True)


class StatefulDataLoader(DataLoader[T_co]):
    """A `DataLoader` with `state_dict` and `load_state_dict`. It replaces torchdata's.

    Without `seed`, it draws one from torch's generator when it is first used, and keeps that in
    its state.

    Args:
        snapshot_every_n_steps: How many batches a worker reads between calls to an iterable
            dataset's own `state_dict`. A resume reads those since the last call again, and skips
            them. With 0 or None it is never called. The other arguments are `DataLoader`'s.

    Examples:
        >>> import pinproto
        >>> loader = pinproto.StatefulDataLoader(range(6), batch_size=2)
        >>> next(iter(loader))
        tensor([0, 1])
        >>> resumed = pinproto.StatefulDataLoader(range(6), batch_size=2)
        >>> resumed.load_state_dict(loader.state_dict())
        >>> list(resumed)
        [tensor([2, 3]), tensor([4, 5])]
    """

    def __init__(
        self,
        dataset: data.Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: data.Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: data.Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: BaseContext | str | None = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        snapshot_every_n_steps: int | None = 1,
        device: DeviceLike | None = None,
        seed: int | None = None,
        fields: Fields | None = None,
        dtype: torch.dtype | None = None,
        skip: Skip = (),
        pin_memory_map: PinMemoryMap = pin_batch,
    ) -> None:
        if snapshot_every_n_steps is not None:
            check_count("snapshot_every_n_steps", snapshot_every_n_steps, 0)
        self.snapshot_every_n_steps = snapshot_every_n_steps
        self._drawn_seed: int | None = None
        self._position: Position | None = None  # of the latest pass, or the one that was loaded
        self._one_behind: Position | None = None  # before the latest batch, if a trainer needs it
        self._is_loaded = self._is_another_ranks = False
        super().__init__(
            dataset, batch_size, shuffle, sampler, batch_sampler, num_workers, collate_fn,
            pin_memory, drop_last, timeout, worker_init_fn, multiprocessing_context, generator,
            prefetch_factor=prefetch_factor, persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device, in_order=in_order, device=device, seed=seed,
            fields=fields, dtype=dtype, skip=skip, pin_memory_map=pin_memory_map,
        )  # fmt: skip

    def state_dict(self) -> dict[str, Any]:
        """The state just after the last batch that was delivered.

        Returns:
            A small dict, which `torch.load(weights_only=True)` opens if it opens the states of
            the dataset and the sampler. After a finished pass, it stands for the start of the next.
        """
        position = self._position
        if self._epochs.trainer_reads_ahead and position and not position.is_finished:
            position = self._one_behind or position
        return self._state_at(position)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass go on from a state.

        Args:
            state_dict: What `state_dict` returned.

        Raises:
            ValueError: If the state does not fit this loader, which then stays as it was.
        """
        if isinstance(state_dict, Mapping) and not state_dict:
            return  # as in torchdata, it stands for a loader that has not started
        state, samplers = decode(state_dict), Samplers(index_sampler(self))
        self._check(state, samplers)
        position, epochs = state.position, self._epochs
        self._is_another_ranks = state.rank != ranks()[0]  # Lightning gives each rank that of 0
        if self._is_another_ranks:
            position.checksum = None
        position.workers = position.workers or self._fresh_workers()
        if isinstance(last := self._iterator, LoaderIterator):
            last.close()  # the workers hold the seed, and datasets that have moved on
        self._iterator = self._one_behind = None
        if position.dataset_epoch is not None:
            self._tell_dataset(position.dataset_epoch)
        epochs.restore(position.epoch, position.sampler_epoch, state.user_sets_sampler, samplers)
        self._drawn_seed, self._position, self._is_loaded = state.seed, position, True

    @property
    def _snapshot_every(self) -> int:  # type: ignore[override]
        return self.snapshot_every_n_steps or sys.maxsize

    def _state_at(self, position: Position | None) -> dict[str, Any]:
        samplers = Samplers(index_sampler(self))
        seeding = self._seeding(samplers)
        if position is None or position.is_finished:
            self._epochs.notice(samplers)
            position = self._following(position, self._epochs.upcoming)
            position.sampler_epoch = self._epochs.next_for_sampler(samplers)
            position.dataset_epoch = self._dataset_epoch
            if not samplers.is_predictable:
                position.generators = [generator.get_state() for generator in samplers.generators]
        by_user = self._epochs.user_sets_sampler
        return encode(State(self._setup(samplers), seeding.seed, position, by_user, ranks()[0]))

    def _following(self, last: Position | None, epoch: int) -> Position:
        """The start of the pass after `last`."""
        position = Position(epoch, workers=self._fresh_workers())
        if last is None:
            return position
        position.first_epoch = last.first_epoch
        if last.is_finished and last.sampler_state is not None:
            position.sampler_state, position.sampler_is_behind = last.sampler_state, True
        if self._dataset_carries_over():
            is_iterable = isinstance(self.dataset, data.IterableDataset)
            position.workers = [
                progress.in_next_pass(last.is_finished) if is_iterable else progress
                for progress in last.workers
            ]
        return position

    def _dataset_carries_over(self) -> bool:
        lives_on = self.persistent_workers or not self.num_workers
        return lives_on and remembers_passes(self.dataset)

    def _must_count_batches(self) -> bool:
        """Whether the loaded places are in another rank's stream, so that only the count holds."""
        is_foreign = self._is_loaded and self._is_another_ranks
        is_stream = isinstance(self.dataset, data.IterableDataset)
        return is_foreign and is_stream and not self._dataset_carries_over()

    def _position_for(self, epoch: int) -> tuple[Position, bool]:
        last, resumes = self._position, self._is_loaded
        goes_on = last is not None and resumes and (last.epoch == epoch or not last.has_started)
        if last is not None and goes_on and not self._must_count_batches():
            position = _copy(last)  # so that the loaded one is still there if the pass fails
            position.epoch = epoch
            return position, True
        return self._following(None if resumes else last, epoch), False

    def _start_pass(self, owner: Owner | None) -> LoaderIterator:
        upcoming = self._epochs.upcoming
        try:
            return super()._start_pass(owner)
        except BaseException:
            self._epochs.upcoming = upcoming
            raise

    def _iterator_over(self, owner: Owner, samplers: Samplers, new: Pass) -> LoaderIterator:
        if (loaded := self._position) and self._must_count_batches() and loaded.epoch == new.epoch:
            with suppress(StopIteration):  # this rank's stream is shorter
                for _ in range(loaded.batches):
                    owner.runner.next()
        self._position, self._one_behind, self._is_loaded = new.position, None, False
        return _StatefulIterator(owner, samplers, self, new)

    def _seeding(self, samplers: Samplers) -> Seeding:
        if self.seed is None and self._drawn_seed is None:
            # A predictable sampler's generator is not used otherwise, but must still decide.
            generators = samplers.generators if samplers.is_predictable else []
            self._drawn_seed = draw_seed(next(iter(generators), self.generator))
        drawn = Seeding(self._drawn_seed or 0, samplers.rank or 0, is_explicit=False)
        return super()._seeding(samplers) or drawn

    def _fresh_workers(self) -> list[Progress]:
        return [Progress()] * max(1, self.num_workers)

    def _setup(self, samplers: Samplers) -> Setup:
        is_iterable = isinstance(self.dataset, data.IterableDataset)
        return Setup(
            is_iterable,
            _length(self.dataset),
            getattr(self.batch_sampler, "batch_size", None),
            getattr(self.batch_sampler, "drop_last", False),
            self.seed,
            # The length of the user's own may depend on the epoch, or be costly.
            _length(samplers.source) if samplers.is_predictable else None,
        )

    def _check(self, state: State, samplers: Samplers) -> None:
        for name, saved, own in zip(Setup._fields, state.setup, self._setup(samplers), strict=True):
            if saved != own:
                raise ValueError(
                    f"the state does not fit this loader: its {name.replace('_', ' ')} is "
                    f"{saved!r}, and the loader's is {own!r}"
                )
        if (copies := len(state.position.workers)) not in (0, max(1, self.num_workers)):
            raise ValueError(
                f"the state does not fit this loader: it holds the places of {copies} copies of "
                f"the dataset, so num_workers cannot change to {self.num_workers}"
            )


class _StatefulIterator(ListeningIterator):
    def __init__(
        self, owner: Owner, samplers: Samplers, loader: StatefulDataLoader[Any], new: Pass
    ) -> None:
        super().__init__(owner, samplers, loader, new)
        self._position = new.position

    def state_dict(self) -> dict[str, Any]:
        """As the loader's, for this pass."""
        try:
            state: dict[str, Any] = self._loader._state_at(self._position)
        except ReferenceError:
            raise RuntimeError(
                "with persistent workers, an iterator has a state only while its loader exists. "
                "Keep the loader in a variable."
            ) from None
        return state

    def _before_batch(self) -> None:
        epochs, loader, position = self._epochs, self._loader, self._runner.position
        if position is None or position.is_finished or self._runner.is_closed:
            return
        try:
            if loader._position is not position and not loader._is_loaded:
                loader._position = position  # another pass was opened meanwhile, as for a peek
            if epochs.trainer_reads_ahead or epochs.holds_first_batch:
                loader._one_behind = _copy(position)
        except ReferenceError:  # the loader is gone
            return


def _copy(position: Position) -> Position:
    return dataclasses.replace(position, ahead=dict(position.ahead), workers=list(position.workers))


def _length(obj: object) -> int | None:
    try:
        return len(obj) if isinstance(obj, Sized) else None
    except (TypeError, NotImplementedError):
        return None
