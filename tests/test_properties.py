"""What holds for any nesting of any containers."""

import pytest
import torch
from hypothesis import given, settings

import pinproto
from pinproto._tree.handlers import Container
from pinproto._tree.lookup import handler_of
from pinproto._tree.parts import items_of
from pinproto._tree.search import find_tensors
from pinproto.testing import check_container

from .every_kind import batches_of_every_kind
from .support import GPU, arrived

seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def outline(value, key=None):
    """The classes and keys of a batch, with its plain values and tensor-free branches."""
    handler = handler_of(value, "open", key)
    parts = items_of(handler.split(value)) if type(handler) is Container else ()
    return type(value), {name: outline(part, name) for name, part in parts}


@pytest.mark.parametrize("device", ["meta", GPU])
@seeded
@given(batch=batches_of_every_kind())
def test_to_moves_every_tensor_and_nothing_else(device, batch):
    before = pinproto.tensors(batch)
    assert set(map(id, before)) == {id(t) for _, t in find_tensors([batch])}
    moved = pinproto.to(batch, device)
    assert outline(batch) == outline(moved)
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
    assert outline(batch) == outline(blank)
    pinproto.copy_into(blank, batch)
    for new, old in zip(pinproto.tensors(blank), pinproto.tensors(batch), strict=True):
        arrived(new, old, "cpu")
