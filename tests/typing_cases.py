"""Input for mypy, never run. Exactly the lines marked as rejected must be errors."""

from collections.abc import Iterator, Sequence
from typing import Any, Self, assert_type

import torch
from torchdata.nodes import IterableWrapper
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor
from torchvision.tv_tensors import BoundingBoxes

import pinproto
from pinproto import SupportsPinMemory, SupportsTo
from pinproto.fields import KeepDtype, Pad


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


class Collates:
    @classmethod
    def __collate__(cls, samples: Sequence[Self]) -> list[Self]:
        return list(samples)


e: pinproto.SupportsCollate = Collates()
f: pinproto.SupportsCollate = Right()  # rejected


def batches(batch: Registered, maybe: Registered | None) -> None:
    fields = {"x": Pad(0, side="left")}
    assert_type(pinproto.select(batch, slice(2), fields), Registered)
    assert_type(pinproto.select(batch, torch.ones(2) > 0), Registered)
    assert_type(pinproto.microbatches(batch, 2, fields), list[Registered])
    assert_type(pinproto.concat([batch, batch]), Registered)
    assert_type(pinproto.all_gather(maybe), Registered)
    assert_type(pinproto.collate([batch], fields), Registered)
    assert_type(pinproto.uncollate(batch), list[Registered])
    assert_type(pinproto.collate([torch.ones(2)]), torch.Tensor)
    assert_type(pinproto.collate([1, 2]), torch.Tensor)
    assert_type(pinproto.collate([{"x": 1}]), dict[str, Any])
    assert_type(pinproto.collate([(1, "a")]), Any)
    assert_type(pinproto.collate([Collates()]), Any)
    pinproto.select(batch, 0)  # rejected
    pinproto.microbatches(batch, 2, {"x": Pad})  # rejected
    Pad(side="up")  # rejected
