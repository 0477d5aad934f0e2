"""`uncollate`, `select`, `microbatches` and `concat`, on batches that were made elsewhere."""

import dataclasses
from collections import deque

import numpy as np
import pytest
import torch

import pinproto
from pinproto import collate, concat, microbatches, select, uncollate
from pinproto.extend import copy_with
from pinproto.fields import Flat, Jagged, Pad, PerSample, Shared
from pinproto.testing import check_container

from ..support import GPU
from .support import assert_same

ones, tensor = torch.ones, torch.tensor


def batch_of(ids):
    return {
        "id": tensor(ids, dtype=torch.int64),
        "array": np.array(ids, "i8"),
        "names": [str(i) for i in ids],
        "sizes": [(i, i) for i in ids],
        "metas": [{"id": i} for i in ids],
        "words": [["w"] * i for i in ids],
        "queue": deque(ids),
        "pair": (tensor(ids, dtype=torch.int64), "shared"),
        "epoch": 3,
    }


@pytest.mark.parametrize(
    ("index", "ids"),
    [
        (slice(1, 9), [1, 2, 3]),
        (slice(None, None, -2), [3, 1]),
        (slice(3, 1), []),
        ([], []),
        ([3, -1, 0], [3, 3, 0]),
        (range(2), [0, 1]),
        (tensor([2], dtype=torch.int8), [2]),
        (np.array([1, 0]), [1, 0]),
        ([np.int64(1)], [1]),
        ([True, False, False, True], [0, 3]),
        (torch.arange(4) > 1, [2, 3]),
    ],
    ids=repr,
)
def test_select(index, ids):
    assert_same(select(batch_of([0, 1, 2, 3]), index), batch_of(ids))


def test_lists_of_plain_values_go_with_their_samples_even_when_every_length_is_two():
    parts = microbatches(batch_of([2, 2]), 1)
    assert_same(parts, [batch_of([2])] * 2)
    assert_same(concat([batch_of([]), *parts, batch_of([1, 0])]), batch_of([2, 2, 1, 0]))
    assert_same(microbatches(batch_of([0, 0]), 1), [batch_of([0])] * 2)  # no sample has a word
    assert uncollate(batch_of([0, 1]))[1]["metas"] == {"id": 1}
    assert microbatches(batch_of([]), 2) == uncollate(batch_of([])) == []


@pytest.mark.parametrize("others", [{}, {"x": ones(2)}], ids=["alone", "square"])
@pytest.mark.parametrize(
    "items", [[("a", "b"), ("c", "d")], [{"k": ["a", "b"]}, {"k": ["c", "d"]}]], ids=repr
)
def test_a_list_that_reads_either_way_is_refused_with_both_fixes(items, others):
    batch = others | {"p": items}
    for operation in uncollate, lambda b: select(b, [0]), lambda b: concat([b, b]):
        with pytest.raises(ValueError, match=r"'p': PerSample\(\).*\('p', 0\): \(\)"):
            operation(batch)
    assert [sample["p"] for sample in uncollate(batch, {"p": PerSample()})] == items
    columns = {("p", 0): ()}
    assert_same(collate(uncollate(batch, columns), columns), batch)
    assert_same(concat(microbatches(batch, 1, columns), columns), batch)


def test_columns_of_strings_need_no_policy_where_the_batch_rules_out_the_other_reading():
    samples = [{"y": i, "captions": [f"a{i}", f"b{i}"]} for i in range(3)]
    batch = collate(samples)
    assert uncollate(batch)[2]["captions"] == ["a2", "b2"]
    assert_same(concat(microbatches(batch, 2)), batch)
    with pytest.raises(ValueError, match="'pairs': PerSample"):
        uncollate({"y": ones(3), "pairs": [("a", "b")] * 3})


def test_microbatches_are_views():
    batch = torch.zeros(5)
    parts = microbatches(batch, 2)
    parts[2] += 1
    assert list(map(len, parts)) == [2, 2, 1] and batch[4] == 1


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("policy", [Pad(mask="mask"), Flat(offsets="bounds"), Jagged()], ids=repr)
def test_gradients_flow(policy, device):
    leaves = [ones(n, 2, requires_grad=True) for n in (1, 2, 3)]
    fields = {"x": policy}
    batch = collate([{"x": leaf.to(device)} for leaf in leaves], fields)
    index = tensor([2, 0, 2], device=device)
    picked = select(concat(microbatches(batch, 2, fields), fields), index, fields)
    samples = uncollate(picked, fields)
    assert [(len(s["x"]), s["x"].device.type) for s in samples] == [(n, device) for n in (3, 1, 3)]
    sum(sample["x"].sum() for sample in samples).backward()
    assert [leaf.grad.unique().item() for leaf in leaves] == [1, 0, 2]


def test_jagged_tensors_with_holes_or_transposed():
    values = torch.arange(12.0).view(6, 2)
    holes = torch.nested.nested_tensor_from_jagged(values, tensor([0, 3, 6]), tensor([1, 2]))
    turned = torch.nested.nested_tensor_from_jagged(values, tensor([0, 1, 6])).transpose(1, 2)
    for jagged in holes, turned:
        first, second = jagged.unbind()
        assert_same(uncollate(jagged), [first, second])
        assert_same(select(jagged, [1, 0]).unbind(), (second, first))
        assert_same(concat(microbatches(jagged, 1)), jagged)


def test_counts_get_the_batch_or_the_instance_that_registered_them():
    @dataclasses.dataclass
    class Cloud:
        points: torch.Tensor
        n: torch.Tensor

    batch = {"cloud": Cloud(torch.arange(3), tensor([1, 2]))}
    expected = {"cloud": Cloud(tensor([1, 2]), tensor([2]))}
    assert_same(select(batch, [1], {"points": Flat(counts=lambda b: b["cloud"].n)}), expected)
    pinproto.register(Cloud, fields={"points": Flat(counts=lambda cloud: cloud.n)})
    assert_same(select(batch, [1]), expected)
    assert_same(concat(microbatches(batch, 1)), batch)


def test_a_mask_from_elsewhere_may_cover_only_the_leading_dimensions():
    batch = {"x": ones(2, 3, 5), "mask": tensor([[0, 1, 1], [1, 1, 1]])}
    samples = uncollate(batch, {"x": Pad(side="left", mask="mask")})
    assert_same(samples, [{"x": ones(2, 5)}, {"x": ones(3, 5)}])
    with pytest.raises(ValueError, match="trimming would lose data"):
        uncollate(batch, {"x": Pad(mask="mask")})


FLAT = {"x": Flat(offsets="o")}
ERRORS = [
    (
        ValueError,
        r'\["y"\] has 3 entries, but batch\["x"\] has 2.*Flat',
        {"x": ones(2), "y": [1] * 3},
        None,
    ),
    (ValueError, "'x': PerSample", {"x": [ones(1, 4), ones(2, 4)]}, None),
    (ValueError, "no dimensions.*'loss': Shared", {"x": ones(2), "loss": tensor(1.0)}, None),
    (TypeError, "range, which may have an entry.*Shared", {"x": ones(2), "i": range(2)}, None),
    (TypeError, "sparse", {"x": ones(2).to_sparse()}, None),
    (TypeError, "PackedSequence", {"x": torch.nn.utils.rnn.pack_sequence([ones(2)])}, None),
    (TypeError, "Normal", {"x": torch.distributions.Normal(ones(2), ones(2))}, None),
    (TypeError, "Jagged does not fit", {"x": ones(2)}, {"x": Jagged()}),
    (TypeError, "PerSample field of a batch is a list", {"x": ones(2)}, {"x": PerSample()}),
    (ValueError, "no sibling 'o'", {"x": ones(2)}, FLAT),
    (ValueError, "has 2 rows.*3 in all", {"x": ones(2), "o": tensor([0, 3])}, FLAT),
    (ValueError, "start at 0", {"x": ones(2), "o": tensor([1, 2])}, FLAT),
    (TypeError, "row of integers", {"x": ones(2)}, {"x": Flat(counts=lambda _: [2.0])}),
]


@pytest.mark.parametrize(("kind", "message", "batch", "fields"), ERRORS)
def test_every_operation_refuses_alike(kind, message, batch, fields):
    for operation, arguments in [
        (uncollate, [batch]),
        (select, [batch, [0]]),
        (microbatches, [batch, 1]),
        (concat, [[batch, batch]]),
    ]:
        with pytest.raises(kind, match=message):
            operation(*arguments, fields)


def test_bad_arguments():
    batch = {"x": ones(2)}
    for index in [2], [-3], tensor([5]), [True], [2**70]:
        with pytest.raises(IndexError, match=r"out of range|mask has 1"):
            select(batch, index)
    for index in 0, [0.5], [[0]], "x", None, ones(2):
        with pytest.raises(TypeError, match="an index must be"):
            select(batch, index)
    with pytest.raises(TypeError, match="uint8 index as a mask"):
        select(batch, tensor([1, 0], dtype=torch.uint8))
    with pytest.raises(ValueError, match="at least 1"):
        microbatches(batch, 0)
    with pytest.raises(ValueError, match="which rows are whose"):
        microbatches(batch, 1, {"x": Flat()})
    with pytest.raises(ValueError, match="how many samples"):
        uncollate({"epoch": 1})
    with pytest.raises(ValueError, match="at least one batch"):
        concat([])


def test_concat_checks_each_batch_and_each_shared_value():
    with pytest.raises(ValueError, match=r'in batch 0, batch\["y"\] has 2 entries'):
        concat([{"x": ones(1), "y": ones(2)}, {"x": ones(2), "y": ones(1)}])  # the totals match
    with pytest.raises(ValueError, match="1 in batch 0; 2 in batch 1"):
        concat([{"epoch": 1}, {"epoch": 2}])
    with pytest.raises(ValueError, match=r"\(1, 1\) in batch 0; \(1, 2\) in batch 1.*Pad"):
        concat([{"x": ones(1, 1)}, {"x": ones(1, 2)}])
    assert concat([{"t": ones(3)}] * 2, {"t": Shared()})["t"].shape == (3,)


def ragged_class(**hooks):
    class Ragged:
        def __init__(self, rows):
            self.values, self.lengths = torch.cat(rows), list(map(len, rows))

        def __len__(self):
            return len(self.lengths)

        def rows(self):
            return self.values.split(self.lengths)

    def joined(parts):
        return Ragged([row for part in parts for row in part.rows()])

    def taken(batch, index):
        return Ragged([batch.rows()[i] for i in ([index] if isinstance(index, int) else index)])

    hooks = {"collate": joined, "concat": joined, "select": taken} | hooks
    return pinproto.register(Ragged, **hooks)


def test_hooks():
    cls = pinproto.register(ragged_class())
    samples = [cls([torch.arange(n)]) for n in (1, 2, 3)]
    batch = collate([{"r": sample, "y": 1} for sample in samples])
    assert [part["r"].lengths for part in microbatches(batch, 2)] == [[1, 2], [3]]
    check_container(samples[0], samples=samples)
    with pytest.raises(TypeError, match="policy for 'values' cannot apply"):
        collate(samples, {"values": Pad()})


def test_a_missing_hook_is_refused():
    with pytest.raises(TypeError, match=r'batch\["r"\].*register\(Ragged, select=...\)'):
        uncollate({"r": ragged_class(select=None)([ones(2)])})


def test_what_a_split_leaves_out_is_not_lost_or_repeated():
    cls = ragged_class(collate=None, select=None, concat=None)
    pinproto.register(cls, split=lambda obj: {"values": obj.values}, join=copy_with)
    with pytest.raises(ValueError, match=r"batch\.lengths must be the same"):
        collate([cls([ones(2)]), cls([ones(1), ones(1)])])
    with pytest.raises(TypeError, match="leaves out 'lengths'"):
        microbatches(cls([ones(1), ones(1)]), 1)


def test_check_container_finds_hooks_that_do_not_undo_each_other():
    cls = pinproto.register(ragged_class(concat=lambda batches: batches[0]))
    with pytest.raises(AssertionError, match=r"concat\(microbatches.*batch\.values is"):
        check_container(cls([ones(2)]))
    cls = pinproto.register(ragged_class(select=None))
    with pytest.raises(AssertionError, match=r"uncollate.*select=\.\.\."):
        check_container(cls([ones(2)]))
