"""Cycles and shared structures get a quick result or a quick refusal."""

import dataclasses
import types

import pytest
import torch

import pinproto
from pinproto._tree import lookup, walk
from pinproto.fields import Host, KeepDtype

X = torch.ones(1)
OPERATIONS = {
    "to": lambda batch: pinproto.to(batch, "meta"),
    "to, with skip": lambda batch: pinproto.to(batch, "meta", skip="absent"),
    "pin_memory": lambda batch: pinproto.pin_memory(batch, "cpu"),
    "map_tensors": lambda batch: pinproto.map_tensors(torch.clone, batch),
}


@dataclasses.dataclass
class Node:
    children: list
    above: object = None


@pinproto.register(fields={("sizes",): Host(), "boxes": KeepDtype()})
class WithFields(Node):
    pass


def family(leaf, width=300, cls=Node):
    root = cls([])
    root.children += [cls([leaf], root) for _ in range(width)]
    return root


def ring():
    nodes = [Node([]) for _ in range(500)]
    for index, node in enumerate(nodes):
        node.above = nodes[index - 1]
    return nodes[0]


def doubled(leaf, times):
    for _ in range(times):
        leaf = [leaf, leaf]
    return leaf


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
@pytest.mark.parametrize(
    "make",
    [lambda: family("leaf"), lambda: family(1, 3, WithFields), lambda: doubled(1, 60), ring],
)
def test_a_tangle_without_tensors_comes_back_as_it_is(operation, make):
    tangle = make()
    result = operation({"before": (X,), "tangle": tangle, "after": Node([X])})
    assert result["tangle"] is tangle and operation(tangle) is tangle
    assert type(result["before"]) is tuple and len(pinproto.tensors(result)) == 2


def test_describe_does_not_enter_a_tangle():
    assert len(list(pinproto.describe([X, family("leaf")]))) == 3


def test_a_cycle_with_tensors_is_refused_until_it_is_skipped():
    with pytest.raises(ValueError, match=r"batch.children\[0\].above refers back to batch$"):
        pinproto.to(family(X), "meta")
    assert pinproto.to(family(X), "meta", skip="above").children[-1].children[0].is_meta


def test_an_explosion_is_refused_and_mere_repeats_are_not(monkeypatch):
    with pytest.raises(ValueError, match="repeats its containers"):
        pinproto.to(doubled(X, 40), "meta")
    monkeypatch.setattr(walk, "_NOTE_EVERY", 1)
    moved = pinproto.tensors(pinproto.to(doubled(X, 8), "meta"))
    assert len(set(map(id, moved))) == 256 and all(t.is_meta for t in moved)


@pytest.mark.gpu
def test_an_object_with_only_to_and_a_cycle_is_left_unpinned_with_a_word():
    class Own:
        def to(self, device):
            return self

    own = Own()
    own.child = types.SimpleNamespace(x=X, owner=own)
    with pytest.warns(UserWarning, match=r"batch\[1\].child.x is a tensor.*give it a pin_memory"):
        pinned = pinproto.pin_memory([X, own])
    assert pinned[0].is_pinned() and pinned[1] is own
    assert [part.path for part in pinproto.describe([X, own]).hidden] == ["batch[1].child.x"]


def test_a_large_batch_that_shares_nothing_is_walked_once(monkeypatch):
    monkeypatch.setattr(lookup, "untangle", lambda *args: pytest.fail("taken for a tangle"))
    assert pinproto.to([X, *({"id": [1]} for _ in range(100_000))], "meta")[0].is_meta
