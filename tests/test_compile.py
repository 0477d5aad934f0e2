"""`to` inside `torch.compile`."""

import collections
import dataclasses

import numpy as np
import pytest
import torch

import pinproto
from pinproto.fields import Host, KeepDtype

from .support import assert_same_batch

Pair = collections.namedtuple("Pair", "left right")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def step(batch):
    return pinproto.to(batch, "meta", dtype=torch.half, skip=("lengths",), non_blocking=True)


def assert_compiles(batch, **options):
    compiled, eager = torch.compile(step, backend="eager", **options)(batch), step(batch)
    assert compiled["lengths"] is batch["lengths"]
    del compiled["lengths"], eager["lengths"]
    assert_same_batch(compiled, eager, "meta")


def test_built_in_containers_need_no_graph_break():
    x = torch.rand(2)
    batch = {
        "lengths": x,
        "sequences": [x, (x.long(), "name", None, 1.5, torch.half), Pair(x, 1), {"a"}],
        "mappings": [collections.OrderedDict(a=x), {1: x}],
    }
    assert_compiles(batch, fullgraph=True)


def test_a_defaultdict_needs_no_graph_break_where_torch_can_build_one():
    batch = {"lengths": torch.rand(2), "x": collections.defaultdict(list, a=torch.rand(2))}
    assert_compiles(batch, fullgraph=torch.__version__ >= "2.11")


def test_a_deque_needs_no_graph_break():
    def last(batch):
        return pinproto.to(batch, "meta")[-1]

    assert torch.compile(last, backend="eager", fullgraph=True)(
        collections.deque([torch.rand(2)], 3)
    ).is_meta


@dataclasses.dataclass
class Sample:
    x: torch.Tensor

    def __post_init__(self):
        self.x = self.x[1:]


@dataclasses.dataclass
class Own(pinproto.Movable):
    x: torch.Tensor


class Shorter(Pair):
    __slots__ = ()

    def __new__(cls, left, right):
        return super().__new__(cls, left[1:], right)


def test_other_types_give_the_eager_result():
    x = torch.rand(4)
    assert_compiles({"lengths": x, "a": Sample(x), "b": Own(x), "c": Shorter(x, 1)})


def test_keep_sharing_gives_the_eager_result():
    def share(x):
        return pinproto.to([x, x], "meta", keep_sharing=True)

    first, second = torch.compile(share, backend="eager")(torch.rand(2))
    assert first is second and first.is_meta


def test_seeing_a_new_type_elsewhere_does_not_recompile():
    batch = {"x": Pair(torch.rand(2), 1)}
    compiled = torch.compile(step, backend="eager", fullgraph=True)
    compiled(batch)
    pinproto.register(type("New", (), {}))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert compiled(batch)["x"].left.is_meta


def test_fields_and_memory_format_give_the_eager_result():
    def step(batch, fields):
        options = {"dtype": torch.half, "memory_format": torch.channels_last}
        return pinproto.to(batch, "meta", fields=fields, **options)

    batch = {"x": torch.rand(2, 3, 4, 5), "boxes": [torch.rand(2)], "sizes": torch.rand(2)}
    for boxes in "boxes", ("boxes", 0):
        fields = {boxes: KeepDtype(), "sizes": Host()}
        moved = torch.compile(step, backend="eager", fullgraph=boxes == "boxes")(batch, fields)
        assert moved["x"].stride() == (60, 1, 15, 3) and moved["x"].dtype == torch.half
        assert moved["boxes"][0].dtype == torch.float and moved["sizes"] is batch["sizes"]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_attributes_of_a_plain_tensor_are_kept_and_moved(device):
    def move(batch):
        return pinproto.to(batch, device, dtype=torch.half)

    # Older compilers cannot set an attribute on a tensor.
    whole = device == "meta" and torch.__version__ >= "2.11"
    compiled = torch.compile(move, backend="eager", fullgraph=whole)
    for attributes in {}, {"tag": "a"}, {"tag": "b"}, {"weights": torch.ones(1)}, {}:
        x = torch.arange(2)
        vars(x).update(attributes)
        assert_same_batch(compiled({"x": x}), move({"x": x}), device)
        assert vars(compiled({"x": x})["x"]).keys() == attributes.keys()
        assert all(vars(x)[name] is value for name, value in attributes.items())


def test_marked_inputs_parameters_and_arrays_need_no_graph_break():
    x, layer = torch.rand(4), torch.nn.Linear(1, 1)
    torch._dynamo.mark_dynamic(x, 0)

    def move(x, array):
        return pinproto.to([x, x + 1, layer.weight, array], "meta")

    *moved, array = torch.compile(move, backend="eager", fullgraph=True)(x, np.ones(2))
    assert all(tensor.is_meta for tensor in moved) and array.tolist() == [1, 1]


def test_a_bad_policy_is_refused_as_it_is_outside():
    def move(batch):
        return pinproto.to(batch, "meta", fields={"sizes": Host})

    with pytest.raises(TypeError, match=r"write Host\(\)"):
        torch.compile(move, backend="eager")({"sizes": torch.ones(1)})
