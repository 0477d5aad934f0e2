"""torch's collate table, which is only ever read, and the making of jagged tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import private

_STOCK = "torch.utils.data._utils.collate"
COLLATE_TABLE: dict[Any, Callable[..., Any]] = private(f"{_STOCK}:default_collate_fn_map", {})
_STOCK_KEYS = ("Tensor", "ndarray", "float", "int", "str", "bytes")
_STOCK_TABLE = {
    key: function
    for key, function in COLLATE_TABLE.items()
    if getattr(function, "__module__", None) == _STOCK
    and (isinstance(key, tuple) or key.__name__ in _STOCK_KEYS)
}

# A tensor's first dimension, or 0 if it has none. `len` adds a call in Python to each tensor.
length_of: Callable[[Tensor], int] = getattr(Tensor.__base__, "__len__", None) or (
    lambda tensor: len(tensor) if tensor.dim() else 0
)


def table_is_edited() -> bool:
    return COLLATE_TABLE != _STOCK_TABLE


def added_table_entry(cls: type) -> Callable[..., Any] | None:
    """The function that `default_collate` would call for `cls`, unless it is torch's own."""
    key = cls if cls in COLLATE_TABLE else next((k for k in COLLATE_TABLE if issubclass(cls, k)), 0)
    function = COLLATE_TABLE.get(key)
    return None if function is _STOCK_TABLE.get(key) else function


def ragged_dim(jagged: Any) -> int:
    """The dimension of a sample, and of `values()`, that varies."""
    return int(jagged._ragged_idx) - 1


def make_jagged(values: Tensor, offsets: Tensor, lengths: Sequence[int], dim: int = 0) -> Tensor:
    """With the bounds of `lengths` noted, so that attention need not wait for the GPU for them."""
    from torch.nested._internal.nested_tensor import NestedTensor

    least, most = (min(lengths), max(lengths)) if lengths else (0, 0)
    if values.requires_grad:
        return torch.nested.nested_tensor_from_jagged(values, offsets, None, dim + 1, least, most)
    # The public function takes several times as long, for the sake of gradients.
    bounds = {"min_seqlen": torch.empty(least, 0), "max_seqlen": torch.empty(most, 0)}
    make: Callable[..., Tensor] = NestedTensor
    return make(values, offsets, _ragged_idx=dim + 1, _metadata_cache=bounds)
