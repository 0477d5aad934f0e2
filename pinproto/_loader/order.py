"""Reads the sampler: which samples make each batch of one pass."""

from __future__ import annotations

import itertools
import pickle
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

from .messages import Stateful
from .position import Position, Request, checksum
from .samplers import Samplers
from .seeding import Reseeder, Seeding, keeping_generators

_END: Any = object()


class Order:
    """Takes one batch of indices at a time, as torch does."""

    def __init__(self, epoch: int, batches: Iterator[Any]) -> None:
        self._epoch, self._batches, self._number = epoch, batches, 0
        self.has_ended = False

    def pull(self) -> Request | None:
        if self.has_ended or (indices := next(self._batches, _END)) is _END:
            self.has_ended = True
            return None
        self._number += 1
        return Request(self._epoch, self._number - 1, 0, indices)

    def guess_next_pass(self) -> Order | None:
        """What the next pass will probably be, if it can be known without touching the sampler."""
        return None


class StreamOrder(Order):
    """An iterable dataset decides by itself."""

    def __init__(self, position: Position) -> None:
        super().__init__(position.epoch, itertools.repeat(None))
        self._number = position.batches


class SeededOrder(Order):
    """Starts at `position`, and makes the sampler's draws depend on the seed and the epoch."""

    def __init__(
        self,
        samplers: Samplers,
        batches: bool,
        seeding: Seeding,
        position: Position,
        saves: bool = False,
        resumes: bool = False,
    ) -> None:
        self._samplers, self._has_batches, self._seeding = samplers, batches, seeding
        super().__init__(position.epoch, iter(()))
        self._position = position
        self._number, self._samples = position.batches, position.samples
        # Only a sampler that we know can be seen not to split one order between the ranks.
        by_rank = samplers.is_predictable and samplers.rank is None
        self._seed = Reseeder(seeding.derive(position.epoch, "order", by_rank=by_rank))
        self._source = samplers.source
        if samplers.is_predictable:
            self._source = samplers.stand_in(position.sampler_epoch)
        self._draws = True
        with keeping_generators():
            self._start(position, position.sampler_state if resumes else None)
        self._saves = saves and any(isinstance(x, Stateful) for x in (self._source, self._items))
        # Until a generator has given an index, the sampler may describe neither this pass nor the
        # state that it was given. So a state that is known already stays.
        if position.sampler_state is None:
            position.sampler_state = self._save()
        self._state = self._save() if position.sampler_is_behind else position.sampler_state

    def pull(self) -> Request | None:
        ahead = self._position.ahead
        while (request := self._pull()) is not None and request.number in ahead:
            self._position.deliver(request)  # before the resume, and out of order
        return request

    def guess_next_pass(self) -> Order | None:
        if not self._samplers.is_predictable:
            return None
        now = self._position.sampler_epoch
        position = Position(self._epoch + 1, None if now is None else now + 1)
        return SeededOrder(self._samplers, self._has_batches, self._seeding, position)

    def _pull(self) -> Request | None:
        if self.has_ended:
            return None
        if self._draws:
            with keeping_generators():
                indices = self._next(self._number)
        else:
            indices = self._next(self._number)
        if indices is _END:
            self.has_ended = True
            return None
        size = len(indices) if self._has_batches else 1
        request = Request(self._epoch, self._number, self._samples, indices, size)
        if self._saves:
            # A short batch ran the sampler out, and its state may now describe the next pass.
            is_short = self._samplers.is_grouped and size < self._samplers.outer.batch_size
            self._state = self._state if is_short else self._save()
            request.sampler_state, request.sampler_reads = self._state, int(is_short)
        self._number, self._samples = self._number + 1, self._samples + size
        return request

    def _next(self, number: int) -> Any:
        samplers = self._samplers
        if self._draws:
            self._seed(number)
            self._draws = not samplers.is_predictable
        if not samplers.is_grouped:
            indices = next(self._items, _END)
            is_lazy = self._has_batches and isinstance(indices, Iterator)
            return list(indices) if is_lazy or type(indices) is list else indices  # it may refill
        size = samplers.outer.batch_size
        indices = list(islice(self._items, size))
        return _END if len(indices) < (size if samplers.outer.drop_last else 1) else indices

    def _start(self, position: Position, state: bytes | None) -> None:
        samplers = self._samplers
        if state is not None and position.sampler_is_behind:
            epoch = samplers.epoch
            self._open(state)
            deque(self._items, 0)  # runs what the sampler does after its last index
            if epoch is not None:
                samplers.set_epoch(epoch)
            state = None
        generators = [] if samplers.is_predictable else samplers.generators
        for generator, saved in zip(generators, position.generators, strict=False):
            generator.set_state(saved.cpu())
        position.generators = [generator.get_state() for generator in generators]
        self._open(state)
        if state is None and position.batches:
            self._fast_forward(position)
        elif position.sampler_reads:
            self._next(position.batches - 1)

    def _open(self, state: bytes | None) -> None:
        own, iterators = (None, None) if state is None else pickle.loads(state)
        self._seed(-1)
        if own is not None:
            self._source.load_state_dict(own)
        self._items: Any = iter(self._source)
        if iterators is not None:
            self._items.load_state_dict(iterators)

    def _fast_forward(self, position: Position) -> None:
        samplers, indices, numbers = self._samplers, self._next(0), range(1, position.batches)
        if samplers.is_predictable and len(numbers) > 1:
            size = samplers.outer.batch_size if samplers.is_grouped else 1
            skipped = size * (len(numbers) - 1)
            next(islice(self._items, skipped, skipped), None)
            numbers = numbers[-1:]
        for number in numbers:
            indices = self._next(number)
        if indices is _END or position.checksum not in (None, checksum(indices)):
            raise ValueError(
                f"cannot resume: the sampler does not give the same first {position.batches:,} "
                "batches as when the state was saved. If its order depends on anything but the "
                "global generators and set_epoch, give it state_dict and load_state_dict."
            )

    def _save(self) -> bytes | None:
        if not self._saves:
            return None
        source, items = self._source, self._items
        own = source.state_dict() if isinstance(source, Stateful) and source is not items else None
        return pickle.dumps((own, items.state_dict() if isinstance(items, Stateful) else None))
