"""`JaggedTensor`, `KeyedJaggedTensor` and `KeyedTensor`."""

from __future__ import annotations

import dataclasses
from typing import Any

from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor, KeyedTensor

from .._tree.attributes import by_attributes
from .._tree.methods import Operation
from .._tree.rule import Rule

# The strides are a tensor that must stay on the host. The rest are long lists, not worth a look.
_STAY = frozenset(
    {"_stride_per_key_per_rank", "_jt_dict", "_keys", "_index_per_key", "_stride_per_key"}
    | {"_length_per_key", "_offset_per_key", "_lengths_offset_per_key"}
)


def find(cls: type, base: type, operation: Operation) -> Rule | None:
    if base not in (JaggedTensor, KeyedJaggedTensor, KeyedTensor):
        return None
    # What `to_dict()` cached has offsets of its own, which a stream must know about.
    stay = _STAY - {"_jt_dict"} if operation == "record_stream" else _STAY
    rule = by_attributes(cls, "TorchRec adapter", stay=stay)

    def join_without_cache(obj: Any, parts: dict[Any, Any]) -> Any:
        new = rule.join(obj, parts)
        new._jt_dict = None  # it holds views of the old tensors
        return new

    return dataclasses.replace(rule, join=join_without_cache) if base is KeyedJaggedTensor else rule
