"""What is done to a batch on its way to the consumer, in an early half and a late one."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import torch

from ..protocols import PinMemoryMap


class Staged(Protocol):
    """A batch whose early half is done."""

    def finish(self) -> Any:
        """The batch, ready for use. Call it once, on the consumer's thread."""


class Stage(Protocol):
    def start(self, batch: Any) -> Staged:
        """Do what can be done early. This may run on a background thread."""


class Ready(NamedTuple):
    """A batch with nothing left to do."""

    batch: Any

    def finish(self) -> Any:
        return self.batch


class Pin(NamedTuple):
    """Pins each batch early."""

    pin_memory_map: PinMemoryMap
    device: torch.device

    def start(self, batch: Any) -> Ready:
        try:
            return Ready(self.pin_memory_map(batch, self.device))
        except StopIteration as error:
            raise stray_stop() from error


def stray_stop() -> RuntimeError:
    """What to raise for a stage's `StopIteration`, which would pass for the end of the data."""
    return RuntimeError("StopIteration was raised while a batch was prepared")
