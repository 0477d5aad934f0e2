"""Finds the data in a padded batch again."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ...fields import Pad
from .errors import Path, where
from .padding import Padded, mask_of, masked_dims, named_dims


def trimmed(padded: Padded, policy: Pad, path: Path) -> list[Tensor]:
    """Each sample, as a view without its padding."""
    values, lengths, mask = padded
    size = values.shape[1:]
    extents: dict[int, list[int]] = {}
    if mask is not None:
        extents = _extents(mask, size, policy, path)
    if lengths is not None:
        dims = named_dims(policy, len(size), path)
        if lengths.numel() != len(values) * len(dims) or lengths.is_floating_point():
            raise ValueError(f"{policy.lengths!r} does not hold the lengths of {where(path)}")
        extents.update(zip(dims, lengths.reshape(len(values), len(dims)).T.tolist(), strict=True))
    samples = list(values.unbind())
    for dim, counts in extents.items():
        if not all(0 <= count <= size[dim] for count in counts):
            raise ValueError(
                f"{policy.lengths!r} has lengths from {min(counts)} to {max(counts)}, but "
                f"{where(path)} is padded to {size[dim]}"
            )
        starts = [size[dim] - n for n in counts] if policy.side == "left" else [0] * len(counts)
        samples = [s.narrow(dim, a, n) for s, a, n in zip(samples, starts, counts, strict=True)]
    return samples


def _extents(mask: Tensor, size: Sequence[int], policy: Pad, path: Path) -> dict[int, list[int]]:
    """How far the data reaches in each dimension that `mask` covers."""
    # A mask that was made elsewhere often covers only the leading dimensions.
    dims = masked_dims(policy, len(size))[: mask.dim() - 1]
    if not dims or list(mask.shape[1:]) != [size[dim] for dim in dims]:
        raise ValueError(
            f"the mask {policy.mask!r} has shape {tuple(mask.shape)}, which does not fit "
            f"{where(path)}, of shape {(len(mask), *size)}"
        )
    mask = mask.bool()
    axes = range(1, mask.dim())
    others = [[other for other in axes if other != axis] for axis in axes]
    sizes = torch.stack([(mask.any(rest) if rest else mask).sum(1) for rest in others], 1)
    expected = mask_of(sizes, mask.shape[1:], Pad(side=policy.side, mask="mask"))
    if expected is None or not torch.equal(expected, mask):
        raise ValueError(
            f"the mask {policy.mask!r} does not mark padding on the {policy.side} of "
            f"{where(path)}, so trimming would lose data. Check Pad's side."
        )
    extents = dict(zip(dims, sizes.T.tolist(), strict=True))
    if policy.dim is None:  # an empty sample's mask says nothing of its other dimensions
        for dim in dims[1:]:
            extents[dim] = [count or size[dim] for count in extents[dim]]
    return extents
