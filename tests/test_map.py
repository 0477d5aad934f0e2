"""`tensors`, `map_tensors` and `copy_into`."""

import collections
import dataclasses

import pytest
import torch

import pinproto

from . import cudasim
from .support import GPU


class Own:
    def __init__(self, x):
        self.x, self.name = x, "own"

    def to(self, device):
        pytest.fail("called")


class Labelled(torch.Tensor):
    pass


@dataclasses.dataclass
class Sample:
    x: torch.Tensor


def jagged(*lengths):
    return torch.nested.nested_tensor([torch.ones(n) for n in lengths], layout=torch.jagged)


def test_tensors_are_the_batchs_own_objects_in_order():
    expected = [torch.ones(1), torch.ones(1).as_subclass(Labelled), jagged(1, 2), torch.ones(2)]
    batch = {"b": Own(expected[0]), "a": (expected[1], 5, Sample(expected[2:]))}
    assert list(map(id, pinproto.tensors(batch))) == list(map(id, expected))


def test_map_tensors_keeps_classes_and_attributes():
    labelled = torch.ones(2).as_subclass(Labelled)
    labelled.unit = "m"
    batch = [Own(torch.ones(1)), labelled, jagged(1, 2)]
    own, doubled, ragged = pinproto.map_tensors(lambda t: t * 2, batch)
    assert (type(own), own.name, own.x.item(), batch[0].x.item()) == (Own, "own", 2, 1)
    assert (type(doubled), doubled.unit, doubled.tolist()) == (Labelled, "m", [2, 2])
    assert ragged.values().tolist() == [2, 2, 2] and ragged.offsets().tolist() == [0, 1, 3]


def test_map_tensors_keeps_the_parameter_that_fn_returns():
    old, new = torch.nn.Parameter(torch.ones(1)), torch.nn.Parameter(torch.zeros(1))
    old.decays = False
    (mapped,) = pinproto.map_tensors(lambda _: new, [old])
    assert mapped is new and mapped.decays is False


def test_gradients_flow_through_map_tensors():
    leaf = torch.ones(2).as_subclass(Labelled).requires_grad_()
    pinproto.map_tensors(lambda t: t * 3, Sample(leaf)).x.sum().backward()
    assert leaf.grad.tolist() == [3, 3]


def test_a_to_written_with_map_tensors_runs_once():
    class Counted(Own):
        def to(self, device):
            return pinproto.map_tensors(lambda t: t.to(device) + 1, self)

    for moved in Counted(torch.zeros(1)).to("cpu"), pinproto.to(Counted(torch.zeros(1)), "cpu"):
        assert moved.x.item() == 1


@pytest.mark.parametrize(("fn", "error"), [(lambda t: t[1], IndexError), (len, TypeError)])
def test_an_error_in_fn_has_its_path(fn, error):
    with pytest.raises(error) as caught:
        pinproto.map_tensors(fn, {"a": [Sample(torch.ones(1))]})
    assert caught.value.__notes__ == ['at batch["a"][0].x']


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_copy_into_keeps_the_targets_memory(device):
    source = {"a": [torch.rand(3) for _ in range(12)], "b": Own(torch.rand(2)), "c": jagged(2, 1)}
    blank = {"c": jagged(1, 2), "b": Own(torch.zeros(2)), "a": [torch.zeros(3) for _ in range(12)]}
    target = pinproto.map_tensors(lambda t: t.to(device), blank)
    addresses = [t.data_ptr() for t in target["a"]]
    pinproto.copy_into(collections.UserDict(target), source)
    assert [t.data_ptr() for t in target["a"]] == addresses
    assert [t.tolist() for t in target["a"]] == [t.tolist() for t in source["a"]]
    assert target["b"].x.tolist() == source["b"].x.tolist()
    assert target["c"].offsets().tolist() == [0, 2, 3]


@pytest.mark.simulator
def test_copy_into_coalesces():
    source = [torch.rand(4) for _ in range(30)]
    target = pinproto.to(source, "cuda")
    with cudasim.counting() as used:
        pinproto.copy_into(target, source, non_blocking=True)
    assert (used.h2d, used.host_waits) == (1, 0)


@pytest.mark.simulator
@pytest.mark.parametrize("origin", ["cpu", "cuda"])
def test_copy_into_gives_each_dtype_of_the_target_its_own_kernel(origin):
    """One kernel for both would write floats as halves on torch 2.6."""
    source = [torch.full((4,), float(n), device=origin) for n in range(12)]
    target = [torch.zeros(4, dtype=dtype, device="cuda") for dtype in [torch.half, torch.float] * 6]
    with cudasim.counting() as used:
        pinproto.copy_into(target, source)
    assert (used.kernels, used.d2d) == (2, 0)
    assert [t.tolist() for t in target] == [t.tolist() for t in source]


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ({"b": torch.ones(1)}, r'batch\["b"\] has shape \(2,\) in the target and \(1,\)'),
        ({"b": None}, r'batch\["b"\] is a tensor in the target but not the source'),
        ({"b": torch.ones(2), "c": torch.ones(2)}, r'batch\["c"\] is a tensor in the source'),
    ],
)
def test_copy_into_writes_nothing_unless_everything_fits(rest, message):
    target = {"a": torch.zeros(2), "b": torch.zeros(2)}
    with pytest.raises(ValueError, match=message):
        pinproto.copy_into(target, {"a": torch.ones(2), **rest})
    assert not target["a"].any()


def test_copy_into_refuses_packed_sequences_of_other_lengths():
    def packed(*lengths):
        return torch.nn.utils.rnn.pack_sequence([torch.rand(n) for n in lengths])

    target, source = packed(3, 1), packed(3, 1)
    pinproto.copy_into(target, source)
    assert torch.equal(target.data, source.data)
    with pytest.raises(ValueError, match="batch_sizes"):
        pinproto.copy_into([target], [packed(2, 2)])


@pytest.mark.parametrize("notes_bounds", [False, True])
def test_copy_into_refuses_rows_that_a_jagged_target_would_cut_short(notes_bounds):
    def rows(values, offsets, *bounds):
        offsets = torch.tensor(offsets)
        return {"x": torch.nested.nested_tensor_from_jagged(values, offsets, None, 1, *bounds)}

    source = rows(torch.arange(1.0, 5), [0, 1, 4], *((1, 3) if notes_bounds else ()))
    for bounds in (1, 2), (2, 3):
        target = rows(torch.zeros(4), [0, 2, 4], *bounds)
        with pytest.raises(ValueError, match=r'batch\["x"\] has min_seqlen=. and max_seqlen'):
            pinproto.copy_into(target, source)
        assert not target["x"].values().any()
    target = rows(torch.zeros(4), [0, 2, 4], 1, 3)
    pinproto.copy_into(target, source)
    assert target["x"].to_padded_tensor(0).tolist() == [[1, 0, 0], [2, 3, 4]]


def test_one_target_takes_no_two_values():
    x, new = torch.zeros(2), torch.tensor([1, torch.nan])
    with pytest.raises(ValueError, match=r'batch\["ids"\] and batch\["labels"\] are one tensor'):
        pinproto.copy_into({"ids": x, "labels": x}, {"ids": new, "labels": new + 1})
    assert not x.any()
    pinproto.copy_into([x, x], [new, new.clone()])
    assert x[0] == 1


def test_the_keys_of_a_dict_are_a_container_too():
    keys = pinproto.map_tensors(torch.neg, {torch.tensor(1): 0, "a": 0}.keys())
    assert type(keys) is type({}.keys()) and list(keys) == [-1, "a"]
