"""What kind of thing a value is, and whether two values are the same."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._compat.tensors import is_wrapper_subclass
from ..._tree.attributes import state_of
from ..._tree.handlers import OPAQUE, Container
from ..._tree.lookup import handler_of
from ..._tree.parts import items_of
from ..._tree.search import SCALARS, SEARCH_BUDGET, find_tensors
from .errors import Noun, Path, fix, where


def numpy() -> Any:
    """NumPy is optional, and no value can be one of its own until it has been imported."""
    return sys.modules.get("numpy")


def is_array(value: object) -> bool:
    return (np := numpy()) is not None and isinstance(value, np.ndarray)


def is_number(value: object) -> bool:
    if isinstance(value, int | float | complex):
        return True
    return (np := numpy()) is not None and isinstance(value, np.number | np.bool_)


def holds_tensors(value: object) -> bool:
    if type(value) in SCALARS:
        return False
    return isinstance(value, Tensor) or any(find_tensors([value], SEARCH_BUDGET))


def check_opaque(values: Sequence[Any], path: Path) -> None:
    """Refuse objects that pinproto cannot open, if they hold tensors."""
    if handler_of(values[0], "open") is OPAQUE and any(map(holds_tensors, values)):
        name = type(values[0]).__name__
        raise TypeError(
            f"{where(path)} is a {name}, which holds tensors that pinproto cannot reach. Call "
            f"pinproto.register({name}), or keep it whole. {fix(path, 'PerSample()', 'Shared()')}"
        )


def check_unmasked(values: Sequence[Any], path: Path, noun: Noun) -> None:
    """Readers such as netCDF4's give masked arrays even where nothing is masked."""
    for position, value in enumerate(values):
        if is_array(value) and hasattr(value, "mask") and value.mask.any():
            raise TypeError(
                f"{where(path)} has masked values in {noun.at(position)}, and a tensor would lose "
                f"the mask. Call filled() on it, or keep it whole. {fix(path, 'PerSample()')}"
            )


def check_lone(values: Sequence[Any], path: Path) -> None:
    """A lone value is shared, but a `range` or a pandas column may have a row for each sample."""
    check_opaque(values, path)
    cls = type(values[0])
    has_rows = hasattr(cls, "__len__") and "__getitem__" in dir(cls)  # an enum's class has both
    if (
        has_rows
        and not issubclass(cls, str | bytes | torch.Size | type)
        and not is_array(values[0])
    ):
        raise TypeError(
            f"{where(path)} is a {cls.__name__}, which may have an entry for each sample. Make it "
            f"a list or an array, or keep it whole. {fix(path, 'Shared()')}"
        )


def same(left: Any, right: Any) -> bool:
    """Equal in class, structure, dtype and value. NaN equals NaN."""
    if left is right:
        return True
    if type(left) is not type(right):
        return is_number(left) and is_number(right) and bool(left == right)
    if type(left) in SCALARS or is_number(left):
        return bool(left == right or (left != left and right != right))
    if isinstance(left, Tensor):
        return _same_tensor(left, right)
    if is_array(left):
        has_nan = left.dtype.kind in "fc"
        return left.dtype == right.dtype and bool(numpy().array_equal(left, right, has_nan))
    handler = handler_of(left, "open")
    if type(handler) is not Container or isinstance(left, set | frozenset):
        equals: object = type(left).__eq__
        if handler is OPAQUE and equals is object.__eq__ and not callable(left):
            state = state_of(type(left))  # each worker or rank has a copy of its own
            return bool(ours := state.read(left)) and same(ours, state.read(right))
        return bool(left == right)
    ours, theirs = dict(items_of(handler.split(left))), dict(items_of(handler.split(right)))
    return ours.keys() == theirs.keys() and all(same(v, theirs[k]) for k, v in ours.items())


def _same_tensor(left: Tensor, right: Tensor) -> bool:
    if left.is_nested or right.is_nested:
        return left.is_nested == right.is_nested and same(left.unbind(), right.unbind())
    if (left.shape, left.dtype, left.layout) != (right.shape, right.dtype, right.layout):
        return False
    state = state_of(type(left))
    if not is_wrapper_subclass(type(left)) and not same(state.read(left), state.read(right)):
        return False
    if left.layout is not torch.strided:
        left, right = left.to_dense(), right.to_dense()
    right = right.to(left.device)
    return torch.equal(left, right) or bool(((left == right) | left.isnan() & right.isnan()).all())


def check_metadata(value: Any, path: Path) -> None:
    """An attribute of a batched tensor or collection is shared, unless it may be per sample."""
    if isinstance(value, Tensor) or is_array(value) or (isinstance(value, list) and value):
        raise ValueError(
            f"{where(path)} may be one value for all samples, or have an entry for each. "
            f"{fix(path, 'Shared()', 'PerSample()')}"
        )


def sibling(value: Any, name: str | None, path: Path) -> Tensor | None:
    """The lengths or mask that the policy of the field at `path` names, if it names one."""
    if name is not None and not (isinstance(value, Tensor) and value.dim()):
        raise ValueError(f"{where(path)} needs a tensor {name!r} beside it, as its policy says")
    return None if name is None else value
