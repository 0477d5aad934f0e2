"""Runs a collate function so that what it stacks lands in slots, where that can be arranged."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from .._compat.loading import collate_with, stock_stack
from .._compat.tensors import is_wrapper_subclass
from .._ops.batching.collate import Collator, collate
from .writer import Writer


def collating_into(writer: Writer, collate_fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A function with the results of `collate_fn`, for the worker that owns `writer`."""
    if collate_fn is collate:
        collate_fn = Collator()
    elif type(collate_fn) is partial and collate_fn.func is collate and not collate_fn.args:
        collate_fn = Collator(**collate_fn.keywords)
    if type(collate_fn) is Collator:
        return collate_fn.with_allocator(writer.empty)
    return _DefaultCollate(writer) if collate_fn is default_collate else collate_fn


class _DefaultCollate:
    """In a worker, torch's own would make a new shared file for every tensor."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    def __call__(self, samples: Any) -> Any:
        return collate_with(samples, self._stack)

    def _stack(self, batch: Sequence[Tensor], *, collate_fn_map: Any = None) -> Any:
        first = batch[0]
        if (
            first.is_nested
            or first.layout is not torch.strided
            or not first.is_cpu
            or first.is_quantized
            or is_wrapper_subclass(type(first))
        ):
            return stock_stack(batch)
        out = self._writer.empty((len(batch), *first.shape), first.dtype)
        return torch.stack(tuple(batch), out=out)
