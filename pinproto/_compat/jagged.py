"""The parts of a jagged nested tensor."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

JAGGED_CLASS = "torch.nested._internal.nested_tensor.NestedTensor"


def jagged_values(jagged: Any) -> Tensor:
    """The values, without the dispatch that `values()` needs only for gradients."""
    values: Tensor = jagged.values() if jagged.requires_grad else jagged._values.detach()
    return values


def jagged_like(source: Any, values: Tensor, offsets: Tensor, lengths: Tensor | None) -> Tensor:
    """A jagged tensor on new parts, whose ragged size still equals that of `source`."""
    from torch.nested._internal import nested_tensor

    internals: Any = nested_tensor
    old, new = (source.offsets(), offsets) if lengths is None else (source.lengths(), lengths)
    internals._tensor_symint_registry[new] = internals.get_tensor_symint(old)
    dim = source._ragged_idx
    if values.requires_grad:
        bounds = noted_bounds(source)
        return torch.nested.nested_tensor_from_jagged(values, offsets, lengths, dim, *bounds)
    cache = dict(source._metadata_cache)
    jagged: Tensor = type(source)(
        values, offsets, lengths=lengths, _ragged_idx=dim, _metadata_cache=cache
    )
    return jagged


def noted_bounds(jagged: Any) -> tuple[int | None, int | None]:
    """The least and the greatest length, if known. Padding and attention trust them."""
    return jagged._maybe_min_seqlen, jagged._maybe_max_seqlen
