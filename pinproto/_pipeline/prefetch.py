"""`prefetch`: any iterable, moved ahead on a side stream."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Protocol, TypeVar, overload
from weakref import WeakKeyDictionary, WeakSet

import torch

from .._devices import DeviceLike
from ..fields import Fields
from ..protocols import Skip
from .backlog import Backlog, backlog_of, forget_abandoned
from .caution import CautiousReader
from .checkpoints import Checkpoints
from .destination import Destination, check_count
from .feed import AheadReader, Feed, Reader
from .lane import Lane
from .sources import Kind, kind_of, makes_new_batches, pins_new_batches
from .stages import Staged
from .uploader import Upload, Uploader

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

DEFAULT_DEPTH = 2
_source_ids: WeakKeyDictionary[Lane, int] = WeakKeyDictionary()


class Prefetcher(Iterable[T]):
    """What `prefetch` returns. It shows its source's public attributes as its own.

    Attributes:
        source: The iterable that `prefetch` was given.

    Examples:
        >>> import pinproto
        >>> pinproto.prefetch(pinproto.DataLoader(range(8), 4), "cpu").batch_size
        4
    """

    def __init__(self, source: Iterable[T], destination: Destination, depth: int | None) -> None:
        self.source = source
        self._destination, self._depth = destination, depth
        self._feeds: WeakSet[Feed[T]] = WeakSet()
        self._backlog = Backlog()  # for an iterator that others may rewind

    def __iter__(self) -> Iterator[T]:
        kind, uploader = kind_of(self.source), self._destination.uploader()
        if kind is Kind.UNKNOWN:
            self._wait_for_lanes()
        source = iter(self.source)
        if kind in (Kind.ITERATOR, Kind.WRAPPER):
            backlog = backlog_of(source)
        else:
            backlog = self._backlog if source is self.source else Backlog()
        backlog.forget_end()
        if uploader is None:
            reader = Reader(source, self._destination.move_on_delivery().start, backlog)
        else:
            reader = self._gpu_reader(kind, source, uploader, backlog)
        if isinstance(reader, AheadReader):
            _source_ids[reader.lane] = id(self.source)
        feed: Feed[T] = Feed(reader, partial(_redirect, uploader, reader.start))
        self._feeds.add(feed)
        return feed

    def __len__(self) -> int:
        """The source's length. A `TypeError` if it has none."""
        return len(self.source)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self.source)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "source":
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.source, name)

    def __setattr__(self, name: str, value: Any) -> None:
        ours = name.startswith("_") or name == "source" or hasattr(type(self), name)
        if not ours and hasattr(self.source, name):
            setattr(self.source, name, value)
        else:
            super().__setattr__(name, value)

    def __del__(self) -> None:
        vars(self).pop("source", None)
        forget_abandoned()

    def close(self) -> None:
        """End every loop over this object, from any thread. Dropping an iterator ends its own."""
        for feed in list(self._feeds):
            feed.close()

    def _gpu_reader(
        self, kind: Kind, source: Iterator[T], uploader: Uploader, backlog: Backlog
    ) -> Reader:
        depth = self._depth
        if depth is None:
            if kind is Kind.ITERATOR:
                return CautiousReader(source, uploader, backlog, DEFAULT_DEPTH)
            depth = DEFAULT_DEPTH if kind is Kind.RESTARTS else 0
        if depth == 0:
            start = uploader.start_owned if pins_new_batches(self.source) else uploader.start_now
            return Reader(source, start, backlog)
        start = uploader.start
        if kind is Kind.RESTARTS and makes_new_batches(self.source):
            start = uploader.start_owned
        elif type(self.source) in (list, tuple):  # no code runs that could refill a batch
            start = uploader.start_now
        checkpoints = self._track_state()
        return AheadReader(source, start, backlog, checkpoints, device=uploader.gpu, depth=depth)

    def _track_state(self) -> Checkpoints | None:
        return None

    def _wait_for_lanes(self) -> None:
        """A source may reuse its iterator, as persistent workers do, so nobody may be inside."""
        for reference in _source_ids.keyrefs():
            if (lane := reference()) is not None and _source_ids.get(lane) == id(self.source):
                lane.wait_until_idle()


def _redirect(uploader: Uploader | None, start: Callable[[Any], Staged], staged: Staged) -> Staged:
    """Stage again a batch that an earlier `prefetch` read with other arguments."""
    if isinstance(staged, Upload) and staged.uploader != uploader:
        return start(staged.take_back())
    return staged


class StatefulPrefetcher(Prefetcher[T]):
    """What `prefetch` returns for a source that has `state_dict` and `load_state_dict`.

    Examples:
        >>> import pinproto
        >>> batches = pinproto.prefetch(pinproto.StatefulDataLoader(range(4), 2), "cpu")
        >>> first = next(iter(batches))
        >>> batches.load_state_dict(batches.state_dict())
        >>> list(batches)
        [tensor([2, 3])]
    """

    source: Any
    _checkpoints: Checkpoints | None = None

    def state_dict(self) -> Any:
        """The source's state as it was just after the last batch that was delivered."""
        if self._checkpoints is None or self._checkpoints.ended:
            return self.source.state_dict()
        return self._checkpoints.delivered.snapshot

    def load_state_dict(self, state: Any) -> None:
        """End any loop that is under way, and restore the source.

        Args:
            state: What `state_dict` returned, here or on the source itself.
        """
        self.close()
        self._wait_for_lanes()
        self._checkpoints, self._backlog = None, Backlog()
        self.source.load_state_dict(state)

    def _track_state(self) -> Checkpoints | None:
        if not self._backlog.batches:  # or else the source is still ahead of the consumer
            self._checkpoints = Checkpoints(partial(_copy_of_state, self.source))
        return self._checkpoints


def _copy_of_state(source: _StatefulIterable[Any]) -> Any:
    return copy.deepcopy(source.state_dict())  # it may refer to live objects


class _StatefulIterable(Protocol[T_co]):
    def __iter__(self) -> Iterator[T_co]: ...
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


@overload
def prefetch(
    iterable: _StatefulIterable[T],
    device: DeviceLike,
    *,
    depth: int | None = None,
    dtype: torch.dtype | None = None,
    skip: Skip = (),
    fields: Fields | None = None,
) -> StatefulPrefetcher[T]: ...
@overload
def prefetch(
    iterable: Iterable[T],
    device: DeviceLike,
    *,
    depth: int | None = None,
    dtype: torch.dtype | None = None,
    skip: Skip = (),
    fields: Fields | None = None,
) -> Prefetcher[T]: ...
def prefetch(
    iterable: Iterable[T],
    device: DeviceLike,
    *,
    depth: int | None = None,
    dtype: torch.dtype | None = None,
    skip: Skip = (),
    fields: Fields | None = None,
) -> Prefetcher[T]:
    """Yield the batches of `iterable` on `device`, as a loop that calls `to` on each would.

    For CUDA, batches are uploaded on a side stream, and each is safe to use on the stream that is
    current when it is delivered. Where no batch can be lost by it, a thread reads two batches
    ahead. For other devices each batch is read and moved when it is asked for.

    Args:
        iterable: Any source of batches. It is not touched until iteration starts.
        device: The target.
        depth: Read this many batches ahead, whatever the source is. After a `break`, the unread
            batches of a source that is not an iterator are dropped. With 0, read on demand.
        dtype: As for `to`.
        skip: As for `to`.
        fields: As for `to`.

    Returns:
        An iterable with the source's length and attributes, such as `sampler` and `state_dict`.

    Raises:
        TypeError: If `iterable` cannot be iterated.
        ValueError: If `depth` is negative or not an integer, or `device` is unknown.

    Examples:
        >>> import torch, pinproto
        >>> batches = [{"x": torch.ones(2)}, {"x": torch.zeros(2)}]
        >>> [batch["x"].device.type for batch in pinproto.prefetch(batches, "meta")]
        ['meta', 'meta']
    """
    cls = type(iterable)
    if not hasattr(cls, "__iter__") and not hasattr(cls, "__getitem__"):
        raise TypeError(f"prefetch() needs an iterable of batches, not {cls.__name__}")
    if depth is not None:
        check_count("depth", depth, 0)
    stateful = hasattr(cls, "state_dict") and hasattr(cls, "load_state_dict")
    kind: type[Prefetcher[T]] = StatefulPrefetcher if stateful else Prefetcher
    return kind(iterable, Destination(device, dtype, skip, fields), depth)
