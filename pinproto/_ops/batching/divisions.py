"""Which samples go into which result: one each, runs of a size, or a selection."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .dense import from_array, vector
from .values import is_array

Group: TypeAlias = range | list[int]  # a range has a step of 1


class Division(ABC):
    """It learns the batch's size from the first field that has one, before any other call."""

    gives_samples = False  # whether the results lack the batch's dimension
    groups: Sequence[Group]

    @abstractmethod
    def fit(self, size: int) -> None: ...

    @abstractmethod
    def tensor(self, tensor: Tensor) -> Sequence[Tensor]: ...

    def items(self, items: Any) -> Sequence[Any]:
        """Divide a list, a tuple or an array."""
        return [take(items, group) for group in self.groups]


def take(items: Any, group: Group) -> Any:
    if isinstance(group, range):
        return items[group.start : group.stop]
    return items[group] if is_array(items) else type(items)(map(items.__getitem__, group))


class Samples(Division):
    gives_samples = True

    def fit(self, size: int) -> None:
        self.groups = list(map(range, range(size), range(1, size + 1)))

    def tensor(self, tensor: Tensor) -> Sequence[Tensor]:
        return tensor.unbind()

    def items(self, items: Any) -> Sequence[Any]:
        return list(items)


class Runs(Division):
    def __init__(self, length: int) -> None:
        if isinstance(length, bool) or not hasattr(length, "__index__"):
            raise TypeError(f"the size of a microbatch must be an int, not {length!r}")
        self.length = operator.index(length)
        if self.length < 1:
            raise ValueError(f"the size of a microbatch must be at least 1, not {length}")

    def fit(self, size: int) -> None:
        starts = range(0, size, self.length)
        self.groups = list(map(range, starts, [*starts[1:], size]))
        self._lengths = list(map(len, self.groups))

    def tensor(self, tensor: Tensor) -> Sequence[Tensor]:
        return tensor.split_with_sizes(self._lengths) if self._lengths else ()


class Selection(Division):
    def __init__(self, index: Any) -> None:
        self.index = index if isinstance(index, slice) else _as_tensor(index)
        self._run: range | None = None
        self._positions: dict[torch.device, Tensor] = {}

    def fit(self, size: int) -> None:
        index = self.index
        if isinstance(index, slice):
            picked = range(size)[index]
            if picked.step == 1:
                self._run = range(picked.start, max(picked.start, picked.stop))
                return
            index = vector(picked)
        elif index.dtype is torch.bool:
            if len(index) != size:
                raise IndexError(f"the mask has {len(index)} entries, but the batch has {size}")
            index = index.nonzero().view(-1)
        elif len(index):
            bounds = index.aminmax()
            least, most = bounds[0].item(), bounds[1].item()
            if least < -size or most >= size:
                worst = most if most >= size else least
                raise IndexError(f"position {worst} is out of range for a batch of {size} samples")
            index = index % size if least < 0 else index
        self.index = self._positions[index.device] = index

    @cached_property
    def groups(self) -> Sequence[Group]:  # type: ignore[override]
        return [self.index.tolist() if self._run is None else self._run]  # type: ignore[union-attr]

    def tensor(self, tensor: Tensor) -> Sequence[Tensor]:
        if self._run is not None:
            return [tensor.narrow(0, self._run.start, len(self._run))]
        if (positions := self._positions.get(device := tensor.device)) is None:
            positions = self._positions[device] = next(iter(self._positions.values())).to(device)
        return [tensor.index_select(0, positions) if tensor.dim() > 1 else tensor[positions]]


def _as_tensor(index: Any) -> Tensor:
    """Positions as int64, or a mask."""
    given = index
    if isinstance(index, Tensor) and index.dtype is torch.uint8:
        raise TypeError("torch reads a uint8 index as a mask. Pass index.bool() or index.long().")
    if isinstance(index, list | tuple | range):
        try:
            index = vector(index) if set(map(type, index)) <= {int} else torch.tensor(index)
        except OverflowError:
            raise IndexError(f"position {max(index, key=abs)} is out of range") from None
        except (TypeError, ValueError, RuntimeError):
            index = None
    elif is_array(index) and index.dtype.kind in "biu":
        index = from_array(index)
    is_vector = isinstance(index, Tensor) and index.dim() == 1
    if is_vector and not ((index.is_floating_point() or index.is_complex()) and len(index)):
        tensor: Tensor = index if type(index) is Tensor else index.as_subclass(Tensor)
        return tensor if tensor.dtype in (torch.bool, torch.int64) else tensor.long()
    hint = f" For a batch of one sample, pass [{given}]." if isinstance(given, int) else ""
    raise TypeError(
        f"an index must be a slice, or a flat list or tensor of positions or booleans, "
        f"not {given!r:.80}.{hint}"
    )
