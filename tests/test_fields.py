"""`fields`, `skip` and `memory_format` in `to`."""

import collections
import dataclasses
import pickle
import warnings

import pytest
import torch

import pinproto
from pinproto._ops.options import MoveOptions
from pinproto.fields import Host, KeepDtype, Policy

from .support import GPU

BOX = torch.tensor([1001.0, 703, 1333, 799])


def half(batch, device="meta", **options):
    return pinproto.to(batch, device, dtype=torch.bfloat16, **options)


def fate(tensor):
    return "host" if tensor.is_cpu else "kept" if tensor.dtype == torch.float else "cast"


def fates(batch):
    return [fate(tensor) for tensor in pinproto.tensors(batch)]


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("count", [1, 20])
def test_boxes_keep_their_values_beside_a_cast(device, count):
    for moved in half([{"x": BOX, "boxes": BOX}] * count, device, fields={"boxes": KeepDtype()}):
        assert moved["boxes"].tolist() == BOX.tolist() and moved["boxes"].device.type == device
        assert moved["x"].dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"a": Host()}, "host cast host cast"),
        ({(1, "a"): Host()}, "cast cast host cast"),
        ({(0,): KeepDtype()}, "kept kept cast cast"),
        ({(0,): KeepDtype(), "b": Host()}, "kept host cast host"),
        ({"a": Host(), (0, "a"): KeepDtype()}, "kept cast host cast"),
        ({"a": Host(), (0, "a"): ()}, "cast cast host cast"),
        ({"a": (Policy(), KeepDtype()), "b": Policy()}, "kept cast kept cast"),
    ],
)
def test_names_and_paths(fields, expected):
    batch = {"a": BOX, "b": [BOX]}, collections.UserDict(a=BOX, b=BOX)
    assert fates(half(batch, fields=fields)) == expected.split()


def test_an_argument_outranks_the_registration_on_its_own_topic():
    @pinproto.register(fields={"sizes": Host(), ("boxes",): KeepDtype()})
    @dataclasses.dataclass
    class Target:
        sizes: torch.Tensor
        boxes: torch.Tensor

    batch = {"target": Target(BOX, BOX), "sizes": BOX}
    assert fates(half(batch)) == ["host", "kept", "cast"]
    assert fates(pinproto.to(batch, "meta")) == ["host", "kept", "kept"]
    assert fates(half(batch, fields={"sizes": KeepDtype()})) == ["kept", "kept", "kept"]
    assert fates(half(batch, fields={"boxes": Policy()})) == ["host", "kept", "cast"]
    assert fates(half(batch, fields={"boxes": ()})) == ["host", "cast", "cast"]


@pytest.mark.gpu
def test_a_host_field_comes_down_where_a_skipped_one_stays():
    batch = {"a": BOX.cuda(), "b": BOX.cuda()}
    moved = half(batch, "cpu", fields={"a": Host()}, skip="b")
    assert moved["a"].is_cpu and moved["a"].dtype == torch.float and moved["b"] is batch["b"]


class Own:
    def __init__(self):
        self.x, self.boxes, self.meta = BOX, BOX, {"sizes": BOX}


class CastsAll(Own):
    def to(self, device, dtype=None):
        return pinproto.map_tensors(lambda t: t.to(device, dtype), self)


class HandsBack(Own):
    def to(self, device):
        return pinproto.to(self, device)


class ByPieces(Own):
    def to(self, device):
        vars(new := ByPieces()).update({k: pinproto.to(v, device) for k, v in vars(self).items()})
        return new


class Inherits(Own, pinproto.Movable):
    def to(self, device, dtype=None, fields=None, skip=()):
        return super().to(device, dtype=dtype, fields=fields, skip=skip)


@pytest.mark.parametrize("cls", [CastsAll, HandsBack, ByPieces, Inherits])
@pytest.mark.parametrize(
    "options",
    [
        {"fields": {"boxes": KeepDtype(), "sizes": Host()}},
        {"fields": {(0, "boxes"): KeepDtype(), (0, "meta", "sizes"): Host()}},
        {"fields": {"boxes": KeepDtype()}, "skip": "meta"},
    ],
)
def test_policies_hold_inside_an_own_to(cls, options):
    assert fates(half([cls()], **options)) == ["cast", "kept", "host"]
    assert fates(half({"k": cls()}, fields={"k": KeepDtype()})) == ["kept"] * 3


def test_a_path_does_not_start_again_in_a_part_that_an_own_to_moves():
    class Pair:
        def __init__(self, a, b):
            self.a, self.b = a, b

        def to(self, device):
            return Pair(pinproto.to(self.a, device), pinproto.to(self.b, device))

    moved = half(Pair(BOX, {"a": BOX, "c": BOX}), fields={("a",): Host(), "c": KeepDtype()})
    assert fates(moved) == ["host", "cast", "kept"]


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_a_repeated_subclass_is_shared_only_where_its_dtype_is_the_same(device):
    boxes = BOX.as_subclass(type("Boxes", (torch.Tensor,), {}))
    a, b, c = half([boxes] * 3, device, keep_sharing=True, fields={(1,): KeepDtype()})
    assert a is c and (a.dtype, b.dtype) == (torch.bfloat16, torch.float)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip": "length"}, "'length' in skip matches nothing.*Did you mean 'lengths'"),
        ({"fields": {"Boxes": Host()}}, "'Boxes' in fields.*Did you mean 'boxes'"),
        ({"fields": {(1, "boxs"): Host()}}, "Did you mean 'boxes'"),
        ({"fields": {("boxes",): Host()}}, "at another path"),
    ],
)
def test_a_near_miss_is_reported(options, message):
    with pytest.warns(UserWarning, match=message) as caught:
        pinproto.to([{"lengths": BOX}, {"boxes": BOX}], "meta", **options)
    assert [warning.filename for warning in caught] == [__file__]


def test_an_absent_name_that_resembles_nothing_is_silent():
    with warnings.catch_warnings(action="error"):
        pinproto.to({"label": BOX, "x": BOX}, "meta", skip=["label", "labels", "weights"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": ["a"]}, "must be a mapping"),
        ({"fields": {0: Host()}}, "a name or a path"),
        ({"fields": {"a": Host}}, r"write Host\(\)"),
        ({"fields": {"a": [Host()]}}, "must be a policy"),
        ({"memory_format": "nhwc"}, "must be a torch.memory_format"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(TypeError, match=message):
        pinproto.to([], "cpu", **options)


def test_checked_options_can_be_pickled():
    options = MoveOptions.checked(skip="a", fields={("b",): KeepDtype()})
    batch = dict.fromkeys("abc", BOX)
    flat = pickle.loads(pickle.dumps(options)).flatten(batch, torch.device("meta"))
    assert (flat.key_paths(), flat.uncast) == ([("b",), ("c",)], {0})


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_memory_format_applies_where_the_rank_fits(device):
    batch = {"images": torch.rand(2, 3, 4, 5), "labels": torch.rand(2, 3)}
    moved = pinproto.to(batch, device, memory_format=torch.channels_last)
    assert moved["images"].stride() == (60, 1, 15, 3) and moved["labels"].stride() == (3, 1)
    assert torch.equal(moved["images"].cpu(), batch["images"])
