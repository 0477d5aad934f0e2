import dataclasses
import enum
import pickle
import types
from collections import ChainMap, UserDict, namedtuple
from collections.abc import Mapping
from pathlib import PurePath

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data._utils.collate import default_collate_fn_map

import pinproto
from pinproto import collate, uncollate
from pinproto._ops.batching.collate import Collator
from pinproto.fields import Flat, Host, Jagged, Pad, PerSample, Shared

from .support import assert_same

ones, tensor = torch.ones, torch.tensor


Point = namedtuple("Point", "x y")


class Settings(dict):
    pass


def column(values, policy=None, **fields):
    return collate([{"x": v} for v in values], fields | ({"x": policy} if policy else {}))


@pytest.mark.parametrize(
    "values",
    [
        [1, 2.5],
        [2.5, 1],
        [True, 2],
        [np.int8(1), 2],
        [1, tensor(2)],
        [np.array(1.0), np.float64(2)],
        ["a", None],
        [ones(2).half(), ones(2).double()],
        [torch.arange(2), ones(2)],
        [np.ones(2, "i4"), np.ones(2, "i8")],
        [np.ones(2, "f4"), ones(2)],
        [[1, 2], (3, 4)],
        [{"a": 1, "b": 2}, {"b": 3, "a": 4}],
        [torch.nn.Parameter(ones(2)), ones(2)],
        [range(2), range(2)],
        list(enum.IntEnum("Kind", "a b")),
        [{}, {}],
        [{"a": 1}, UserDict(a=2)],
        [UserDict(a=1), {"a": 2}],
        [Settings(a=1), {"a": 2}],
        [Point(1, 2), (3, 4)],
        [(1, 2), Point(3, 4)],
        [Point(1, 2), namedtuple("Point", "x y")(3, 4)],
        [torch.Size([1, 2]), (3, 4)],
        [[1, 2], np.array([3, 4])],
        [[1, 2], tensor([3, 4])],
        [np.ones(2, "f4"), [0.5, 2.0]],
        ["a", ["b", "c"]],
        ["a", PurePath("b")],
        [np.ma.array([1, 2]), np.ma.array([3, 4], mask=False)],
    ],
    ids=repr,
)
def test_mixtures_that_torch_takes_without_loss(values):
    assert_same(collate(values), torch.utils.data.default_collate(values))


def test_what_torch_would_round_is_kept():
    assert collate([1, 0.1]).tolist() == [1, 0.1]
    assert collate([np.ones(1, "f4"), [0.1]]).tolist() == [[1], [0.1]]
    assert column([[np.float32(1), 0.1]], Pad())["x"].tolist() == [[1, 0.1]]


def test_mappings_that_fetch_their_items_from_elsewhere(tmp_path):
    class Row(Mapping):
        def __init__(self, table, index):
            self.table, self.index = table, index

        def __getitem__(self, key):
            return self.table[key][self.index]

        def __iter__(self):
            return iter(self.table)

        def __len__(self):
            return len(self.table)

    table = {"x": np.arange(4).reshape(2, 2)}
    np.savez(path := tmp_path / "sample.npz", **table)
    with np.load(path) as first, np.load(path) as second:
        for samples in [first, second], [Row(table, 0), Row(table, 1)]:
            assert_same(collate(samples), torch.utils.data.default_collate(samples))


def test_the_padding_decides_the_dtype_of_nothing():
    assert [column([[]], Pad(v))["x"].dtype for v in (0, 0.0)] == [torch.int64, torch.float64]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_quantized_tensors_of_different_scales_are_refused():
    samples = [torch.quantize_per_tensor(ones(2), scale, 0, torch.quint8) for scale in (0.1, 0.5)]
    with pytest.raises(ValueError, match=r"scale 0\.5 from 0 in sample 1"):
        collate(samples)


def test_arrays_that_torch_refuses():
    assert collate([np.arange(3)[::-1]] * 2).tolist() == [[2, 1, 0]] * 2
    assert collate([np.arange(2, dtype=">i4")] * 2).tolist() == [[0, 1]] * 2
    assert collate([np.array(["a"]), np.array(["bc"])]).tolist() == [["a"], ["bc"]]


def test_an_entry_in_torchs_table_is_used_and_the_table_is_left_alone(monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, dict, lambda batch, collate_fn_map: len(batch))
    before = dict(default_collate_fn_map)
    assert_same(collate([({"a": 1}, 1), ({"b": 1}, 2)]), [2, tensor([1, 2])])
    assert default_collate_fn_map == before


class Labelled(dict):
    def __init__(self, source, **items):
        super().__init__(items)
        self.source = source


class TwoLists(Mapping):
    def __init__(self, items):
        self.names, self.parts = list(items), list(items.values())

    def __getitem__(self, key):
        return self.parts[self.names.index(key)]

    def __iter__(self):
        return iter(self.names)

    def __len__(self):
        return len(self.names)


@pytest.mark.parametrize(
    "make",
    [lambda x: Labelled("a", x=x), lambda x: TwoLists({"x": x}), lambda x: ChainMap({}, {"x": x})],
)
def test_a_mapping_keeps_its_class_and_its_samples_are_left_alone(make):
    samples = [make(1), make(2)]
    batch = collate(samples)
    assert type(batch) is type(samples[0]) and batch["x"].tolist() == [1, 2]
    assert type(samples[0]["x"]) is int and uncollate(batch)[1]["x"] == 2


def test_record_classes():
    attrs, pydantic = pytest.importorskip("attrs"), pytest.importorskip("pydantic")

    class Model(pydantic.BaseModel, extra="allow"):
        x: int
        name: str = "none"

    for cls in Model, attrs.make_class("A", ["x", "name"], slots=True), types.SimpleNamespace:
        batch = collate([cls(x=1, name="a"), cls(x=2, name="b")])
        again = pinproto.concat(pinproto.microbatches(batch, 1))
        assert (type(again), again.x.tolist(), again.name) == (cls, [1, 2], ["a", "b"])
    assert collate([Model(x=1, more=3), Model(x=2, name="b", more=4)]).more.tolist() == [3, 4]


def test_a_tensors_attributes_are_shared_unless_a_policy_says_otherwise():
    first, second = ones(2), ones(2)
    first.unit, second.unit = "m", "m"
    assert collate([first, second]).unit == "m"
    second.unit = "km"
    with pytest.raises(ValueError, match="'m' in sample 0; 'km' in sample 1"):
        collate([first, second])
    fields = {"unit": PerSample()}
    assert [t.unit for t in uncollate(collate([first, second], fields), fields)] == ["m", "km"]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("shape", [(), (3,), (3000,)])
@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("lengths", [[2, 0, 5], [2, 0, 5] * 50], ids=len)
def test_pad_is_pad_sequence(side, shape, gradients, lengths):
    values = [torch.rand(n, *shape, requires_grad=gradients) for n in lengths]
    batch = column(values, Pad(-1, side=side, lengths="n", mask="mask"))
    assert_same(batch["x"], pad_sequence(values, True, -1, side))
    assert batch["n"].tolist() == lengths and torch.equal(batch["mask"], batch["x"] >= 0)
    if gradients:
        batch["x"].sum().backward()
        assert all(torch.equal(value.grad, torch.ones_like(value)) for value in values)


@pytest.mark.parametrize("gradients", [False, True])
def test_pad_of_a_batch_past_32_mib(gradients):
    values = [torch.rand(n, 1 << 20, requires_grad=gradients) for n in (1, 5)]
    batch = column(values, Pad(-1))["x"]
    assert torch.equal(batch, pad_sequence(values, True, -1)) and batch.requires_grad == gradients


@pytest.mark.parametrize(
    "dtype", [torch.uint16, torch.uint32, torch.bool, torch.complex64], ids=str
)
def test_pad_takes_any_dtype(dtype):
    batch = column([ones(1, dtype=dtype), ones(2, dtype=dtype)], Pad())
    assert batch["x"].dtype == dtype and batch["x"].tolist() == [[1, 0], [1, 1]]


@pytest.mark.parametrize("lengths", [[3], [3, 3], [0], [0, 3]])
@pytest.mark.parametrize("make", [torch.arange, np.arange, lambda n: list(range(n))])
def test_a_fields_form_does_not_depend_on_the_data(lengths, make):
    values, count = list(map(make, lengths)), len(lengths)
    padded = column(values, Pad(multiple=4, lengths="n", mask="mask"))
    assert padded["x"].shape == padded["mask"].shape == (count, 4 if any(lengths) else 0)
    jagged, flat = column(values, Jagged())["x"], column(values, Flat(offsets="bounds"))
    assert jagged.layout is torch.jagged and jagged.offsets().diff().tolist() == lengths
    assert flat["bounds"].dtype == torch.int32 and flat["bounds"].diff().tolist() == lengths
    assert padded["x"].dtype == jagged.dtype == flat["x"].dtype == torch.int64


@pytest.mark.parametrize("nothing", [[], tensor([]), np.array([])], ids=repr)
def test_a_bare_empty_value_takes_the_form_of_the_others(nothing):
    values = [nothing, [[1, 2]]]
    assert_same(column(values, Flat())["x"], tensor([[1, 2]]))
    assert_same(column(values, Pad())["x"], tensor([[[0, 0]], [[1, 2]]]))


def test_jagged_siblings_add():
    fields = {"a": Jagged(), "b": Jagged()}
    batch = collate([{"a": ones(n), "b": ones(n)} for n in (1, 2, 3)], fields)
    for each in batch, pinproto.select(batch, [2, 0]), pinproto.concat([batch, batch]):
        assert (each["a"] + each["b"]).values().unique().tolist() == [2]


def test_a_dataclass_declares_its_siblings():
    @dataclasses.dataclass(slots=True)
    class Text:
        tokens: object
        n: object = None

    fields = {"tokens": Pad(lengths="n")}
    batch = collate([Text([1]), Text([2, 3])], fields)
    assert_same(batch, Text(tensor([[1, 0], [2, 3]]), tensor([1, 2])))
    assert_same(uncollate(batch, fields)[0], Text(tensor([1])))


def test_samples_may_bring_a_sibling_that_says_nothing_more():
    samples = [{"x": [5] * n, "mask": [1] * n, "n": n} for n in (1, 2)]
    batch = collate(samples, {"x": Pad(mask="mask", lengths="n")})
    assert batch["mask"].tolist() == [[True, False], [True, True]]
    samples[1]["mask"] = [0, 1]
    with pytest.raises(ValueError, match=r"would overwrite \[0, 1\] in sample 1"):
        collate(samples, {"x": Pad(mask="mask")})


def test_selectors():
    @dataclasses.dataclass
    class Target:
        boxes: object

    pinproto.register(Target, fields={"boxes": PerSample()})
    samples = [(ones(n), Target(ones(n, 4))) for n in (1, 2)]
    x, target = collate(samples, {(0,): (Pad(), Host())})
    assert x.shape == (2, 2) and target.boxes[1] is samples[1][1].boxes
    assert collate(samples, {(0,): Flat(), (1, "boxes"): Flat()})[1].boxes.shape == (3, 4)
    with pytest.warns(UserWarning, match="'tokns' in fields matches nothing.*'tokens'"):
        collate([{"tokens": ones(2)}], {"tokns": Pad()})


def test_supports_collate():
    class Word(str):
        @classmethod
        def __collate__(cls, samples):
            return " ".join(samples)

    assert isinstance(Word(), pinproto.SupportsCollate)
    assert column([Word("a"), Word("b")]) == {"x": "a b"}


def test_large_results_are_written_into_the_allocators_memory():
    given = []

    def empty(shape, dtype):
        given.append(torch.empty(shape, dtype=dtype))
        return given[-1]

    fields = {"pad": Pad(), "flat": Flat(), "rows": Flat()}
    collator = pickle.loads(pickle.dumps(Collator(fields))).with_allocator(empty)
    samples = [
        {"t": ones(9000), "a": np.ones(9000), "pad": ones(n), "flat": ones(n), "rows": np.ones(n)}
        for n in (9000, 1)
    ]
    assert list(map(id, collator(samples).values())) == list(map(id, given))
    given.clear()
    assert collator([ones(9000, requires_grad=True)] * 2).requires_grad and not given


@pytest.mark.parametrize("policy", [(), Pad(), Flat()], ids=repr)
def test_the_allocators_memory_takes_no_tensor_from_another_device(policy):
    collator = Collator({"x": policy}, lambda shape, dtype: torch.empty(shape, dtype=dtype))
    with pytest.raises(ValueError, match="several devices"):
        collator([{"x": ones(9000)}, {"x": ones(9000, device="meta")}])


def test_it_is_a_collate_fn_for_torchs_loader():
    assert pickle.loads(pickle.dumps(collate)) is collate
    rows = [{"x": ones(2), "y": None}] * 2
    (batch,) = torch.utils.data.DataLoader(rows, 2, collate_fn=collate)
    assert_same(batch, {"x": ones(2, 2), "y": None})


class Hidden:
    def __init__(self):
        self.x = ones(1)


CYCLE = {}
CYCLE["x"] = CYCLE
ERRORS = [
    (
        ValueError,
        r"\(1,\) in samples 0 and 2; \(2,\) in sample 1.*'x': Pad",
        [ones(1), ones(2), ones(1)],
        None,
    ),
    (ValueError, r"\(1,\) in sample 0; \(2,\) in sample 1", [np.ones(1), np.ones(2)], None),
    (ValueError, "differs in length: 1 in sample 0; 2 in sample 1.*Pad", [[1], [1, 2]], None),
    (ValueError, r'\["b"\] is missing in sample 0; present in sample 1', [{}, {"b": 1}], None),
    (ValueError, r'\["a"\] is present in sample 0', [{"a": 1}, {"b": 1}], None),
    (ValueError, r"\.source must be the same.*'x': PerSample", [Labelled(1), Labelled(2)], None),
    (TypeError, "Tensor in sample 0; None in sample 1.*PerSample", [ones(1), None], None),
    (TypeError, "str in sample 0; Tensor in sample 1", ["a", ones(1)], None),
    (
        TypeError,
        "float32 in sample 0; torch.int64 in sample 1",
        [ones(1), tensor([2**24 + 1])],
        None,
    ),
    (TypeError, "int64 in sample 200", [ones(1)] * 200 + [tensor([2**24 + 1])], None),
    (TypeError, "int64 in sample 200", [ones(1)] * 200 + [tensor([2**24 + 1])], Pad()),
    (TypeError, "int64 in sample 1", [ones(1), tensor([2**24 + 1])], Flat()),
    (TypeError, "int64 in sample 60", [ones(1).double()] * 60 + [tensor([-(2**53) - 1])], None),
    (TypeError, "int64 in sample 60", [ones(1) * torch.nan] * 60 + [tensor([2**24 + 1])], None),
    (TypeError, "int64 in sample 60", [ones(1).half()] * 60 + [tensor([2049])], None),
    (ValueError, "no one dtype", [2**70, 1], None),
    (ValueError, "no one dtype", [0.5, 2**53 + 1], None),
    (ValueError, "cpu in sample 0; meta in sample 1", [ones(1), ones(1, device="meta")], None),
    (TypeError, "no order", [{1}, {2}], None),
    (TypeError, "sparse", [ones(1).to_sparse()], None),
    (TypeError, "mask", [np.ma.array([1], mask=[True])], None),
    (TypeError, "masked values in sample 0", [np.ma.array([1], mask=[True])], Pad()),
    (TypeError, "masked values in sample 1", [ones(1), np.ma.array([1], mask=[True])], None),
    (TypeError, "no one dtype", [[2**53 + 1, 0.5]], Pad()),
    (TypeError, "without loss", [[tensor(2**24 + 1), tensor(0.5)]], Flat()),
    (TypeError, "mixed types", [{"x": 1}, Labelled("a", x=1)], None),
    (TypeError, "mixed types", [Point(1, 2), namedtuple("Turned", "y x")(1, 2)], None),
    (ValueError, "missing in sample 0", [UserDict(a=1), {"a": 1, "b": 1}], None),
    (ValueError, "differs in length", [Point(1, 2), (1, 2, 3)], None),
    (TypeError, r"register\(Hidden\)", [Hidden()], None),
    (TypeError, "Linear", [torch.nn.Linear(1, 1)], None),
    (ValueError, "cycle", [CYCLE], None),
    (ValueError, "1 in sample 0; 2 in sample 1.*PerSample", [1, 2], Shared()),
    (TypeError, "str, which Pad does not fit", ["a"], Pad()),
    (TypeError, "dict, which Flat does not fit", [{"a": ones(1)}], Flat()),
    (TypeError, "list in sample 0; None in sample 1", [[1], None], Jagged()),
    (TypeError, "sample 0 does not make one tensor", [[[1], [1, 2]]], Pad()),
    (ValueError, "has 0 dimensions", [tensor(1), tensor(2)], Pad()),
    (ValueError, "no dimension 1", [ones(1)], Flat(1)),
    (ValueError, "one number of dimensions", [ones(1), ones(1, 1)], Pad()),
    (ValueError, "differs in shape.*Pad", [ones(1, 1), ones(1, 2)], Jagged()),
    (ValueError, r"dim=1", [ones(1, 1), ones(1, 2)], Pad(lengths="n")),
    (ValueError, r"dim=\(1, 2\)", [ones(3, 1, 1), ones(3, 2, 2)], Pad(multiple=8)),
    (ValueError, "uint8, which cannot hold the padding -100", [ones(1).byte()], Pad(-100)),
    (ValueError, "cannot hold the padding 0.5", [[1]], Pad(0.5)),
]


@pytest.mark.parametrize(("kind", "message", "values", "policy"), ERRORS)
def test_an_error_names_the_field_and_the_samples(kind, message, values, policy):
    with pytest.raises(kind, match=message) as raised:
        column(values, policy)
    assert 'batch["x"]' in str(raised.value)


def test_bad_arguments():
    with pytest.raises(ValueError, match="at least one sample"):
        collate([])
    with pytest.raises(TypeError, match="list of samples"):
        collate({"x": 1})
    with pytest.raises(ValueError, match="two forms"):
        column([[1]], (Pad(), Flat()))
    with pytest.raises(TypeError, match="no place for one"):
        collate([([1],)], {(0,): Pad(lengths="n")})
    with pytest.raises(ValueError, match="both fill 'n'"):
        collate([{"a": [1], "b": [1, 2]}], dict.fromkeys("ab", Pad(lengths="n")))
    for options in {"side": "up"}, {"multiple": 0}, {"value": None}, {"mask": True}, {"dim": "a"}:
        with pytest.raises((TypeError, ValueError), match=f"Pad's {next(iter(options))}"):
            Pad(**options)


def test_a_pytree_node_keeps_what_it_does_not_flatten():
    class Scaled:
        def __init__(self, x, unit):
            self.x, self.unit = x, unit

    torch.utils._pytree.register_pytree_node(
        Scaled, lambda obj: ([obj.x], obj.unit), lambda parts, unit: Scaled(*parts, unit)
    )
    first = uncollate(collate([Scaled(ones(2), "m")] * 3))[0]
    assert (first.x.shape, first.unit) == ((2,), "m")
    with pytest.raises(ValueError, match="'m' in sample 0; 'km' in sample 1"):
        collate([Scaled(ones(2), "m"), Scaled(ones(2), "km")])


def test_the_values_of_a_dict():
    assert_same(list(collate([{"a": 5}.values(), {"a": 6}.values()])), [tensor([5, 6])])
