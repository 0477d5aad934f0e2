"""Nodes for `torchdata.nodes` pipelines. Needs the `torchdata` extra."""

from __future__ import annotations

from itertools import islice
from typing import Any, TypeVar

import torch

try:
    from torchdata.nodes import BaseNode
except ModuleNotFoundError as error:
    error.add_note("pinproto.nodes needs torchdata: pip install torchdata")
    raise

from ._devices import DeviceLike, parse, pin_target
from ._ops.move import Skip, pin_memory
from ._pipeline.ahead import Ahead, Stage, remembering
from ._pipeline.destination import Destination, PinMemoryMap, check_count, check_map, pinning_stage
from ._pipeline.lane import Lane

__all__ = ["PinMemory", "ToDevice"]

T = TypeVar("T")


class _Checkpoints:
    """State in the format of torchdata's `PinMemory` and `Prefetcher`."""

    def __init__(self, source: BaseNode[Any], frequency: int, initial: dict[str, Any] | None):
        if initial is not None and not {"snapshot", "steps_since_snapshot"} <= initial.keys():
            raise ValueError(f"not a state of this node: its keys are {list(initial)}")
        source.reset(initial and initial["snapshot"])
        self._source, self._frequency = source, frequency
        self._snapshot = source.state_dict()
        self._steps = initial["steps_since_snapshot"] if initial else 0
        if (found := sum(1 for _ in islice(source, self._steps))) < self._steps:
            raise ValueError(
                f"the state is {self._steps} items past its snapshot; the source has only {found}"
            )
        self.delivered = self._state()

    def after_fetch(self) -> dict[str, Any]:
        self._steps += 1
        if 0 < self._frequency <= self._steps:
            self._snapshot, self._steps = self._source.state_dict(), 0
        return self._state()

    def keep(self, state: dict[str, Any]) -> None:
        self.delivered = state

    def _state(self) -> dict[str, Any]:
        return {"snapshot": self._snapshot, "steps_since_snapshot": self._steps}


class _AheadNode(BaseNode[T]):
    _checkpoints: _Checkpoints
    _ahead: Ahead[T]

    def __init__(self, source: BaseNode[T], snapshot_frequency: int, depth: int) -> None:
        super().__init__()
        if not isinstance(source, BaseNode):
            raise TypeError(
                f"source must be a torchdata node, not {type(source).__name__}. "
                "Wrap an iterable in torchdata.nodes.IterableWrapper."
            )
        check_count("snapshot_frequency", snapshot_frequency, 0)
        check_count("depth", depth, 1)
        self.source, self.snapshot_frequency, self._depth = source, snapshot_frequency, depth
        self._lane: Lane | None = None

    def reset(self, initial_state: dict[str, Any] | None = None) -> None:
        """Start again, from the beginning or from a saved state."""
        if self._lane is not None:
            self.close()
            self._lane.wait_until_idle()  # it may still be inside the source
        checkpoints = _Checkpoints(self.source, self.snapshot_frequency, initial_state)
        stage, self._lane = self._open()
        stage = remembering(stage, checkpoints.after_fetch, checkpoints.keep)
        self._ahead = Ahead(self.source, stage, self._lane, self._depth)
        self._checkpoints = checkpoints
        super().reset(initial_state)

    def next(self) -> T:
        return next(self._ahead)

    def get_state(self) -> dict[str, Any]:
        """The state just after the last item that was delivered."""
        return dict(self._checkpoints.delivered)

    def close(self) -> None:
        """Stop the background thread. Dropping the node does so too."""
        if hasattr(self, "_ahead"):
            self._ahead.close()

    def _open(self) -> tuple[Stage, Lane | None]:
        raise NotImplementedError


class PinMemory(_AheadNode[T]):
    """Pins each item on a background thread. Replaces `torchdata.nodes.PinMemory`.

    It also runs without a GPU, and its checkpoints and the stock node's are interchangeable.

    Args:
        source: The node to read.
        pin_memory_device: Where the items are going. By default the current GPU, or else the CPU.
        snapshot_frequency: Items between snapshots of the source. With 0, only the first is taken.
        pin_memory_map: Called as `pin_memory_map(item, device)`, with a `torch.device`.
    """

    def __init__(
        self,
        source: BaseNode[T],
        pin_memory_device: DeviceLike = "",
        snapshot_frequency: int = 1,
        pin_memory_map: PinMemoryMap = pin_memory,
    ) -> None:
        super().__init__(source, snapshot_frequency, depth=1)
        check_map(pin_memory_map)
        self._device = None if pin_memory_device in ("", None) else parse(pin_memory_device)
        self.pin_memory_map = pin_memory_map

    def _open(self) -> tuple[Stage, Lane | None]:
        device = pin_target(self._device)
        return pinning_stage(self.pin_memory_map, device), Lane(device)


class ToDevice(_AheadNode[T]):
    """Delivers each item on `device`, as `pinproto.prefetch` does. It pins by itself.

    Args:
        source: The node to read.
        device: The target.
        depth: How many items to hold ahead of the consumer.
        snapshot_frequency: As for `PinMemory`.
        dtype: As for `pinproto.to`.
        skip: As for `pinproto.to`.
    """

    def __init__(
        self,
        source: BaseNode[T],
        device: DeviceLike,
        *,
        depth: int = 2,
        snapshot_frequency: int = 1,
        dtype: torch.dtype | None = None,
        skip: Skip = (),
    ) -> None:
        super().__init__(source, snapshot_frequency, depth)
        self._destination = Destination(device, dtype, skip)

    def __len__(self) -> int:
        """The source's length. A `TypeError` if it has none."""
        return len(self.source)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def _open(self) -> tuple[Stage, Lane | None]:
        return self._destination.open()
