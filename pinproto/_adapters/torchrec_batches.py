"""Batches of TorchRec's types. A sample is a batch of one, since they have no other form.

TorchRec's own `split` and `concat` work on keys, not on samples.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor, KeyedTensor

from .. import register
from ..extend import attributes, copy_with


def register_hooks() -> None:
    for cls in JaggedTensor, KeyedJaggedTensor, KeyedTensor:
        register(cls, collate=_collate, select=_select, concat=_concat, size=_size)


def _size(batch: Any) -> int:
    if isinstance(batch, KeyedTensor):
        return batch.values().shape[1 - batch.key_dim()]  # type: ignore[no-any-return]
    if isinstance(batch, KeyedJaggedTensor) and batch.variable_stride_per_key():
        raise TypeError(
            "this KeyedJaggedTensor has a batch size for each key, so it has no samples to take "
            "apart or join. Give the field PerSample() or Shared()."
        )
    return _lengths(batch).shape[1]


def _lengths(batch: Any) -> Tensor:
    """A row for each key, and a column for each sample."""
    lengths: Tensor = batch.lengths()
    if isinstance(batch, KeyedJaggedTensor):
        return lengths.view(len(batch.keys()), batch.stride())
    return lengths.view(1, len(lengths))


def _collate(samples: list[Any]) -> Any:
    for position, sample in enumerate(samples):
        if (size := _size(sample)) != 1:
            raise ValueError(
                f"sample {position} is a batch of {size}. Join batches with pinproto.concat, or "
                f"give the field PerSample()."
            )
    return _concat(samples)


def _select(batch: Any, index: int | list[int]) -> Any:
    positions = [index] if isinstance(index, int) else index
    picked = torch.tensor(positions, dtype=torch.int64, device=batch.values().device)
    if isinstance(batch, KeyedTensor):
        values = batch.values().index_select(1 - batch.key_dim(), picked)
        return copy_with(batch, {"_values": values})
    lengths = _lengths(batch)
    starts = batch.offsets()[:-1].view(lengths.shape)
    return _gathered(
        batch, batch.values(), batch.weights_or_none(), starts[:, picked], lengths[:, picked]
    )


def _concat(batches: list[Any]) -> Any:
    first = batches[0]
    for position, batch in enumerate(batches):
        if _layout(batch) != _layout(first):
            raise ValueError(f"number {position} has {_layout(batch)}, but 0 has {_layout(first)}")
    if isinstance(first, KeyedTensor):
        values = torch.cat([batch.values() for batch in batches], 1 - first.key_dim())
        return copy_with(first, {"_values": values})
    lengths, starts, base = list(map(_lengths, batches)), [], 0
    for batch, counts in zip(batches, lengths, strict=True):
        starts.append(batch.offsets()[:-1].view(counts.shape).long() + base)
        base += len(batch.values())
    values = torch.cat([batch.values() for batch in batches])
    is_weighted = first.weights_or_none() is not None
    weights = torch.cat([batch.weights() for batch in batches]) if is_weighted else None
    return _gathered(first, values, weights, torch.cat(starts, 1), torch.cat(lengths, 1))


def _layout(batch: Any) -> str:
    """What must be the same in batches that join."""
    keys = "" if isinstance(batch, JaggedTensor) else f" for the keys {list(batch.keys())}"
    if isinstance(batch, KeyedTensor):
        return f"{batch.values().dtype} of widths {batch.length_per_key()}{keys}"
    weights = "without" if batch.weights_or_none() is None else "with"
    return f"{batch.values().dtype} {weights} weights{keys}"


def _gathered(
    like: Any, values: Tensor, weights: Tensor | None, starts: Tensor, lengths: Tensor
) -> Any:
    """One like `like`, from the runs of `values` that `starts` and `lengths` mark, key by key."""
    stride, lengths = lengths.shape[1], lengths.flatten()
    counts = lengths.long()
    shifts = (starts.flatten() - (counts.cumsum(0) - counts)).repeat_interleave(counts)
    rows = shifts + torch.arange(len(shifts), device=shifts.device)
    parts = values[rows], None if weights is None else weights[rows], lengths
    new: Any = JaggedTensor(*parts)
    if isinstance(like, KeyedJaggedTensor):
        new = KeyedJaggedTensor(list(like.keys()), *parts, stride=stride)
    return copy_with(like, attributes(new))
