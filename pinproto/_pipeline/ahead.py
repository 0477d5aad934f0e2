"""The iterator behind the loader, `prefetch` and the nodes."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeAlias, TypeVar

from .lane import Lane

T = TypeVar("T")
# Does what can be done early for an item, and returns what finishes it on the consumer's thread.
Stage: TypeAlias = Callable[[Any], Callable[[], Any]]


class Ahead(Iterator[T]):
    """Yields a source's items, with `depth` more of them fetched and staged on a lane.

    Errors arrive in their item's place, and iteration can go on after one. Nothing on the lane
    refers to this object, so dropping it stops the lane.
    """

    def __init__(
        self,
        source: Iterator[Any],
        stage: Stage,
        lane: Lane | None = None,
        depth: int = 0,
        at_end: Callable[[], None] = lambda: None,
    ) -> None:
        """Without a lane, all the work happens in `next`."""
        feed = _Feed(source, stage)
        self._feed: _Feed | None = feed
        self._lane, self._at_end = lane, at_end
        self._pending: deque[Future[Callable[[], Any] | None]] = deque()
        if lane is not None:
            weakref.finalize(self, lane.close).atexit = False
            self._pending.extend(lane.submit(feed.stage_next) for _ in range(depth))

    @property
    def closed(self) -> bool:
        return self._feed is None

    def __next__(self) -> T:
        if self._feed is None:
            raise StopIteration
        if self._lane is None:
            deliver = self._feed.stage_next()
        else:
            self._pending[0].exception()  # waits; Ctrl-C here loses no item
            self._pending.append(self._lane.submit(self._feed.stage_next))
            deliver = self._pending.popleft().result()
        if deliver is None:
            self.close()
            self._at_end()
            raise StopIteration
        item: T = deliver()
        return item

    def close(self) -> None:
        """Stop, and let go of the source and of the batches that were fetched ahead."""
        if self._lane is not None:
            self._lane.close()
        self._pending.clear()
        self._feed = None


class _Feed:
    def __init__(self, source: Iterator[Any], stage: Stage) -> None:
        self._source, self._stage = source, stage

    def stage_next(self) -> Callable[[], Any] | None:
        """None once the source has ended."""
        try:
            item = next(self._source)
        except StopIteration:
            self._source = iter(())  # some iterators start again when asked twice
            return None
        return run_stage(self._stage, item)


def run_stage(stage: Stage, item: Any) -> Callable[[], Any]:
    try:
        return stage(item)
    except StopIteration as error:  # would pass for the end of the data
        raise RuntimeError("StopIteration was raised while a batch was prepared") from error


def remembering(stage: Stage, read: Callable[[], Any], keep: Callable[[Any], None]) -> Stage:
    """Add to `stage`: `read` the source's state as each item is fetched, `keep` it on delivery."""

    def stage_with_state(item: Any) -> Callable[[], Any]:
        state, deliver = read(), stage(item)

        def deliver_with_state() -> Any:
            keep(state)
            return deliver()

        return deliver_with_state

    return stage_with_state
