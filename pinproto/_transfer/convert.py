"""What a move may change besides the device: dtype and memory format."""

from __future__ import annotations

from collections.abc import Set as AbstractSet
from typing import NamedTuple

import torch
from torch import Tensor

from .single import Blame, cast_for

_RANKS = {torch.channels_last: 4, torch.channels_last_3d: 5}


class Cast(NamedTuple):
    """The dtype for a list's floating-point tensors, except those at the positions `exempt`."""

    dtype: torch.dtype | None = None
    exempt: AbstractSet[int] = frozenset()

    def at(self, index: int, tensor: Tensor) -> torch.dtype | None:
        return None if index in self.exempt else cast_for(tensor, self.dtype)


NO_CAST = Cast()


def fits(tensor: Tensor, memory_format: torch.memory_format) -> bool:
    return (
        memory_format != torch.preserve_format
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and _RANKS.get(memory_format, tensor.dim()) == tensor.dim()
    )


def reformat(
    tensors: list[Tensor], memory_format: torch.memory_format, blame: Blame, sources: list[Tensor]
) -> list[Tensor]:
    """Lay out the tensors that the format fits. One that is repeated stays one object."""
    done: dict[int, Tensor] = {}
    for tensor, source in zip(tensors, sources, strict=True):
        if id(tensor) not in done and fits(tensor, memory_format):
            try:
                # `to` alone overlooks gaps, and `contiguous` alone a dimension of size 1.
                dense = tensor.contiguous(memory_format=memory_format)
                done[id(tensor)] = dense.to(memory_format=memory_format)
            except Exception as error:
                blame(error, source)
                raise
    return [done.get(id(tensor), tensor) for tensor in tensors]
