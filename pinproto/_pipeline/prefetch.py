"""`prefetch`: any iterable, moved ahead on a side stream."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from typing import Any, Protocol, TypeVar, overload
from weakref import WeakSet

import torch

from .._devices import DeviceLike
from .._ops.move import Skip
from .ahead import Ahead, Stage, remembering
from .destination import Destination, check_count
from .lane import Lane

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Prefetcher(Iterable[T]):
    """What `prefetch` returns."""

    def __init__(self, source: Iterable[T], destination: Destination, depth: int) -> None:
        self.source = source
        self._destination, self._depth = destination, depth
        self._iterators: WeakSet[Ahead[T]] = WeakSet()
        self._lanes: WeakSet[Lane] = WeakSet()
        self._only_pass: Ahead[T] | None = None

    def __iter__(self) -> Iterator[T]:
        if self._only_pass is not None and not self._only_pass.closed:
            return self._only_pass
        self._wait_for_lanes()  # a source may reuse its iterator, as persistent workers do
        stage, lane = self._destination.open()
        try:
            source = iter(self.source)
            ahead = self._start(source, stage, lane)
        except BaseException:
            if lane is not None:
                lane.close()
            raise
        self._iterators.add(ahead)
        if lane is not None:
            self._lanes.add(lane)
        if source is self.source:  # after a `break`, what was fetched ahead must not be lost
            self._only_pass = ahead
        return ahead

    def __len__(self) -> int:
        """The source's length. A `TypeError` if it has none."""
        return len(self.source)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self.source)

    def close(self) -> None:
        """Stop every pass over the source. Dropping an iterator stops that pass too."""
        for ahead in list(self._iterators):
            ahead.close()

    def _start(self, source: Iterator[T], stage: Stage, lane: Lane | None) -> Ahead[T]:
        return Ahead(source, stage, lane, self._depth)

    def _wait_for_lanes(self) -> None:
        for lane in list(self._lanes):
            lane.wait_until_idle()


class StatefulPrefetcher(Prefetcher[T]):
    """What `prefetch` returns for a source that has `state_dict` and `load_state_dict`."""

    source: Any
    _position: _Position | None = None

    def state_dict(self) -> Any:
        """The source's state as it was just after the last batch that was delivered."""
        position = self._position
        if position is None or position.state is None:
            return self.source.state_dict()
        return position.state

    def load_state_dict(self, state: Any) -> None:
        """Stop any pass that is under way, and restore the source."""
        self.close()
        self._wait_for_lanes()
        self._position = None
        self.source.load_state_dict(state)

    def _start(self, source: Iterator[T], stage: Stage, lane: Lane | None) -> Ahead[T]:
        if lane is None:
            return super()._start(source, stage, lane)
        position = self._position = _Position(self.source)
        stage = remembering(stage, position.read, position.keep)
        return Ahead(source, stage, lane, self._depth, at_end=lambda: position.keep(None))


class _Position:
    def __init__(self, source: Any) -> None:
        self._source = source
        self.state = self.read()  # None once the source has ended and is no longer ahead

    def read(self) -> Any:
        return copy.deepcopy(self._source.state_dict())  # it may refer to live objects

    def keep(self, state: Any) -> None:
        self.state = state


class _StatefulIterable(Protocol[T_co]):
    def __iter__(self) -> Iterator[T_co]: ...
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


@overload
def prefetch(
    iterable: _StatefulIterable[T],
    device: DeviceLike,
    *,
    depth: int = 2,
    dtype: torch.dtype | None = None,
    skip: Skip = (),
) -> StatefulPrefetcher[T]: ...
@overload
def prefetch(
    iterable: Iterable[T],
    device: DeviceLike,
    *,
    depth: int = 2,
    dtype: torch.dtype | None = None,
    skip: Skip = (),
) -> Prefetcher[T]: ...
def prefetch(
    iterable: Iterable[T],
    device: DeviceLike,
    *,
    depth: int = 2,
    dtype: torch.dtype | None = None,
    skip: Skip = (),
) -> Prefetcher[T]:
    """Yield the batches of `iterable` on `device`.

    For CUDA, a thread fetches, pins and uploads them ahead on a side stream, and each is safe to
    use on the stream that is current when it is delivered. For other devices each is fetched and
    moved when it is asked for.

    Args:
        iterable: Any source of batches. It is not touched until iteration starts.
        device: The target.
        depth: How many batches to hold ahead of the consumer.
        dtype: As for `to`.
        skip: As for `to`.
    """
    cls = type(iterable)
    if not hasattr(cls, "__iter__") and not hasattr(cls, "__getitem__"):
        raise TypeError(f"prefetch() needs an iterable of batches, not {cls.__name__}")
    check_count("depth", depth, 1)
    stateful = hasattr(cls, "state_dict") and hasattr(cls, "load_state_dict")
    kind: type[Prefetcher[T]] = StatefulPrefetcher if stateful else Prefetcher
    return kind(iterable, Destination(device, dtype, skip), depth)
