"""Batches that were read from a source and not yet delivered, and how they outlast a loop."""

from __future__ import annotations

import sys
import threading
import weakref
from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from .checkpoints import Position
from .stages import Staged


@dataclass(slots=True, eq=False)
class Fetched:
    """A staged batch, or the error that stands in its place."""

    staged: Staged | None = None
    position: Position | None = None
    error: BaseException | None = None


END = Fetched()


class Backlog:
    """In the source's order. Whoever reads the source holds `reading` until the result is in."""

    def __init__(self) -> None:
        self.batches: deque[Fetched] = deque()
        self.reading = threading.Lock()
        self.needs_step = False  # whether the source has shown that it must not run ahead

    def forget_end(self) -> None:
        """For a new loop, which asks the source afresh whether it has ended."""
        if self.batches and self.batches[0] is END:
            self.batches.popleft()


class _Entry(NamedTuple):
    iterator: object  # or a weak reference to it
    backlog: Backlog


# Both by the iterator's id. Many built-in iterators, such as `map`, take no weak reference.
_watched: dict[int, _Entry] = {}
_held: dict[int, _Entry] = {}


def backlog_of(iterator: object) -> Backlog:
    """The backlog that every loop over `iterator` shares. Keep the iterator while you use it."""
    key = id(iterator)
    forget_abandoned()
    try:
        reference = weakref.ref(iterator, partial(_watched.pop, key))
    except TypeError:
        return _held.setdefault(key, _Entry(iterator, Backlog())).backlog
    return _watched.setdefault(key, _Entry(reference, Backlog())).backlog


def forget_abandoned() -> None:
    """Let go of each held iterator that nobody else has, and so nobody can read again."""
    alone = _references(_Entry(object(), Backlog()))
    for key, entry in _held.copy().items():
        if _references(entry) <= alone:
            _held.pop(key, None)


def _references(entry: _Entry) -> int:
    return sys.getrefcount(entry.iterator)
