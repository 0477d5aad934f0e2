"""Nested batches of every kind of container that the rules open."""

import collections
import dataclasses
import types

import attrs
import pydantic
import torch
from torch.utils import _pytree

import pinproto

from .strategies import BASIC_KINDS, named, nested


@dataclasses.dataclass
class Record:
    items: list


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    items: list


@attrs.frozen
class Attrs:
    items: list


class Model(pydantic.BaseModel):
    items: list


class Holder:
    def __init__(self, items):
        self.items, self.name = items, "holder"


class Inherits(Holder, pinproto.Movable):
    pass


class OwnTo(Holder):
    def to(self, device, non_blocking=False):
        return pinproto.to(self, device, non_blocking=non_blocking)


class Split(Holder):
    pass


class Node(Holder):
    pass


class Items(dict):
    pass


class Rows(list):
    pass


class Labelled(torch.Tensor):
    pass


pinproto.register(Split, split=lambda s: {"items": s.items}, join=lambda _, p: Split(p["items"]))
_pytree.register_pytree_node(Node, lambda n: ([n.items], None), lambda xs, _: Node(*xs))


def with_extra(obj, extra):
    obj.extra = extra
    return obj


OTHER_KINDS = [
    *(collections.deque, collections.UserList, Record, Frozen, Attrs, Inherits, OwnTo, Split, Node),
    lambda xs: collections.OrderedDict(named(xs)),
    lambda xs: collections.defaultdict(list, named(xs)),
    lambda xs: collections.UserDict(named(xs)),
    lambda xs: collections.ChainMap(named(xs[:1]), named(xs[1:])),
    lambda xs: types.MappingProxyType(named(xs)),
    lambda xs: types.SimpleNamespace(**named(xs)),
    lambda xs: Model(items=xs),
    lambda xs: with_extra(Items(named(xs[1:])), xs[:1]),
    lambda xs: with_extra(Rows(xs[1:]), xs[:1]),
    lambda xs: with_extra(torch.ones(2).as_subclass(Labelled), xs),
    lambda xs: with_extra(torch.ones(2), xs),
    lambda xs: [frozenset(x for x in xs[:1] if isinstance(x, torch.Tensor)), *xs[1:]],
]


def batches_of_every_kind():
    return nested("cpu", BASIC_KINDS + OTHER_KINDS, 3, [0, 1, 3])
