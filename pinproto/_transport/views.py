"""Finds the tensors of a batch that must arrive as views of one storage."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from .._transfer.single import span
from .memory import LARGE_BYTES


class Extent(NamedTuple):
    """The bytes of its storage that a tensor reaches, and how many of those it shows."""

    start: int
    end: int
    shown: int
    position: int


class Stretch:
    """Part of a storage, and the tensors that lie in it."""

    def __init__(self, members: list[Extent]) -> None:
        self.members = members
        self.start = members[0].start & -16  # so that every dtype's offset is a whole number
        self.end = max(member.end for member in members)

    @property
    def is_worth_copying(self) -> bool:
        shown = sum(member.shown for member in self.members)
        return self.end - self.start <= max(2 * shown, LARGE_BYTES // 4)


def stretches(tensors: dict[int, Tensor]) -> Iterator[Stretch]:
    """Split the views of one storage, by position, so that no two stretches share a byte.

    They stay together if they fill most of what they reach. Rows picked from a large table do not.
    """
    extents = sorted(_extent(tensor, position) for position, tensor in tensors.items())
    if (whole := Stretch(extents)).is_worth_copying:
        yield whole
        return
    first, end = 0, extents[0].end
    for at, extent in enumerate(extents):
        if at and extent.start >= end:
            yield Stretch(extents[first:at])
            first = at
        end = max(end, extent.end)
    yield Stretch(extents[first:])


def _extent(tensor: Tensor, position: int) -> Extent:
    size = tensor.element_size()
    start, nbytes = int(tensor.storage_offset()) * size, span(tensor) * size
    return Extent(start, start + nbytes, min(nbytes, tensor.nbytes), position)
