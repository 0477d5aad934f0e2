"""Nested batches of tensors with every kind of dtype and stride. They shrink."""

import collections
import dataclasses
import types

import attrs
import pydantic
import torch
from hypothesis import strategies as st
from torch.utils import _pytree

import pinproto

Pair = collections.namedtuple("Pair", "left right")
DTYPES = [torch.float] * 4 + [torch.int64] * 2
DTYPES += [torch.bool, torch.uint8, torch.uint16, torch.half, torch.bfloat16, torch.double]
DTYPES += [torch.cfloat, torch.float8_e4m3fn]
SHAPES = [st.lists(st.sampled_from([1, 2, 3, 5, 0]), max_size=4)] * 9
SHAPES += [st.tuples(st.sampled_from([40, 300]), st.sampled_from([90, 400]))]
VIEWS = [
    lambda t: t.permute(list(reversed(range(t.dim())))),
    lambda t: t.movedim(0, -1) if t.dim() else t,
    lambda t: t[..., 1::2] if t.dim() else t,
    lambda t: t[:1] if t.dim() else t,
    lambda t: t.expand([4 if size == 1 else size for size in t.shape]),
    lambda t: t.conj(),
]


@st.composite
def tensors(draw, device):
    shape = draw(draw(st.sampled_from(SHAPES)))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**32 - 1)))
    tensor = (torch.rand(shape, generator=generator) * 9).to(draw(st.sampled_from(DTYPES)))
    tensor = (tensor * (1 + 2j) if tensor.is_complex() else tensor).to(device)
    for view in draw(st.lists(st.sampled_from(VIEWS), max_size=2)):
        tensor = view(tensor)
    return tensor


def named(items):
    return {f"k{i}": item for i, item in enumerate(items)}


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


BASIC_KINDS = [list, tuple, named, lambda xs: Pair(xs[:1], xs[1:])]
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


def _nested(device, kinds, depth, widths):
    leaves = st.sampled_from([tensors(device)] * 9 + [st.sampled_from([1, None])]).flatmap(
        lambda strategy: strategy
    )
    inner = leaves if depth == 1 else leaves | _nested(device, kinds, depth - 1, widths)
    items = st.sampled_from(widths).flatmap(lambda n: st.lists(inner, min_size=n, max_size=n + 1))
    return st.builds(lambda kind, xs: kind(xs), st.sampled_from(kinds), items)


def batches(device):
    """Of the containers that torch's pytree knows, and often wide enough to be coalesced."""
    return _nested(device, BASIC_KINDS, 2, [0, 2, 5, 9])


def batches_of_every_kind():
    return _nested("cpu", BASIC_KINDS + OTHER_KINDS, 3, [0, 1, 3])
