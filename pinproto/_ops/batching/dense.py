"""Stacks and concatenates tensors, arrays and numbers, with one copy and without loss."""

from __future__ import annotations

import array
from collections.abc import Callable, Sequence
from operator import attrgetter, countOf
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .errors import RAGGED_POLICIES, Noun, Path, brief, disagreement, fix, where
from .values import is_array, numpy

Allocator: TypeAlias = Callable[[tuple[int, ...], torch.dtype], Tensor]

dtype_of, shape_of = attrgetter("dtype"), attrgetter("shape")
attributes_of = attrgetter("__dict__")
_requires_grad = attrgetter("requires_grad")
_SMALL_BYTES = 1 << 15  # below this, asking the allocator costs more than the copy that it saves
_TYPECODES = {torch.int64: "q", torch.int32: "i", torch.float64: "d", torch.bool: "b"}
# torch promotes integers to an integer that holds them, but to a float that may not.
_NEVER_ROUNDED = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_EXACT_BELOW = {torch.float32: 2.0**24, torch.float64: 2.0**53}


def vector(numbers: Sequence[Any], dtype: torch.dtype = torch.int64) -> Tensor:
    """`torch.tensor(numbers, dtype=dtype)`, several times as fast."""
    if not numbers:
        return torch.empty(0, dtype=dtype, device="cpu")
    if dtype not in _TYPECODES:
        return torch.tensor(numbers, dtype=dtype, device="cpu")
    return torch.frombuffer(array.array(_TYPECODES[dtype], numbers), dtype=dtype)


class Assembler:
    """Writes results into memory from `empty`, if there is one and the inputs allow it."""

    def __init__(self, noun: Noun, empty: Allocator | None = None) -> None:
        self.noun = noun
        self.empty = empty

    def out(self, tensors: Sequence[Tensor], shape: tuple[int, ...]) -> Tensor | None:
        first = tensors[0]
        if self.empty is None or type(first) is not Tensor or first.is_quantized:
            return None
        if torch.Size(shape).numel() * first.itemsize < _SMALL_BYTES:
            return None
        # torch itself refuses a later tensor that is on another device than the result.
        if not first.is_cpu or any(map(_requires_grad, tensors)):
            return None
        return self.empty(shape, first.dtype)

    def stack(self, tensors: Sequence[Tensor], path: Path) -> Tensor:
        first, out = tensors[0], None
        check_dense(first, path)
        if self.empty is not None:
            tensors = self.promoted(tensors, path)
            out = self.out(tensors, (len(tensors), *first.shape))
        try:
            result = torch.stack(tensors) if out is None else torch.stack(tensors, out=out)  # type: ignore[arg-type]
        except RuntimeError as error:
            raise self.explained(error, tensors, path) from None
        if (dtype := result.dtype) not in _NEVER_ROUNDED:
            self.check_exact(result, dtype, tensors, path)
        return result

    def cat(self, tensors: Sequence[Tensor], dim: int, path: Path, total: int = 0) -> Tensor:
        """Only the allocator needs the `total` of their rows."""
        out = None
        if self.empty is not None:
            tensors, shape = self.promoted(tensors, path), tensors[0].shape
            out = self.out(tensors, (*shape[:dim], total, *shape[dim + 1 :]))
        try:
            result = torch.cat(tensors, dim) if out is None else torch.cat(tensors, dim, out=out)  # type: ignore[arg-type]
        except RuntimeError as error:
            raise self.explained(error, tensors, path, ("Pad()", "PerSample()")) from None
        if (dtype := result.dtype) not in _NEVER_ROUNDED:
            self.check_exact(result, dtype, tensors, path)
        return result

    def check_exact(
        self, result: Tensor, dtype: torch.dtype, tensors: Sequence[Tensor], path: Path
    ) -> None:
        """Check that torch rounded no value on its way into `result`, which is of `dtype`."""
        limit, count = _EXACT_BELOW.get(dtype), len(tensors)
        if limit is None and result.is_quantized:
            self._check_scales(tensors, path)
        if self.empty is not None:  # they were promoted beforehand
            return
        # For many small samples, a look at the values costs less than one at each dtype.
        if count >= 48 and limit and 0 < result.numel() <= 256 * (count - 40) and result.is_cpu:
            least, most = (result.detach() if result.requires_grad else result).aminmax()
            if -limit < least.item() and most.item() < limit:
                return
        if countOf(map(dtype_of, tensors), dtype) != count:
            self.promoted(tensors, path)

    def _check_scales(self, tensors: Sequence[Tensor], path: Path) -> None:
        if len({(t.q_scale(), t.q_zero_point()) for t in tensors}) > 1:
            scales = (f"scale {t.q_scale()} from {t.q_zero_point()}" for t in tensors)
            raise ValueError(
                f"{where(path)} is quantized with {disagreement(scales, self.noun)}. "
                f"{fix(path, 'PerSample()')}"
            )

    def stack_arrays(self, arrays: Sequence[Any], path: Path) -> Any:
        np, first = numpy(), arrays[0]
        own = first.dtype
        is_uniform = countOf(map(dtype_of, arrays), own) == len(arrays)
        if not (is_uniform and own.kind in "biufc" and own.isnative):
            if any(array.dtype.kind not in "biufc" for array in arrays):
                return self._stack_text(arrays, path)
            return self.stack(list(map(from_array, arrays)), path)
        try:
            if self.empty is None or first.nbytes * len(arrays) < _SMALL_BYTES:
                return torch.from_numpy(np.array(arrays, own, order="C"))
            dtype = torch.from_numpy(np.empty(0, own)).dtype
            out = self.empty((len(arrays), *first.shape), dtype)
            if first.ndim and len(set(map(shape_of, arrays))) == 1:
                np.concatenate(arrays, out=out.numpy().reshape(-1, *first.shape[1:]))
            else:
                np.stack(arrays, out=out.numpy())
        except (ValueError, TypeError) as error:
            raise self.explained(error, arrays, path) from None
        return out

    def _stack_text(self, arrays: Sequence[Any], path: Path) -> Any:
        """Arrays of strings, dates or objects, which no tensor can hold."""
        if len({array.dtype.kind for array in arrays}) > 1:
            raise self.mixed_dtypes(arrays, path)
        try:
            return numpy().stack(arrays)
        except ValueError as error:
            raise self.explained(error, arrays, path) from None

    def numbers(self, column: Sequence[Any], types: set[type], path: Path) -> Tensor:
        """torch's dtype, which follows the first sample, unless that would round a value."""
        first = column[0]
        try:
            if len(types) == 1:
                if (dtype := PYTHON_DTYPES.get(type(first))) is not None:
                    return vector(column, dtype)
                if hasattr(first, "dtype"):
                    return torch.from_numpy(numpy().array(column, first.dtype))
            exact = [value.item() if hasattr(value, "item") else value for value in column]
            widest = torch.complex128 if complex in map(type, exact) else torch.float64
            is_float = isinstance(first, float) and not hasattr(first, "dtype")
            scalars = [value[()] if is_array(value) else value for value in column]
            for dtype in (widest,) if is_float else (None, widest):
                result = torch.tensor(scalars, dtype=dtype, device="cpu")
                if all(a == b or b != b for a, b in zip(result.tolist(), exact, strict=True)):
                    return result
        except (OverflowError, RuntimeError, ValueError, TypeError):
            pass
        raise ValueError(
            f"{where(path)} has numbers that no one dtype holds: "
            f"{disagreement(map(brief, column), self.noun)}. {fix(path, 'PerSample()')}"
        )

    def promoted(self, tensors: Sequence[Tensor], path: Path) -> Sequence[Tensor]:
        """The tensors in their common dtype, if that changes no value."""
        if countOf(map(dtype_of, tensors), tensors[0].dtype) == len(tensors):
            return tensors
        dtypes = set(map(dtype_of, tensors))
        common = dtypes.pop()
        try:
            for dtype in dtypes:
                common = torch.promote_types(common, dtype)
        except RuntimeError:
            raise self.mixed_dtypes(tensors, path) from None
        results = [tensor.to(common) for tensor in tensors]
        for old, new in zip(tensors, results, strict=True):
            is_exact = new is old or old.is_floating_point() or old.is_complex()
            if not is_exact and not torch.equal(new.real.to(old.dtype), old):
                raise self.mixed_dtypes(tensors, path)
        return results

    def mixed_dtypes(self, values: Sequence[Any], path: Path) -> TypeError:
        return TypeError(
            f"{where(path)} has dtypes that do not combine without loss: "
            f"{disagreement(map(dtype_of, values), self.noun)}. Give them one dtype, or keep "
            f"them apart. {fix(path, 'PerSample()')}"
        )

    def explained(
        self,
        error: Exception,
        values: Sequence[Any],
        path: Path,
        policies: tuple[str, ...] = RAGGED_POLICIES,
    ) -> Exception:
        """Why torch or NumPy would not combine `values`."""
        devices = [getattr(value, "device", "cpu") for value in values]
        if len(set(devices)) > 1:
            return ValueError(
                f"{where(path)} is on several devices: {disagreement(devices, self.noun)}. "
                f"Move them to one, or keep them apart. {fix(path, 'PerSample()')}"
            )
        if len(set(map(shape_of, values))) > 1 and not isinstance(error, torch.OutOfMemoryError):
            return self.ragged(values, path, fix(path, *policies))
        if len(set(map(dtype_of, values))) > 1 and not isinstance(error, torch.OutOfMemoryError):
            return self.mixed_dtypes(values, path)
        error.add_note(f"at {where(path)}")
        return error

    def ragged(self, values: Sequence[Any], path: Path, advice: str) -> ValueError:
        shapes = (tuple(value.shape) for value in values)
        return ValueError(
            f"{where(path)} differs in shape: {disagreement(shapes, self.noun)}. {advice}"
        )


PYTHON_DTYPES: dict[type, torch.dtype] = {int: torch.int64, float: torch.float64, bool: torch.bool}


def are_bare_tensors(column: Sequence[Any]) -> bool:
    """Whether none has a class or an attribute that torch's functions would drop."""
    return countOf(map(type, column), Tensor) == len(column) and not any(map(attributes_of, column))


def check_dense(tensor: Tensor, path: Path) -> None:
    if tensor.layout is not torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else str(tensor.layout)
        raise TypeError(
            f"{where(path)} is a {kind} tensor, which this operation would have to make dense. "
            f"{fix(path, 'PerSample()', 'Shared()')}"
        )


def from_array(value: Any) -> Tensor:
    """A tensor on the array's memory, where torch allows that."""
    if not is_array(value):
        tensor: Tensor = value
        return tensor
    if not (value.flags.writeable and value.flags.c_contiguous and value.dtype.isnative):
        value = numpy().array(value, value.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(value)
