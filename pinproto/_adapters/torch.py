"""torch's own types, such as `PackedSequence`, jagged nested tensors and `DTensor`."""

from __future__ import annotations

from typing import Any

from torch.nn.utils.rnn import PackedSequence

from .. import register
from .._compat.distributed import with_local_shard
from .._compat.jagged import JAGGED_CLASS, jagged_like, jagged_values
from ..extend import (
    DATA,
    Inner,
    Layout,
    added_attributes,
    attributes,
    keep_attributes,
    set_attributes,
)
from . import distributions, flex_attention

_PACKED = [Inner(name, f".{name}") for name in ("data", "sorted_indices", "unsorted_indices")]
_SIZES = Inner("batch_sizes", ".batch_sizes")
_JAGGED = _VALUES, _OFFSETS, _LENGTHS = [
    Inner(name, f".{name}()") for name in ("values", "offsets", "lengths")
]
_LOCAL = Inner("local", ".to_local()")


def register_types() -> None:
    distributions.register_types()
    flex_attention.register_types()
    register(PackedSequence, split=_split_packed, join=_join_packed)
    # By name, because importing either module takes a good part of a second.
    register(JAGGED_CLASS, split=_split_jagged, join=_join_jagged)
    register("torch.distributed.tensor.DTensor", split=_split_distributed, join=_join_distributed)


def _split_packed(obj: PackedSequence) -> dict[Any, Any]:
    parts: dict[Any, Any] = {key: getattr(obj, key.name) for key in _PACKED}
    parts[_SIZES] = Layout(obj.batch_sizes)  # they stay on the host
    return parts | attributes(obj)


def _join_packed(obj: PackedSequence, parts: dict[Any, Any]) -> PackedSequence:
    data, *indices = map(parts.pop, _PACKED)
    new = tuple.__new__(type(obj), (data, parts.pop(_SIZES).value, *indices))
    return set_attributes(new, parts) if parts else new


def _split_jagged(obj: Any) -> dict[Any, Any]:
    pieces = {_VALUES: jagged_values(obj), _OFFSETS: obj.offsets(), _LENGTHS: obj.lengths()}
    return pieces | added_attributes(obj)


def _join_jagged(obj: Any, parts: dict[Any, Any]) -> Any:
    return keep_attributes(obj, jagged_like(obj, *map(parts.pop, _JAGGED)), parts)


def _split_distributed(obj: Any) -> dict[Any, Any]:
    # Only its own `to` keeps a DTensor in the autograd graph.
    data = {DATA: obj} if obj.requires_grad else {_LOCAL: obj.to_local()}
    return data | added_attributes(obj)


def _join_distributed(obj: Any, parts: dict[Any, Any]) -> Any:
    if DATA in parts:
        data = parts.pop(DATA)
        return keep_attributes(obj, obj.clone() if data is obj else data, parts)
    return keep_attributes(obj, with_local_shard(obj, parts.pop(_LOCAL)), parts)
