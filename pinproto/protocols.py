"""The methods that a container's author is asked to write, and the types of common arguments."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Protocol, Self, TypeAlias, runtime_checkable

import torch

from ._devices import DeviceLike

__all__ = [
    "DeviceLike",
    "PinMemoryMap",
    "Skip",
    "SupportsCollate",
    "SupportsPinMemory",
    "SupportsTo",
]

Skip: TypeAlias = str | Iterable[Hashable]
"""One key or attribute name, or several."""

PinMemoryMap: TypeAlias = Callable[[Any, torch.device], Any]
"""Called with a batch and the device that it is going to. Returns the pinned batch."""


@runtime_checkable
class SupportsPinMemory(Protocol):
    """An object that can copy its tensors to page-locked memory.

    Examples:
        >>> class Clip:
        ...     def __init__(self, wave):
        ...         self.wave = wave
        ...     def pin_memory(self, device=None):
        ...         return Clip(self.wave.pin_memory())
        >>> isinstance(Clip(torch.ones(2)), SupportsPinMemory)
        True
    """

    def pin_memory(self, device: torch.device | None = None) -> Self:
        """Return a pinned copy. pinproto calls this only when `device` is a CUDA device."""
        ...


@runtime_checkable
class SupportsTo(Protocol):
    """An object that can move its tensors to a device.

    Examples:
        >>> import pinproto
        >>> class Clip:
        ...     def __init__(self, wave):
        ...         self.wave = wave
        ...     def to(self, device, *, non_blocking=False):
        ...         return Clip(self.wave.to(device, non_blocking=non_blocking))
        >>> pinproto.to([Clip(torch.ones(2))], "meta")[0].wave.device
        device(type='meta')
    """

    def to(self, device: torch.device, /, *, non_blocking: bool = False) -> Self:
        """Return a copy on `device`. `non_blocking` is true only for a CUDA target."""
        ...


@runtime_checkable
class SupportsCollate(Protocol):
    """A class that makes batches of its own instances.

    Examples:
        >>> import pinproto
        >>> class Word(str):
        ...     @classmethod
        ...     def __collate__(cls, samples):
        ...         return " ".join(samples)
        >>> pinproto.collate([Word("one"), Word("batch")])
        'one batch'
    """

    @classmethod
    def __collate__(cls, samples: Sequence[Self]) -> Any:
        """Return the batch of `samples`, which may be of another class."""
        ...
