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
from ._ops.move import pin_memory
from ._pipeline.checkpoints import Checkpoints, Position
from ._pipeline.destination import Destination, check_count, check_map
from ._pipeline.feed import AheadReader, Feed, Reader
from ._pipeline.lane import Lane
from ._pipeline.stages import Pin, Stage
from .fields import Fields
from .protocols import PinMemoryMap, Skip

__all__ = ["PinMemory", "ToDevice"]

T = TypeVar("T")


class _AheadNode(BaseNode[T]):
    """Its state has the format of torchdata's `PinMemory` and `Prefetcher`."""

    _checkpoints: Checkpoints
    _feed: Feed[T]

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
        self._checkpoints = checkpoints = self._restore(initial_state)
        stage, device = self._open()
        if device is None:
            reader = Reader(self.source, stage.start, None, checkpoints)
        else:
            reader = AheadReader(
                self.source, stage.start, None, checkpoints, device=device, depth=self._depth
            )
            self._lane = reader.lane
        self._feed = Feed(reader)
        super().reset(initial_state)

    def next(self) -> T:
        return next(self._feed)

    def get_state(self) -> dict[str, Any]:
        """The state just after the last item that was delivered."""
        return self._checkpoints.delivered._asdict()

    def close(self) -> None:
        """Stop the background thread. Dropping the node does so too."""
        if hasattr(self, "_feed"):
            self._feed.close()

    def _restore(self, state: dict[str, Any] | None) -> Checkpoints:
        if state is not None and not state.keys() >= set(Position._fields):
            raise ValueError(f"not a state of this node: its keys are {list(state)}")
        self.source.reset(state and state["snapshot"])
        steps = state["steps_since_snapshot"] if state else 0
        checkpoints = Checkpoints(self.source.state_dict, self.snapshot_frequency, steps)
        if (found := sum(1 for _ in islice(self.source, steps))) < steps:
            raise ValueError(
                f"the state is {steps} items past its snapshot; the source has only {found}"
            )
        return checkpoints

    def _open(self) -> tuple[Stage, torch.device | None]:
        """The stage, and the device for a background thread if there is work to overlap."""
        raise NotImplementedError


class PinMemory(_AheadNode[T]):
    """Pins each item on a background thread. Replaces `torchdata.nodes.PinMemory`.

    It also runs without a GPU, and its checkpoints and the stock node's are interchangeable.

    Args:
        source: The node to read.
        pin_memory_device: Where the items are going. By default the current GPU, or else the CPU.
        snapshot_frequency: Items between snapshots of the source. With 0, only the first is taken.
        pin_memory_map: Called as `pin_memory_map(item, device)`, with a `torch.device`.

    Raises:
        TypeError: If `source` is not a node, or `pin_memory_map` cannot be called.
        ValueError: If `snapshot_frequency` is negative, or the device is unknown.

    Examples:
        >>> import torch
        >>> from torchdata.nodes import IterableWrapper
        >>> list(PinMemory(IterableWrapper([torch.ones(2)])))
        [tensor([1., 1.])]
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

    def _open(self) -> tuple[Stage, torch.device | None]:
        device = pin_target(self._device)
        return Pin(self.pin_memory_map, device), device


class ToDevice(_AheadNode[T]):
    """Delivers each item on `device`, as `pinproto.prefetch` does. It pins by itself.

    Args:
        source: The node to read.
        device: The target.
        depth: How many items to hold ahead of the consumer.
        snapshot_frequency: As for `PinMemory`.
        dtype: As for `pinproto.to`.
        skip: As for `pinproto.to`.
        fields: As for `pinproto.to`.

    Raises:
        TypeError: If `source` is not a node.
        ValueError: If `depth` or `snapshot_frequency` is out of range, or `device` is unknown.

    Examples:
        >>> import torch
        >>> from torchdata.nodes import IterableWrapper
        >>> next(ToDevice(IterableWrapper([torch.ones(2)]), "meta")).device.type
        'meta'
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
        fields: Fields | None = None,
    ) -> None:
        super().__init__(source, snapshot_frequency, depth)
        self._destination = Destination(device, dtype, skip, fields)

    def __len__(self) -> int:
        """The source's length. A `TypeError` if it has none."""
        return len(self.source)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def _open(self) -> tuple[Stage, torch.device | None]:
        if (uploader := self._destination.uploader()) is None:
            return self._destination.move_on_delivery(), None
        return uploader, uploader.gpu
