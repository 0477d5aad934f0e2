"""Brings the samples of a ragged field to one dtype and rank, and concatenates them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, chain
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat.batching import length_of, make_jagged
from ...fields import Pad, Policy
from .dense import PYTHON_DTYPES, Assembler, check_dense, dtype_of, from_array, shape_of, vector
from .errors import Noun, Path, disagreement, fix, kind_of, unfit, where
from .values import check_unmasked, is_array, is_number, numpy

_ITEM = Noun("item")


class Rows(NamedTuple):
    """Samples, one after another along a dimension."""

    values: Tensor
    lengths: list[int]


def as_tensors(column: Sequence[Any], policy: Policy, path: Path, noun: Noun) -> list[Tensor]:
    """Arrays and lists become tensors."""
    check_unmasked(column, path, noun)
    tensors = []
    for value in column:
        if not isinstance(value, Tensor | list | tuple) and not is_array(value):
            if len(set(map(type, column))) == 1:
                raise unfit(path, policy, value)
            raise TypeError(
                f"{where(path)} has mixed types: {disagreement(map(kind_of, column), noun)}. "
                f"Give a {noun} with no data an empty value. {fix(path, 'PerSample()')}"
            )
        try:
            tensors.append(
                _from_list(value, path) if isinstance(value, list | tuple) else from_array(value)
            )
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            advice = fix(path, "PerSample()")
            raise TypeError(
                f"{where(path)} in {noun} {len(tensors)} does not make one tensor, as "
                f"{type(policy).__name__} needs: {str(error).partition('. ')[0]}. {advice}"
            ) from None
    return tensors


def _from_list(value: Sequence[Any], path: Path) -> Tensor:
    if not value:
        return vector(())
    if is_array(value[0]) or isinstance(value[0], Tensor):
        if not all(type(item) is Tensor or is_array(item) for item in value):
            raise TypeError("its items are not all plain tensors")
        check_unmasked(value, path, _ITEM)
        return Assembler(_ITEM).stack(list(map(from_array, value)), path)
    result = torch.tensor(value, device="cpu")
    if not (result.is_floating_point() or result.is_complex()) or not result.numel():
        return result
    for _ in result.shape[1:]:
        value = list(chain.from_iterable(value))
    types = set(map(type, value))
    exact = Assembler(_ITEM).numbers(value, types, path).view(result.shape)
    return exact.double() if float in types and not exact.is_complex() else exact  # as a lone float


def aligned(tensors: Sequence[Tensor], dim: int, assembler: Assembler, path: Path) -> Sequence[Any]:
    """In one dtype. A bare `[]` takes the dtype and the other dimensions of the rest."""
    check_dense(tensors[0], path)
    if 0 in map(Tensor.numel, tensors):
        model = max(tensors, key=lambda tensor: (tensor.numel() > 0, tensor.dim()))
        if -model.dim() <= dim < model.dim():
            nothing = model.detach().narrow(dim, 0, 0)
            form = (nothing.shape, nothing.dtype)
            tensors = [
                nothing if t.shape == (0,) and (t.shape, t.dtype) != form else t for t in tensors
            ]
    return assembler.promoted(tensors, path)


def concatenated(
    column: Sequence[Any], dim: int, policy: Policy, assembler: Assembler, path: Path
) -> Rows:
    types = set(map(type, column))
    if dim == 0 and (rows := joined_at_once(column, types, assembler)) is not None:
        return rows
    if types != {Tensor}:
        column = as_tensors(column, policy, path, assembler.noun)
    check_dense(column[0], path)
    tensors, lengths = column, lengths_along(column, dim)
    if lengths is None or 0 in lengths:
        tensors = aligned(column, dim, assembler, path)
        lengths = lengths_along(tensors, dim)
    if lengths is None:
        shapes = disagreement((tuple(t.shape) for t in tensors), assembler.noun)
        raise ValueError(
            f"{where(path)} has no dimension {dim} for {type(policy).__name__}: its shape is "
            f"{shapes}. A field with one value per sample needs no policy."
        )
    return Rows(assembler.cat(tensors, dim % tensors[0].dim(), path, sum(lengths)), lengths)


def lengths_along(tensors: Sequence[Tensor], dim: int) -> list[int] | None:
    if dim == 0 and all(lengths := list(map(length_of, tensors))):
        return lengths
    try:
        return list(map(itemgetter(dim), map(shape_of, tensors)))
    except IndexError:
        return None


def joined_at_once(column: Sequence[Any], types: set[type], assembler: Assembler) -> Rows | None:
    """Lists of numbers, or arrays of one dtype, without making a tensor for each sample."""
    if types <= {list, tuple}:
        numbers = list(chain.from_iterable(column))
        kinds = set(map(type, numbers))
        if len(kinds) != 1 or (dtype := PYTHON_DTYPES.get(kinds.pop())) is None:
            return None
        try:
            return Rows(vector(numbers, dtype), list(map(len, column)))
        except OverflowError:
            return None
    np, first = numpy(), column[0]
    if np is None or types != {np.ndarray} or len(set(map(dtype_of, column))) > 1:
        return None
    if first.dtype.kind not in "biufc" or not first.dtype.isnative:
        return None
    try:
        lengths = list(map(len, column))
        model = torch.from_numpy(np.empty(0, first.dtype))
        shape = (sum(lengths), *first.shape[1:])
        if (out := assembler.out([model], shape)) is None:
            out = model.new_empty(shape)
        np.concatenate(column, out=out.numpy())
    except (TypeError, ValueError):  # the long way round says what is wrong
        return None
    return Rows(out, lengths)


def holds_plain_items(column: Sequence[Any]) -> bool:
    """Whether these are lists of things that no tensor can hold, such as names."""
    if not all(isinstance(value, list | tuple) for value in column):
        return False
    first = next(chain.from_iterable(column), 0)
    return not (is_number(first) or is_array(first) or isinstance(first, Tensor | list | tuple))


def offsets_of(lengths: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return vector([0, *accumulate(lengths)], dtype).to(device)


class JaggedMaker:
    """Gives fields of equal lengths the same offsets, which is how torch knows that they add."""

    def __init__(self) -> None:
        self._offsets: dict[tuple[Any, ...], Tensor] = {}

    def __call__(self, rows: Rows, dim: int = 0, dtype: torch.dtype = torch.int64) -> Tensor:
        values, lengths = rows
        key = (values.device, dtype, *lengths)
        if (offsets := self._offsets.get(key)) is None:
            offsets = self._offsets[key] = offsets_of(lengths, dtype, values.device)
        return make_jagged(values, offsets, lengths, dim)


def empty_dtype(policy: Policy) -> torch.dtype:
    """For a field that is `[]` in every sample."""
    is_float = isinstance(policy, Pad) and isinstance(policy.value, float)
    return torch.float64 if is_float else torch.int64
