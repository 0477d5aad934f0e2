"""A base class that supplies both protocols."""

from __future__ import annotations

from typing import Self

import torch

from .._devices import DeviceLike
from .._tree.registry import register
from ..fields import Fields
from ..protocols import Skip
from . import move as _ops


@register
class Movable:
    """Gives a class `to`, `pin_memory` and `record_stream`, working from its attributes.

    Torch's DataLoader, Lightning and accelerate find these methods by themselves.

    Examples:
        >>> import dataclasses, torch, pinproto
        >>> @dataclasses.dataclass
        ... class Batch(pinproto.Movable):
        ...     x: torch.Tensor
        >>> Batch(torch.ones(2)).to("meta").x.device
        device(type='meta')
    """

    __slots__ = ()

    def to(
        self,
        device: DeviceLike,
        non_blocking: bool = False,
        *,
        dtype: torch.dtype | None = None,
        skip: Skip = (),
        fields: Fields | None = None,
        keep_sharing: bool = False,
        memory_format: torch.memory_format | None = None,
    ) -> Self:
        """Return a copy on `device`. See `pinproto.to`."""
        if isinstance(non_blocking, torch.dtype):
            raise TypeError(f"pass the dtype by name: to({device!r}, dtype={non_blocking})")
        return _ops.to(
            self,
            device,
            dtype=dtype,
            non_blocking=non_blocking,
            skip=skip,
            fields=fields,
            keep_sharing=keep_sharing,
            memory_format=memory_format,
        )

    def pin_memory(self, device: DeviceLike | None = None) -> Self:
        """Return a pinned copy. See `pinproto.pin_memory`."""
        return _ops.pin_memory(self, device)

    def record_stream(self, stream: torch.Stream) -> None:
        """See `pinproto.record_stream`."""
        _ops.record_stream(self, stream)
