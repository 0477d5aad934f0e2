"""The iterator behind `prefetch` and the nodes.

Two threads take part. The lane reads the source, starts each batch and appends it to the backlog,
until that holds `depth` batches. The consumer takes them from the other end and finishes them.
Without a lane, the consumer does both, one batch at a time.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from operator import length_hint
from queue import SimpleQueue
from typing import Any, TypeVar

import torch

from .._compat.cuda import set_own_thread_count
from .backlog import END, Backlog, Fetched, forget_abandoned
from .checkpoints import Checkpoints
from .lane import Lane
from .sources import LIST_ITERATOR
from .stages import Staged, stray_stop

T = TypeVar("T")


class Reader:
    """Fills a backlog from a source, when its consumer waits for a batch."""

    def __init__(
        self,
        source: Iterator[Any],
        start: Callable[[Any], Staged],
        backlog: Backlog | None = None,
        checkpoints: Checkpoints | None = None,
    ) -> None:
        self.backlog, self.checkpoints = backlog or Backlog(), checkpoints
        self._source: Iterator[Any] | None = source
        self.start = start

    @property
    def closed(self) -> bool:
        return self._source is None

    def wait(self) -> None:
        """Return once the backlog holds a batch, or this is closed."""
        with self.backlog.reading:
            if not self.backlog.batches and (source := self._source) is not None:
                self.backlog.batches.append(self._fetch(source))

    def after_delivery(self) -> None:
        """Called when the backlog has room again."""

    def close(self) -> None:
        self._source = None
        forget_abandoned()

    def _read(self, source: Iterator[Any]) -> Any:
        return next(source)

    def _fetch(self, source: Iterator[Any]) -> Fetched:
        try:
            try:
                batch = self._read(source)
            except StopIteration:
                return END
            try:
                position = self.checkpoints.after_fetch() if self.checkpoints else None
                return Fetched(self.start(batch), position)
            except StopIteration as error:
                raise stray_stop() from error
        except BaseException as error:
            return Fetched(error=error)


class AheadReader(Reader):
    """Fills a backlog on a lane, with up to `depth` batches that nobody has asked for yet."""

    def __init__(
        self,
        source: Iterator[Any],
        start: Callable[[Any], Staged],
        backlog: Backlog | None = None,
        checkpoints: Checkpoints | None = None,
        *,
        device: torch.device,
        depth: int,
    ) -> None:
        """With a `depth` of 0, it reads only while the consumer waits."""
        super().__init__(source, start, backlog, checkpoints)
        self._device, self._depth = device, depth
        self._threads = torch.get_num_threads()
        # On torch 2.6, `get_default_device` raises once the default has been unset.
        self._default_device = torch.empty(0).device
        self._waiting = False
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self.lane = Lane(device, at_end=forget_abandoned)
        try:
            self.lane.wait_until_idle()  # raises if the lane cannot use the device
        except BaseException:
            self.lane.close()
            raise
        self.after_delivery()

    def wait(self) -> None:
        self._waiting = True  # before the test, so that the lane cannot miss us
        try:
            while not (self.backlog.batches or self.closed or self.lane.closed):
                self.lane.nudge(self._fill)
                self._wakeups.get()
        finally:
            self._waiting = False

    def after_delivery(self) -> None:
        if self._depth:
            self.lane.nudge(self._fill)

    def close(self) -> None:
        """A read that has begun still puts its result in the backlog."""
        self._source = None
        self._wakeups.put(None)
        self.lane.close()
        forget_abandoned()

    def _fill(self) -> None:
        while self._fetch_if_room() and not self._waiting:
            pass
        # Rest until the consumer has finished its batch: taking turns with it costs far more.
        if self._waiting:
            self._wakeups.put(None)

    def _fetch_if_room(self) -> bool:
        with self.backlog.reading:
            if not self._has_room() or (source := self._source) is None:
                return False
            self.backlog.batches.append(self._fetch(source))
            return True

    def _has_room(self) -> bool:
        # In this order, because the consumer stops waiting before it takes a batch.
        batches, depth = self.backlog.batches, self._depth
        if type(source := self._source) is LIST_ITERATOR and not length_hint(source):
            depth = 0  # the loop may yet append to the list
        return (
            END not in batches and len(batches) < (depth or self._waiting) and not self.lane.closed
        )

    def _read(self, source: Iterator[Any]) -> Any:
        set_own_thread_count(self._threads)  # only pinning is held to one thread
        try:
            if self._default_device.type == "cpu":
                return next(source)
            with self._default_device:
                return next(source)
        finally:
            set_own_thread_count(1)


class Feed(Iterator[T]):
    """Yields a reader's batches. An error arrives in its batch's place, and the loop can go on.

    The reader does not refer to this object, so dropping it closes the reader.
    """

    def __init__(self, reader: Reader, adopt: Callable[[Staged], Staged] | None = None) -> None:
        """`adopt` is given each batch, for a backlog that other loops may have filled."""
        self._reader: Reader | None = reader
        self._adopt = adopt
        self._close_reader = weakref.finalize(self, reader.close)
        self._close_reader.atexit = False

    def __next__(self) -> T:
        if (reader := self._reader) is None:
            raise StopIteration
        batches, checkpoints = reader.backlog.batches, reader.checkpoints
        if not batches:
            reader.wait()
        if reader.closed or not batches:  # closed by another thread, or at exit
            raise StopIteration
        if batches[0] is END:
            self.close()
            batches.popleft()
            if checkpoints is not None:
                checkpoints.ended = True
            raise StopIteration
        fetched = batches.popleft()
        try:
            if fetched.error is not None:
                raise fetched.error
            assert fetched.staged is not None
            if checkpoints is not None and fetched.position is not None:
                checkpoints.delivered = fetched.position
            staged = fetched.staged if self._adopt is None else self._adopt(fetched.staged)
            batch: T = staged.finish()
        except StopIteration as error:
            raise stray_stop() from error
        finally:
            del fetched  # an error's traceback holds this frame, which must not hold the error
            reader.after_delivery()
        return batch

    def close(self) -> None:
        """Stop reading, and let go of the source. Any thread may call it."""
        self._reader = None
        self._close_reader()
