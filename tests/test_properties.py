"""What holds for any nesting of any containers."""

import pytest
import torch
from hypothesis import given, settings

import pinproto
from pinproto._tree.outline import Difference, difference, outline
from pinproto._tree.search import find_tensors
from pinproto.testing import check_container

from .every_kind import Record, batches_of_every_kind
from .support import GPU, arrived

seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize("device", ["meta", GPU])
@seeded
@given(batch=batches_of_every_kind())
def test_to_moves_every_tensor_and_nothing_else(device, batch):
    before = pinproto.tensors(batch)
    assert set(map(id, before)) == {id(t) for _, t in find_tensors([batch])}
    moved = pinproto.to(batch, device)
    assert difference(outline(batch), outline(moved)) is None
    for new, old in zip(pinproto.tensors(moved), before, strict=True):
        arrived(new, old, device)
    assert list(map(id, pinproto.tensors(batch))) == list(map(id, before))


@settings(seeded, max_examples=30)
@given(batches_of_every_kind())
def test_the_contract_holds(batch):
    check_container([batch, torch.ones(1)], workers=False)


@seeded
@given(batches_of_every_kind())
def test_copy_into_a_blank_gives_the_source(batch):
    blank = pinproto.map_tensors(lambda t: torch.zeros(t.shape, dtype=t.dtype), batch)
    assert difference(outline(batch), outline(blank)) is None
    pinproto.copy_into(blank, batch)
    for new, old in zip(pinproto.tensors(blank), pinproto.tensors(batch), strict=True):
        arrived(new, old, "cpu")


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        ({"b": 2, "a": Record([torch.ones(5)])}, None),
        ({"a": Record([None]), "b": 1}, Difference('batch["a"].items[0]', "a Tensor", "None")),
        ({"a": Record([]), "b": 1}, Difference('batch["a"].items[0]', "a Tensor", "nothing")),
        ({"a": Record([torch.ones(1)])}, Difference('batch["b"]', "an int", "nothing")),
    ],
)
def test_a_difference_has_a_path(other, expected):
    assert difference(outline({"a": Record([torch.ones(1)]), "b": 1}), outline(other)) == expected
