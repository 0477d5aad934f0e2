"""Pads samples or batches to one shape, and finds the data in a padded batch again."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...fields import Pad
from .dense import Assembler, shape_of, vector
from .errors import Path, fix, where
from .ragged import Rows, aligned, as_tensors, empty_dtype, joined_at_once

# Up to this many bytes a sample, one indexed write for all beats one write for each.
_SHORT_BYTES = 1 << 13


class Padded(NamedTuple):
    values: Tensor
    lengths: Tensor | None
    mask: Tensor | None


def pad_samples(column: Sequence[Any], policy: Pad, assembler: Assembler, path: Path) -> Padded:
    types = set(map(type, column))
    if policy.dim in (None, 0):
        rows = (
            joined_at_once(column, types, Assembler(assembler.noun)) if _is_short(column) else None
        )
        if rows is not None:
            return _pad_rows(rows, policy, assembler, path)
    tensors = column if types == {Tensor} else as_tensors(column, policy, path, assembler.noun)
    if types <= {list, tuple} and not any(column):
        tensors = [tensor.to(empty_dtype(policy)) for tensor in tensors]
    tensors = aligned(tensors, policy.dim if isinstance(policy.dim, int) else 0, assembler, path)
    if policy.dim in (None, 0) and (rows := _short_rows(tensors)) is not None:
        return _pad_rows(rows, policy, assembler, path)
    shapes = list(map(shape_of, tensors))
    size = _padded_shape(tensors, shapes, policy, assembler, path)
    out = _allocate(tensors, (len(tensors), *size), policy, assembler, path)
    if out.requires_grad or any(tensor.requires_grad for tensor in tensors):
        # A write per sample would cost the backward pass a copy of the batch per sample.
        out = torch.stack([pad_to(tensor, size, policy.value, policy.side) for tensor in tensors])
    else:
        _write_each(out, tensors, policy)
    sizes = torch.tensor(shapes, device=out.device) if policy.lengths or policy.mask else None
    return Padded(out, _lengths(sizes, policy), _mask(sizes, size, policy))


def _is_short(column: Sequence[Any]) -> bool:
    return sum(getattr(value, "nbytes", 0) for value in column) <= _SHORT_BYTES * len(column)


def _short_rows(tensors: Sequence[Tensor]) -> Rows | None:
    first = tensors[0]
    counts = list(map(Tensor.numel, tensors))
    row = first.shape[1:].numel()
    if not row or type(first) is not Tensor:
        return None
    if sum(counts) * first.itemsize > _SHORT_BYTES * len(tensors):
        return None
    try:
        values = torch.cat(tensors)  # type: ignore[arg-type]
    except RuntimeError:  # another dimension varies
        return None
    return Rows(values, counts if row == 1 else [count // row for count in counts])


def _pad_rows(rows: Rows, policy: Pad, assembler: Assembler, path: Path) -> Padded:
    values, counts = rows
    width = _rounded(max(counts), policy.multiple)
    out = _allocate([values], (len(counts), width, *values.shape[1:]), policy, assembler, path)
    lengths = vector(counts).to(values.device)
    has_data = _has_data(lengths, width, policy.side)
    mask = has_data.view(*has_data.shape, *[1] * (values.dim() - 1))
    out.fill_(policy.value)
    if values.dim() == 1 and values.dtype in _SCATTERED:
        out.masked_scatter_(mask, values)
    else:
        target = out.view(len(counts) * width, *values.shape[1:])
        positions = has_data.view(-1).nonzero().view(-1)
        if values.dtype in _SCATTERED:
            target.index_copy_(0, positions, values)
        else:  # torch has few kernels for the other dtypes, but bytes are bytes
            as_bytes = _SAME_SIZE[values.itemsize]
            target.view(as_bytes).index_copy_(0, positions, values.view(as_bytes))
    if policy.mask is not None and policy.dim is None:
        has_data = mask.expand(out.shape).contiguous()
    return Padded(out, lengths, has_data)


_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SCATTERED = {*_SAME_SIZE.values(), torch.bool, torch.int8, torch.half, torch.bfloat16}
_SCATTERED |= {torch.float32, torch.float64, torch.complex64, torch.complex128}


def _has_data(lengths: Tensor, width: int, side: str) -> Tensor:
    """A row per sample. Copying windows of one ramp is faster than comparing each position."""
    ramp = torch.zeros(2 * width, dtype=torch.bool, device=lengths.device)
    ramp[slice(width) if side == "right" else slice(width, None)] = True
    windows = ramp.as_strided((width + 1, width), (1, 1))
    return windows.index_select(0, width - lengths if side == "right" else lengths)


def _rounded(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def named_dims(policy: Pad, rank: int, path: Path) -> list[int]:
    """The dimensions of a sample that `lengths` and `multiple` are about."""
    dims = policy.dim if isinstance(policy.dim, tuple) else (policy.dim or 0,)
    if not all(-rank <= dim < rank for dim in dims) or len({d % rank for d in dims}) < len(dims):
        raise ValueError(
            f"{where(path)} has {rank} dimensions in a sample, so Pad cannot pad dimension "
            f"{policy.dim or 0}. A field with one value per sample needs no policy."
        )
    return [dim % rank for dim in dims]


def _padded_shape(
    tensors: Sequence[Tensor], shapes: Sequence[Any], policy: Pad, assembler: Assembler, path: Path
) -> list[int]:
    if len(set(map(len, shapes))) > 1:
        advice = f"Pad needs one number of dimensions. {fix(path, 'PerSample()')}"
        raise assembler.ragged(tensors, path, advice)
    if len({tensor.device for tensor in tensors}) > 1:
        raise assembler.explained(RuntimeError(), tensors, path)
    named = named_dims(policy, len(shapes[0]), path)
    by_dim = list(zip(*shapes, strict=True))
    varying = [dim for dim, sizes in enumerate(by_dim) if len(set(sizes)) > 1]
    needs_names = policy.dim is not None or policy.multiple > 1
    needs_names |= policy.lengths is not None and policy.mask is None
    if needs_names and not set(varying) <= set(named):
        dims = tuple(varying) if len(varying) > 1 else varying[0]
        advice = f"Name every dimension that may vary. {fix(path, f'Pad(..., dim={dims})')}"
        raise assembler.ragged(tensors, path, advice)
    return [_rounded(max(s), policy.multiple if d in named else 1) for d, s in enumerate(by_dim)]


def check_value(policy: Pad, dtype: torch.dtype, path: Path) -> None:
    """torch would wrap -100 around to 156 for uint8, and cut 0.5 to 0 for an integer."""
    value = policy.value
    if dtype.is_floating_point or dtype.is_complex:
        fits = not torch.finfo(dtype).max < abs(value) < float("inf")
    elif dtype is torch.bool:
        fits = value in (0, 1)
    else:
        fits = torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max and value == int(value)
    if not fits:
        raise ValueError(
            f"{where(path)} is {dtype}, which cannot hold the padding {value!r}. Give the field "
            f"a wider dtype, or Pad another value."
        )


def _allocate(
    tensors: Sequence[Tensor], shape: tuple[int, ...], policy: Pad, assembler: Assembler, path: Path
) -> Tensor:
    check_value(policy, tensors[0].dtype, path)
    out = assembler.out(tensors, shape)
    return tensors[0].new_empty(shape) if out is None else out


def _write_each(out: Tensor, tensors: Sequence[Tensor], policy: Pad) -> None:
    """Each byte is written once: the data, then the margin along each dimension."""
    size, is_left = out.shape[1:], policy.side == "left"
    for target, tensor in zip(out.unbind(), tensors, strict=True):
        for dim, length in enumerate(tensor.shape):
            if margin := size[dim] - length:
                pieces = target.split_with_sizes(
                    (margin, length) if is_left else (length, margin), dim
                )
                target, padding = reversed(pieces) if is_left else pieces
                padding.fill_(policy.value)
        target.copy_(tensor)


def pad_to(tensor: Tensor, size: Sequence[int], value: float, side: str) -> Tensor:
    """Pad the last `len(size)` dimensions."""
    margins: list[int] = []
    for have, want in zip(reversed(tensor.shape), reversed(size), strict=False):
        margins += (want - have, 0) if side == "left" else (0, want - have)
    return torch.constant_pad_nd(tensor, margins, value) if any(margins) else tensor


def _lengths(sizes: Tensor | None, policy: Pad) -> Tensor | None:
    if sizes is None:
        return None
    return sizes[:, list(policy.dim) if isinstance(policy.dim, tuple) else policy.dim or 0].clone()


def _masked_dims(policy: Pad, rank: int) -> list[int]:
    return list(range(rank)) if policy.dim is None else sorted(named_dims(policy, rank, ()))


def _mask(sizes: Tensor | None, size: Sequence[int], policy: Pad) -> Tensor | None:
    if sizes is None or policy.mask is None:
        return None
    dims = _masked_dims(policy, len(size))
    factors = [
        _has_data(sizes[:, dim], size[dim], policy.side).view(
            len(sizes), *[size[dim] if other == dim else 1 for other in dims]
        )
        for dim in dims
    ]
    return reduce(torch.logical_and, factors)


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
    dims = _masked_dims(policy, len(size))[: mask.dim() - 1]
    if not dims or list(mask.shape[1:]) != [size[dim] for dim in dims]:
        raise ValueError(
            f"the mask {policy.mask!r} has shape {tuple(mask.shape)}, which does not fit "
            f"{where(path)}, of shape {(len(mask), *size)}"
        )
    mask = mask.bool()
    axes = range(1, mask.dim())
    others = [[other for other in axes if other != axis] for axis in axes]
    sizes = torch.stack([(mask.any(rest) if rest else mask).sum(1) for rest in others], 1)
    expected = _mask(sizes, mask.shape[1:], Pad(side=policy.side, mask="mask"))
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
