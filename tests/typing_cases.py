"""Input for mypy, never run. Exactly the lines marked as rejected must be errors."""

from collections.abc import Iterator
from typing import Self, assert_type

import torch
from torchdata.nodes import IterableWrapper
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor
from torchvision.tv_tensors import BoundingBoxes

import pinproto
from pinproto import SupportsPinMemory, SupportsTo
from pinproto.fields import KeepDtype


class Right:
    def to(self, target: torch.device, non_blocking: bool = False) -> Self:
        return self

    def pin_memory(self, device: torch.device | None = None) -> Self:
        return self


class Inherits(pinproto.Movable): ...


@pinproto.register
class Registered: ...


class ReturnsNone:
    def to(self, device: torch.device, /, *, non_blocking: bool = False) -> None: ...
    def pin_memory(self, device: torch.device | None = None) -> None: ...


class NeedsMore:
    def to(self, device: torch.device, mode: str, *, non_blocking: bool = False) -> Self:
        return self

    def pin_memory(self, threads: int, device: torch.device | None = None) -> Self:
        return self


movable: list[SupportsTo] = [Right(), Inherits(), torch.ones(1)]
pinnable: list[SupportsPinMemory] = [Right(), Inherits(), torch.ones(1)]
a: SupportsTo = ReturnsNone()  # rejected
b: SupportsPinMemory = ReturnsNone()  # rejected
c: SupportsTo = NeedsMore()  # rejected
d: SupportsPinMemory = NeedsMore()  # rejected


def uses(batch: dict[str, BoundingBoxes], features: KeyedJaggedTensor) -> None:
    assert_type(pinproto.to(batch, "cuda")["boxes"].canvas_size, tuple[int, int])
    assert_type(pinproto.pin_memory(features).lengths(), torch.Tensor)
    assert_type(pinproto.to(Registered(), 0), Registered)
    assert_type(pinproto.map_tensors(torch.clone, features), KeyedJaggedTensor)
    assert_type(pinproto.tensors(batch), list[torch.Tensor])
    fields = {"boxes": KeepDtype()}
    pinproto.to(batch, "cuda", fields=fields)
    pinproto.to(batch, "cuda", fields={"boxes": KeepDtype})  # rejected
    assert_type(Inherits().to("cuda"), Inherits)
    assert_type(iter(pinproto.prefetch([features], "cuda")), Iterator[KeyedJaggedTensor])
    assert_type(next(pinproto.nodes.PinMemory(IterableWrapper([features]))), KeyedJaggedTensor)
    pinproto.to(batch, torch.half)  # rejected
