"""`JaggedTensor`, `KeyedJaggedTensor` and `KeyedTensor`."""

from __future__ import annotations

from typing import Any

from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor, KeyedTensor

from .. import register
from ..extend import Layout, RecordOnly, copy_with
from ..fields import KeepDtype
from . import torchrec_batches

# The strides are a tensor that must stay on the host. The rest are long lists, not worth a look.
_STAY = frozenset(
    {"_stride_per_key_per_rank", "_jt_dict", "_keys", "_index_per_key", "_stride_per_key"}
    | {"_length_per_key", "_offset_per_key", "_lengths_offset_per_key"}
)


def register_types() -> None:
    torchrec_batches.register_hooks()
    register(JaggedTensor, split=_split, join=copy_with)
    register(KeyedTensor, split=_split, join=copy_with)
    # Its values are ids, even when they are floats. Its own `to` casts the weights only.
    register(
        KeyedJaggedTensor, split=_split_keyed, join=_join_keyed, fields={"_values": KeepDtype()}
    )


def _split(obj: Any) -> dict[Any, Any]:
    return {name: value for name, value in vars(obj).items() if name not in _STAY}


def _split_keyed(obj: Any) -> dict[Any, Any]:
    parts = _split(obj)
    if obj._length_per_key is not None:
        parts["_length_per_key"] = Layout(obj._length_per_key)
    if obj._jt_dict:  # what `to_dict()` cached has offsets of its own
        parts["_jt_dict"] = RecordOnly(obj._jt_dict)
    return parts


def _join_keyed(obj: Any, parts: dict[Any, Any]) -> Any:
    parts["_length_per_key"] = obj._length_per_key
    parts["_jt_dict"] = None  # it holds views of the old tensors
    return copy_with(obj, parts)
