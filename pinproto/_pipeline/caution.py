"""Reads ahead of the user's own code only for as long as that code shows no reason not to."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .backlog import Backlog, Fetched
from .draws import generator_states
from .feed import AheadReader
from .uploader import Upload, Uploader


class CautiousReader(AheadReader):
    """Keeps in step with the consumer, in every later loop too, if the source does one of these.

    - It draws from a global generator for a loop's first batch. Only that read can tell, since the
      consumer waits for it, and so draws nothing itself.
    - It yields an object that cannot be copied, and that it might refill for the next batch.
    """

    def __init__(
        self, source: Iterator[Any], uploader: Uploader, backlog: Backlog, depth: int
    ) -> None:
        self._full_depth, self._is_first = depth, True
        super().__init__(source, uploader.start, backlog, device=uploader.gpu, depth=0)

    def _has_room(self) -> bool:
        if self.backlog.needs_step:  # perhaps as another loop has found
            self._depth = 0
        return super()._has_room()

    def _fetch(self, source: Iterator[Any]) -> Fetched:
        fetched = super()._fetch(source)
        if isinstance(fetched.staged, Upload) and fetched.staged.shares_objects:
            self.backlog.needs_step = True
        return fetched

    def _read(self, source: Iterator[Any]) -> Any:
        if not self._is_first:
            return super()._read(source)
        before = generator_states(self._device)
        batch = super()._read(source)
        self.backlog.needs_step |= generator_states(self._device) != before
        self._is_first, self._depth = False, self._full_depth
        return batch
