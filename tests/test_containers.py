"""Rule 2: everything but the tensors' device survives."""

import collections as c
import dataclasses
import enum
import functools
import operator
import types
import weakref

import attrs
import numpy as np
import pydantic
import pytest
import torch
from sortedcontainers import SortedDict
from torch.utils import _pytree

import pinproto
from pinproto.testing import check_container

X = torch.arange(3.0)
Pair = c.namedtuple("Pair", "left right")


class AttrDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Mirrored(dict):
    def __init__(self, **items):
        super().__init__(items)
        vars(self).update(items)


class KeyAsAttribute(dict):
    __getattr__ = dict.__getitem__


class Guarded(c.OrderedDict):
    def __setitem__(self, key, value):
        super().__setitem__(key, value * 2)


class ReadOnly(c.abc.Mapping):
    def __init__(self, name, items):
        self.name, self.data = name, dict(items)

    def __getitem__(self, key):
        return self.data[key]

    def __iter__(self):
        return iter(self.data)

    def __len__(self):
        return len(self.data)


class Frames(c.abc.Sequence):
    def __init__(self, *frames):
        self._frames = frames

    def __getitem__(self, index):
        return self._frames[index]

    def __len__(self):
        return len(self._frames)


def extended(base, *args):
    obj = type(f"My{base.__name__}", (base,), {})(*args)
    obj.note, obj.mask = "kept", X > 1
    return obj


class Scaled(tuple):
    def __new__(cls, x, factor):
        return super().__new__(cls, (x * factor,))


class SlottedList(list):
    __slots__ = ("mask", "unset")


def slotted_list():
    obj = SlottedList([X])
    obj.mask = X > 0
    return obj


@dataclasses.dataclass
class Cached:
    x: torch.Tensor

    @functools.cached_property
    def doubled(self):
        return self.x * 2


def cached():
    obj = Cached(X)
    assert obj.doubled is not None
    return obj


@attrs.frozen
class Converted:
    x: torch.Tensor = attrs.field(converter=lambda x: x * 2)
    _private: list = attrs.Factory(lambda: [X])


class Model(pydantic.BaseModel, arbitrary_types_allowed=True, frozen=True, extra="allow"):
    x: torch.Tensor
    name: str = "default"
    _cache: torch.Tensor = pydantic.PrivateAttr(X)

    @pydantic.field_validator("x")
    @classmethod
    def double(cls, x):
        return x * 2


EXAMPLES = {
    "ordered": c.OrderedDict(b=X, a=X),
    "counter": c.Counter({"a": X}),
    "chain map": c.ChainMap({"a": X}, {"a": X + 1}),
    "user dict": c.UserDict(a=X),
    "user list": c.UserList([X]),
    "proxy": types.MappingProxyType({"a": X}),
    "namespace": types.SimpleNamespace(a=X, b=[X]),
    "struct sequence": X.max(0),
    "attr dict": AttrDict(a=X),
    "mirrored": Mirrored(a=X),
    "key as attribute": KeyAsAttribute(a=X),
    "guarded": Guarded(a=X),
    "read only": ReadOnly("n", {"a": X}),
    "frames": Frames(X, X),
    "own constructor": Scaled(X, 2),
    "slotted list": slotted_list(),
    "cached property": cached(),
    "attrs": Converted(X),
    "pydantic": Model(x=X, more=[X]),
    "dict subclass": extended(dict, {"a": X}),
    "defaultdict subclass": extended(c.defaultdict, list, {"a": X}),
    "list subclass": extended(list, [X]),
    "tuple subclass": extended(tuple, [X]),
    "deque subclass": extended(c.deque, [X], 4),
    "named tuple subclass": extended(Pair, X, "s"),
    "tensor among many values": [*range(50), X],
    "tensor in a row of a table": [*[[1, 2]] * 20, (3, X)],
}


SPOILT_BY_PICKLE = "proxy", "guarded", "own constructor", "defaultdict subclass"


@pytest.mark.parametrize(("name", "example"), EXAMPLES.items(), ids=EXAMPLES)
def test_a_container_keeps_the_contract_and_comes_back_new(name, example):
    check_container(example, workers=name not in SPOILT_BY_PICKLE)
    assert pinproto.to(example, "cpu") is not example
    assert pinproto.pin_memory(example, "cpu") is not example


@pytest.mark.parametrize("kind", [set, frozenset, type("Bag", (frozenset,), {})])
def test_sets(kind):
    moved = pinproto.to(kind([X]), "meta")
    assert type(moved) is kind and [t.is_meta for t in moved] == [True]


@pytest.mark.parametrize("kind", [AttrDict, Mirrored])
def test_an_attribute_that_is_an_item_stays_that_item(kind):
    moved = pinproto.to(kind(a=X), "meta")
    assert moved.a is moved["a"] and moved.a.is_meta
    assert (vars(moved) is moved) == (kind is AttrDict)


def test_reordered_keys_keep_their_order():
    batch = c.OrderedDict(a=X, b=X)
    batch.move_to_end("a")
    assert list(pinproto.to(batch, "meta")) == ["b", "a"]


def test_editing_a_result_leaves_the_input_alone():
    model = Model(x=X)
    moved = pinproto.to(model, "meta")
    assert moved.model_fields_set == {"x"} and moved.model_fields_set is not model.model_fields_set
    batch = c.ChainMap({"a": 1}, {"b": X})
    pinproto.to(batch, "meta")["c"] = 2
    assert "c" not in batch


def test_what_holds_no_tensor_comes_back_as_it_is():
    values = [
        list(range(99)),
        {"a": (1, [2])},
        Cached(None),
        enum.Enum("E", "a").a,
        torch.Tensor,
        len,
    ]
    moved = pinproto.to([X, *values], "meta")
    assert all(a is b for a, b in zip(moved[1:], values, strict=True))


def test_a_configuration_tree_may_point_at_its_parent():
    child = ReadOnly("child", {"lr": 0.1})
    child._parent = root = ReadOnly("root", {"optimizer": child})
    assert pinproto.to({"x": X, "config": root}, "meta")["config"] is root


def test_skip_names_keys_and_attributes_at_any_depth():
    batch = [{"x": X, "y": X}, Cached(X), Pair(X, X), ReadOnly("n", {"x": X, "data": X, "y": X})]
    batch.append(extended(list, [X]))
    moved = pinproto.to(batch, "meta", skip={"x", "left", "data", "mask", 0})
    kept = [
        moved[0]["x"],
        moved[1].x,
        moved[2].left,
        moved[3]["x"],
        moved[3]["data"],
        moved[4].mask,
    ]
    assert all(t.is_cpu for t in kept)
    assert all(t.is_meta for t in (moved[0]["y"], moved[2].right, moved[3]["y"], moved[4][0]))


def test_skip_takes_one_name():
    moved = pinproto.to({"ab": X, "a": X}, "meta", skip="ab")
    assert moved["ab"] is X and moved["a"].is_meta


@pytest.mark.parametrize("keyed", [False, True])
def test_a_pytree_class_works_even_if_registered_after_it_was_seen(keyed):
    class Node:
        def __init__(self, x, name):
            self.x, self.name, self.epoch = x, name, 0

    node = Node(X, "n")
    node.added = node.epoch = 1
    with pytest.warns(UserWarning, match="register"):
        pinproto.to(node, "meta")
    with_keys = (lambda n: ([(_pytree.GetAttrKey("x"), n.x)], n.name)) if keyed else None
    _pytree.register_pytree_node(
        Node,
        lambda n: ([n.x], n.name),
        lambda xs, name: Node(*xs, name),
        flatten_with_keys_fn=with_keys,
    )
    check_container(node)
    assert pinproto.to(node, "meta", skip="x").x.is_cpu == keyed


class Fields(c.abc.Mapping):
    def __init__(self, **items):
        vars(self).update(items)

    def __getitem__(self, key):
        return vars(self)[key]

    def __iter__(self):
        return iter(vars(self))

    def __len__(self):
        return len(vars(self))


def test_a_mapping_whose_attributes_are_its_items():
    batch = Fields(parent=Fields(x=X), meta={"a": X})
    check_container(batch)
    assert pinproto.to(batch, "meta", skip="meta")["meta"]["a"].is_cpu


def test_an_attribute_named_parent_is_like_any_other():
    for batch in extended(dict, {"a": X}), ReadOnly("n", {"a": X}):
        batch.parent = c.OrderedDict(x=X)
        assert pinproto.to(batch, "meta").parent["x"].is_meta
        batch.parent = ReadOnly("root", {"child": batch})
        assert pinproto.to(batch, "meta", skip="parent").parent is batch.parent


def test_a_copy_has_its_own_index_of_keys():
    indexed = extended(dict, {"a": X})
    indexed.order = ["a"]
    pinproto.to(indexed, "meta").order.append("b")
    ordered = SortedDict(b=X)
    (moved := pinproto.to(ordered, "meta"))["a"] = 1
    assert indexed.order == ["a"] and list(ordered) == ["b"]
    assert list(moved) == ["a", "b"] and moved["b"].is_meta


@pytest.mark.parametrize("kind", [dict, c.OrderedDict])
def test_dict_views(kind):
    values, items, keys = pinproto.to([(d := kind(a=X)).values(), d.items(), d.keys()], "meta")
    assert next(iter(values)).is_meta and dict(items)["a"].is_meta and list(keys) == ["a"]


def test_odd_values_without_tensors_pass_through(tmp_path):
    np.savez(tmp_path / "z.npz", a=[1])
    holder = type("Holder", (), {})()
    holder.dead = weakref.proxy(Cached(None))
    with np.load(tmp_path / "z.npz") as archive:
        values = [archive, holder, tmp_path.stat(), tmp_path]
        assert all(map(operator.is_, pinproto.to([*values, X], "meta"), values))
        assert not pinproto.describe(values).hidden


def test_a_cached_hash_is_not_carried_over():
    @attrs.frozen(cache_hash=True)
    class Key:
        x: torch.Tensor

    hash(key := Key(X))
    assert hash(moved := pinproto.to(key, "meta")) == hash(Key(moved.x))


@pytest.mark.parametrize("cls", [functools.partial, type("Bound", (functools.partial,), {})])
def test_the_arguments_of_a_partial_move(cls):
    moved = pinproto.to(cls(torch.add, X, other=X), "meta")
    assert type(moved) is cls
    assert moved().is_meta
