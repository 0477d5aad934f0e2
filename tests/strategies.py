"""Nested batches of tensors with every kind of dtype and stride. They shrink."""

import collections

import torch
from hypothesis import strategies as st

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


BASIC_KINDS = [list, tuple, named, lambda xs: Pair(xs[:1], xs[1:])]


def nested(device, kinds, depth, widths):
    leaves = st.sampled_from([tensors(device)] * 9 + [st.sampled_from([1, None])]).flatmap(
        lambda strategy: strategy
    )
    inner = leaves if depth == 1 else leaves | nested(device, kinds, depth - 1, widths)
    items = st.sampled_from(widths).flatmap(lambda n: st.lists(inner, min_size=n, max_size=n + 1))
    return st.builds(lambda kind, xs: kind(xs), st.sampled_from(kinds), items)


def batches(device):
    """Of the containers that torch's pytree knows, and often wide enough to be coalesced."""
    return nested(device, BASIC_KINDS, 2, [0, 2, 5, 9])
