"""Building blocks for the `split` and `join` of `pinproto.register`.

pinproto's own adapters are written with these.

>>> import torch, pinproto
>>> class Ragged:
...     def __init__(self, values, offsets):
...         self.values, self.offsets = values, offsets
>>> _ = pinproto.register(Ragged, split=lambda obj: {"values": obj.values}, join=copy_with)
>>> moved = pinproto.to(Ragged(torch.rand(3), torch.tensor([0, 3])), "meta")
>>> moved.values.device.type, moved.offsets.device.type
('meta', 'cpu')
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

from ._tree.attributes import state_of, unshared
from ._tree.handlers import DATA, Inner, Layout, RecordOnly
from ._tree.registration import Collate, Concat, Join, Select, Size, Split, unbatchable
from ._tree.tensors import added_attributes, keep_attributes, plain_data, with_class_of

__all__ = [
    "DATA",
    "Collate",
    "Concat",
    "Inner",
    "Join",
    "Layout",
    "RecordOnly",
    "Select",
    "Size",
    "Split",
    "added_attributes",
    "attributes",
    "copy_with",
    "keep_attributes",
    "plain_data",
    "set_attributes",
    "unbatchable",
    "unshared",
    "with_class_of",
]

T = TypeVar("T")


def attributes(obj: object) -> dict[str, Any]:
    """A new dict of what is in the `__dict__` and slots of `obj`. No property runs.

    Examples:
        >>> from types import SimpleNamespace
        >>> attributes(SimpleNamespace(rate=8))
        {'rate': 8}
    """
    return state_of(type(obj)).read(obj)


def set_attributes(obj: T, values: Mapping[str, Any]) -> T:
    """Set `values` on `obj`, frozen or not, without running its `__setattr__`. Returns `obj`.

    Examples:
        >>> from types import SimpleNamespace
        >>> set_attributes(SimpleNamespace(rate=8), {"rate": 16})
        namespace(rate=16)
    """
    state_of(type(obj)).write(obj, {**values})
    return obj


def copy_with(obj: T, values: Mapping[str, Any]) -> T:
    """A shallow copy of `obj` with these attributes replaced. Its constructor does not run.

    Examples:
        >>> from types import SimpleNamespace
        >>> clip = SimpleNamespace(name="a", rate=8)
        >>> copy_with(clip, {"rate": 16}), clip.rate
        (namespace(name='a', rate=16), 8)
    """
    state = state_of(type(obj))
    new: T = state.write(state.blank(obj), {**state.read(obj), **values})
    return new
