"""Where an iterator's batches go, as `prefetch`, the loader and the nodes are told it."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from .._devices import DeviceLike, parse, resolve
from .._ops.move import move_batch
from .._ops.options import MoveOptions
from ..fields import Fields
from ..protocols import PinMemoryMap, Skip
from .stages import Stage
from .uploader import Uploader


class Destination:
    """Checks the arguments at once, and touches no device until it is used."""

    def __init__(
        self,
        device: DeviceLike,
        dtype: torch.dtype | None,
        skip: Skip,
        fields: Fields | None = None,
    ) -> None:
        self.options = MoveOptions.checked(dtype=dtype, skip=skip, fields=fields)
        self.device = parse(device)

    def uploader(self) -> Uploader | None:
        """None unless the device is a GPU. A bare "cuda" is the calling thread's."""
        if self.device.type != "cuda":
            return None
        return Uploader(resolve(self.device), self.options)

    def move_on_delivery(self) -> Stage:
        """A stage that does all of the move in `finish`."""
        return _MoveOnDelivery(self)

    def move(self, batch: Any) -> Any:
        """Like `to`, but an object whose own `to` works in place is copied first."""
        return move_batch(batch, resolve(self.device), self.options, False, protect=True)


class _MoveOnDelivery(NamedTuple):
    destination: Destination

    def start(self, batch: Any) -> _Unmoved:
        return _Unmoved(self.destination, batch)


class _Unmoved(NamedTuple):
    destination: Destination
    batch: Any

    def finish(self) -> Any:
        return self.destination.move(self.batch)


def check_count(name: str, value: int, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")


def check_map(pin_memory_map: PinMemoryMap) -> None:
    if not callable(pin_memory_map):
        raise TypeError(
            f"pin_memory_map must be callable as f(batch, device), not {pin_memory_map!r}"
        )
