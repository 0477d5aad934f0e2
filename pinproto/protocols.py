"""The methods that a container's author is asked to write, and the types of common arguments."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Protocol, Self, TypeAlias, runtime_checkable

import torch

from ._devices import DeviceLike as DeviceLike

Skip: TypeAlias = str | Iterable[Hashable]


@runtime_checkable
class SupportsPinMemory(Protocol):
    """An object that can copy its tensors to page-locked memory."""

    def pin_memory(self, device: torch.device | None = None) -> Self:
        """Return a pinned copy. pinproto calls this only when `device` is a CUDA device."""
        ...


@runtime_checkable
class SupportsTo(Protocol):
    """An object that can move its tensors to a device."""

    def to(self, device: torch.device, /, *, non_blocking: bool = False) -> Self:
        """Return a copy on `device`. `non_blocking` is true only for a CUDA target."""
        ...


@runtime_checkable
class SupportsCollate(Protocol):
    """A class that makes batches of its own instances."""

    @classmethod
    def __collate__(cls, samples: Sequence[Self]) -> Any:
        """Return the batch of `samples`, which may be of another class."""
        ...
