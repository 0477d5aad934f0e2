"""Where each sample lies in a flat or jagged field of a batch."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat.batching import ragged_dim
from ..._compat.jagged import jagged_values
from ...fields import Flat
from .dense import vector
from .divisions import Division, Group, take
from .errors import Path, brief, fix, unfit, where
from .values import is_array


class Spans(NamedTuple):
    """Sample `i` is `lengths[i]` rows of `values` along `dim`, from `starts[i]`."""

    values: Any
    dim: int
    starts: Sequence[int]
    lengths: list[int]
    has_holes: bool = False

    def divide(self, division: Division) -> Sequence[Any]:
        groups = division.groups
        if isinstance(self.values, Tensor) and len(groups) > 1 and not self.has_holes:
            # The groups are runs that cover the batch. One split has one backward step.
            sizes = self.lengths
            if not division.gives_samples:
                sizes = [sum(take(self.lengths, group)) for group in groups]
            return self.values.split_with_sizes(sizes, self.dim)
        return [self.rows(group) for group in groups]

    def rows(self, group: Group) -> Any:
        """The rows of these samples, one after another."""
        values, dim = self.values, self.dim
        starts, lengths = take(self.starts, group), take(self.lengths, group)
        if isinstance(group, range) and (len(group) < 2 or not self.has_holes):
            run = slice(start := starts[0] if starts else 0, start + sum(lengths))
            return values[run] if dim == 0 else values[(slice(None),) * dim + (run,)]
        if isinstance(values, list | tuple):
            pieces = (values[a : a + n] for a, n in zip(starts, lengths, strict=True))
            return type(values)(chain.from_iterable(pieces))
        counts, total = vector(lengths), sum(lengths)
        shifts = vector(starts) - (counts.cumsum(0) - counts)
        index = shifts.repeat_interleave(counts) + torch.arange(total, device="cpu")
        if is_array(values):
            return values.take(index.numpy(), dim)
        return values[(slice(None),) * dim + (index.to(values.device),)]


def is_jagged(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.jagged


def jagged_spans(jagged: Any) -> Spans:
    bounds, lengths = jagged.offsets().tolist(), jagged.lengths()
    values, dim = jagged_values(jagged), ragged_dim(jagged)
    if lengths is not None:
        return Spans(values, dim, bounds, lengths.tolist(), has_holes=True)
    has_margins = bounds[0] != 0 or bounds[-1] != values.shape[dim]
    return Spans(values, dim, bounds, [b - a for a, b in pairwise(bounds)], has_margins)


def flat_dim(value: Any, policy: Flat, path: Path) -> tuple[int, int]:
    """The dimension, and the number of rows along it."""
    if is_jagged(value) or not (isinstance(value, Tensor | list | tuple) or is_array(value)):
        raise unfit(path, policy, value)
    shape = (len(value),) if isinstance(value, list | tuple) else tuple(value.shape)
    if not -len(shape) <= policy.dim < len(shape):
        raise ValueError(f"{where(path)} has shape {shape}, so Flat cannot use dim {policy.dim}")
    return policy.dim % len(shape), shape[policy.dim]


def flat_spans(value: Any, policy: Flat, offsets: Any, owner: Any, path: Path) -> Spans:
    """`offsets` is the sibling that the policy names, and `owner` is what `counts` is passed."""
    dim, total = flat_dim(value, policy, path)
    if offsets is not None:
        source = repr(policy.offsets)
        if not isinstance(offsets, Tensor):
            raise TypeError(f"the offsets of {where(path)} must be a tensor, not {brief(offsets)}")
        bounds = _integers(offsets, source, path)
        if not bounds or bounds[0] != 0:
            raise ValueError(f"{source} must start at 0, as the offsets of {where(path)}")
        lengths = [b - a for a, b in pairwise(bounds)]
    elif policy.counts is not None:
        source = "counts(batch)"
        try:
            counts = policy.counts(owner)
        except Exception as error:
            error.add_note(f"in the counts of {where(path)}")
            raise
        lengths = _integers(counts, source, path)
        bounds = [0, *accumulate(lengths)]
    elif policy.offsets is not None:
        raise ValueError(f"{where(path)} has no sibling {policy.offsets!r} with its offsets")
    else:
        raise ValueError(
            f"{where(path)} is flat, and nothing says which rows are whose. "
            f"{fix(path, 'Flat(offsets=...)', 'Flat(counts=...)')}"
        )
    if bounds[-1] != total or min(lengths, default=0) < 0:
        raise ValueError(
            f"{where(path)} has {total} rows, but {source} gives its samples {brief(lengths)}, "
            f"which is {bounds[-1]} in all"
        )
    return Spans(value, dim, bounds, lengths)


def _integers(values: Any, source: str, path: Path) -> list[int]:
    numbers = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(numbers, Sequence):
        if not set(map(type, numbers)) <= {int}:
            numbers = [n.tolist() if hasattr(n, "tolist") else n for n in numbers]
        if set(map(type, numbers)) <= {int}:
            return list(numbers)
    raise TypeError(f"for {where(path)}, {source} must be a row of integers, not {brief(values)}")
