"""`PackedSequence`, jagged nested tensors and `DTensor`."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch.nn.utils.rnn import PackedSequence

from .._compat.jagged import jagged_like, jagged_values
from .._tree.methods import Operation
from .._tree.rule import DATA, Container, Inner, Rule
from .._tree.structures import with_attributes
from .._tree.tensors import keep_attributes

_PACKED = [Inner(name, f".{name}") for name in ("data", "sorted_indices", "unsorted_indices")]
_JAGGED = [Inner(name, f".{name}()") for name in ("values", "offsets", "lengths")]
_LOCAL = Inner("local", ".to_local()")


def find(cls: type, base: type, operation: Operation) -> Rule | None:
    if base is PackedSequence:
        return with_attributes(
            cls, Container("PackedSequence adapter", _split_packed, _join_packed)
        )
    # By name, because importing either module takes a good part of a second.
    if base.__name__ == "NestedTensor":
        return Container("jagged tensor adapter", _split_jagged, _join_jagged, is_tensor=True)
    if base.__name__ == "DTensor" and operation == "to":
        return Container("DTensor adapter", _split_distributed, _join_distributed, is_tensor=True)
    return None


def _split_packed(obj: PackedSequence) -> dict[Any, Any]:
    return {key: getattr(obj, key.name) for key in _PACKED}


def _join_packed(obj: PackedSequence, parts: dict[Any, Any]) -> PackedSequence:
    data, *indices = parts.values()
    return tuple.__new__(type(obj), (data, obj.batch_sizes, *indices))  # sizes stay on the host


def _split_jagged(obj: Any) -> dict[Any, Any]:
    return dict(zip(_JAGGED, (jagged_values(obj), obj.offsets(), obj.lengths()), strict=True))


def _join_jagged(obj: Any, parts: dict[Any, Any]) -> Any:
    return keep_attributes(obj, jagged_like(obj, *parts.values()))


def _split_distributed(obj: Any) -> dict[Any, Any]:
    # Only its own `to` keeps a DTensor in the autograd graph.
    return {DATA: obj} if obj.requires_grad else {_LOCAL: obj.to_local()}


def _join_distributed(obj: Any, parts: dict[Any, Any]) -> Any:
    if DATA in parts:
        return keep_attributes(obj, parts[DATA])
    # `from_local` would move the data back to the mesh's device type.
    local, spec = parts[_LOCAL], obj._spec
    if local.dtype != obj.dtype:
        spec = dataclasses.replace(spec, tensor_meta=spec.tensor_meta._replace(dtype=local.dtype))
    return keep_attributes(obj, type(obj)(local, spec, requires_grad=False))
