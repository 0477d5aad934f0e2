"""Pads samples or batches to one shape."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...fields import Pad
from .dense import Assembler, check_dense, shape_of, vector
from .errors import Path, fix, where
from .ragged import Rows, aligned, as_tensors, empty_dtype, joined_at_once, lengths_along

_SHORT_BYTES = 1 << 11  # samples up to this size are padded by a masked write
_UNMAPPED_BYTES = 32 << 20  # from this size, glibc gives pages that have never been touched
_FEW = 128  # up to this many rows, a mask is made sooner from bytes than by torch
# The dtypes that torch has that write for.
_SCATTERED = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_SCATTERED |= {torch.half, torch.bfloat16, torch.float32, torch.float64}


class Padded(NamedTuple):
    values: Tensor
    lengths: Tensor | None
    mask: Tensor | None


def pad_samples(column: Sequence[Any], policy: Pad, assembler: Assembler, path: Path) -> Padded:
    types, is_first_dim = set(map(type, column)), policy.dim in (None, 0)
    tensors = column
    if types != {Tensor}:
        if is_first_dim and _is_short(column):
            rows = joined_at_once(column, types, Assembler(assembler.noun))
            if rows is not None and rows.values.dim() == 1 and rows.values.dtype in _SCATTERED:
                return _scattered(rows, policy, assembler, path)
        tensors = as_tensors(column, policy, path, assembler.noun)
        if types <= {list, tuple} and not any(column):
            tensors = [tensor.to(empty_dtype(policy)) for tensor in tensors]
    check_dense(tensors[0], path)
    if is_first_dim and (padded := _pad_first_dim(tensors, policy, assembler, path)) is not None:
        return padded
    tensors = aligned(tensors, policy.dim if isinstance(policy.dim, int) else 0, assembler, path)
    shapes = list(map(shape_of, tensors))
    size = _padded_shape(tensors, shapes, policy, assembler, path)
    if any(tensor.requires_grad for tensor in tensors):
        check_value(policy, tensors[0].dtype, path)
        # A write per sample would cost the backward pass a copy of the batch per sample.
        out = torch.stack([pad_to(tensor, size, policy.value, policy.side) for tensor in tensors])
    else:
        out = _allocate(tensors, (len(tensors), *size), policy, assembler, path)
        _write_each(out, tensors, policy)
    sizes = torch.tensor(shapes, device=out.device) if policy.lengths or policy.mask else None
    return Padded(out, _lengths(sizes, policy), mask_of(sizes, size, policy))


def _is_short(column: Sequence[Any]) -> bool:
    return sum(getattr(value, "nbytes", 0) for value in column) <= _SHORT_BYTES * len(column)


def _pad_first_dim(
    tensors: Sequence[Tensor], policy: Pad, assembler: Assembler, path: Path
) -> Padded | None:
    """The usual case, in one or two calls of torch. None if another dimension varies."""
    first, counts = tensors[0], lengths_along(tensors, 0)
    if counts is None or type(first) is not Tensor:
        return None
    if 0 in counts:
        tensors = aligned(tensors, 0, assembler, path)
        first = tensors[0]
    is_short = first.dim() == 1 and sum(counts) * first.itemsize <= _SHORT_BYTES * len(counts)
    try:
        if is_short and first.dtype in _SCATTERED:
            values = Assembler(assembler.noun).cat(tensors, 0, path)
            return _scattered(Rows(values, counts), policy, assembler, path)
        return _interleaved(assembler.promoted(tensors, path), counts, policy, assembler, path)
    except ValueError:  # the long way round pads the others, or says what is wrong
        return None


def _interleaved(
    tensors: Sequence[Tensor], counts: list[int], policy: Pad, assembler: Assembler, path: Path
) -> Padded:
    """Concatenates each sample and its margin, so that each byte is written once."""
    first, width = tensors[0], _rounded(max(counts), policy.multiple)
    check_value(policy, first.dtype, path)
    row = first.shape[1:]
    padding = first.new_full((width - min(counts), *row), policy.value)
    margins = {count: padding[: width - count] for count in set(counts)}
    pieces = [*tensors, *tensors]
    data = int(policy.side == "left")
    pieces[data::2], pieces[1 - data :: 2] = tensors, map(margins.__getitem__, counts)
    shape = (len(counts), width, *row)
    out = assembler.out(tensors, shape)
    if out is None and _is_worth_touching(tensors, shape):
        out = first.new_zeros(shape)
    try:
        if out is None:
            out = torch.cat(pieces).view(shape)
        else:
            torch.cat(pieces, out=out.flatten(0, 1))
    except RuntimeError as error:
        raise assembler.explained(error, tensors, path) from None
    if policy.lengths is None and policy.mask is None:
        return Padded(out, None, None)
    lengths = vector(counts).to(out.device)
    mask = None if policy.mask is None else _has_data(lengths, width, policy.side)
    if mask is not None and policy.dim is None:
        mask = mask.view(*mask.shape, *[1] * len(row)).expand(shape).contiguous()
    return Padded(out, lengths, mask)


def _is_worth_touching(tensors: Sequence[Tensor], shape: tuple[int, ...]) -> bool:
    """Page faults cost more than the copy. A fill takes them on every thread, and `cat` on one."""
    return (
        math.prod(shape) * tensors[0].itemsize >= _UNMAPPED_BYTES
        and tensors[0].is_cpu
        and torch.get_num_threads() > 1
        and not any(tensor.requires_grad for tensor in tensors)
    )


def _scattered(rows: Rows, policy: Pad, assembler: Assembler, path: Path) -> Padded:
    """For short samples of one dimension, a masked write beats a margin for each."""
    values, counts = rows
    width = _rounded(max(counts), policy.multiple)
    out = _allocate([values], (len(counts), width), policy, assembler, path)
    if len(counts) <= _FEW and width and values.is_cpu:
        justified = bytes.ljust if policy.side == "right" else bytes.rjust
        flags = bytearray().join([justified(b"\1" * count, width, b"\0") for count in counts])
        mask = torch.frombuffer(flags, dtype=torch.bool).view(-1, width)
    else:
        mask = _has_data(vector(counts).to(values.device), width, policy.side)
    lengths = None if policy.lengths is None else vector(counts).to(values.device)
    return Padded(out.fill_(policy.value).masked_scatter_(mask, values), lengths, mask)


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


def masked_dims(policy: Pad, rank: int) -> list[int]:
    return list(range(rank)) if policy.dim is None else sorted(named_dims(policy, rank, ()))


def mask_of(sizes: Tensor | None, size: Sequence[int], policy: Pad) -> Tensor | None:
    if sizes is None or policy.mask is None:
        return None
    dims = masked_dims(policy, len(size))
    factors = [
        _has_data(sizes[:, dim], size[dim], policy.side).view(
            len(sizes), *[size[dim] if other == dim else 1 for other in dims]
        )
        for dim in dims
    ]
    return reduce(torch.logical_and, factors)
