"""The state of a source as of the last batch delivered, however far it has been read."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple


class Position(NamedTuple):
    """A state of the source, and how many batches to skip after restoring it."""

    snapshot: Any
    steps_since_snapshot: int


class Checkpoints:
    """Takes a snapshot now, and after every `frequency` batches. With 0, it takes no more."""

    def __init__(self, take_snapshot: Callable[[], Any], frequency: int = 1, steps: int = 0):
        self._take_snapshot, self._frequency = take_snapshot, frequency
        self._fetched = self.delivered = Position(self._take_snapshot(), steps)
        self.ended = False  # whether the consumer has been told that the source ended

    def after_fetch(self) -> Position:
        """The position to store in `delivered` once this batch is delivered."""
        snapshot, steps = self._fetched
        due = 0 < self._frequency <= steps + 1
        self._fetched = Position(self._take_snapshot(), 0) if due else Position(snapshot, steps + 1)
        return self._fetched
