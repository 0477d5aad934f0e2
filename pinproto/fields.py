"""Policies, which say how one field of a batch is treated.

A `fields` argument maps a selector to a policy, or to a tuple of them. A string selects that key
or attribute at any depth. A tuple is a path from the root, such as `(1, "boxes")`.

>>> import torch, pinproto
>>> batch = {"image": torch.rand(2), "boxes": torch.rand(2), "sizes": torch.ones(2)}
>>> fields = {"boxes": KeepDtype(), "sizes": Host()}
>>> moved = pinproto.to(batch, "meta", dtype=torch.half, fields=fields)
>>> moved["image"].dtype, moved["boxes"].dtype, moved["sizes"].device.type
(torch.float16, torch.float32, 'cpu')
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Number
from typing import Any, ClassVar, Literal, TypeAlias

from torch import Tensor

__all__ = [
    "Fields",
    "Flat",
    "Host",
    "Jagged",
    "KeepDtype",
    "Pad",
    "PerSample",
    "Policy",
    "Selector",
    "Shared",
]


class Policy:
    """The base of all policies. A move ignores those about batching, and the reverse.

    Examples:
        >>> Pad().about, Host().about
        ('batching', 'moving')
    """

    about: ClassVar[Literal["moving", "batching"]] = "batching"


@dataclass(frozen=True)
class Pad(Policy):
    """The field is stacked, and padded in every dimension that varies.

    With `lengths` or `mask`, `uncollate` trims the padding again.

    Args:
        value: What the padding holds. It must fit the field's dtype.
        side: `"right"` pads after the data, and `"left"` before it.
        multiple: Rounds up the size of a sample's first dimension, or of those in `dim`.
        lengths: Names a sibling for the size of each sample's first dimension, or of those in
            `dim`. It is int64, with a column per dimension if `dim` is a tuple.
        mask: Names a boolean sibling that is true where there is data. It has the shape of the
            field, or only the batch's dimension and those in `dim`.
        dim: The only dimensions of a sample that may vary, such as `(1, 2)` for images.

    Raises:
        TypeError: An argument is of the wrong kind.
        ValueError: `side` or `multiple` is not one of the allowed values.

    Examples:
        >>> import pinproto
        >>> pinproto.collate([{"x": [1, 2]}, {"x": [3]}], {"x": Pad(-1, lengths="n")})
        {'x': tensor([[ 1,  2],
                [ 3, -1]]), 'n': tensor([2, 1])}
    """

    value: float = 0
    _: KW_ONLY
    side: Literal["left", "right"] = "right"
    multiple: int = 1
    lengths: str | None = None
    mask: str | None = None
    dim: int | tuple[int, ...] | None = None
    # 0 and 0.0 are equal, but give different dtypes to a field that is `[]` in every sample.
    _is_float: bool = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_is_float", isinstance(self.value, float))
        _expect("Pad's value", self.value, Number, "a number")
        _expect("Pad's multiple", self.multiple, int, "an int")
        _expect("Pad's lengths", self.lengths, str | None, "the name of a field")
        _expect("Pad's mask", self.mask, str | None, "the name of a field")
        for dim in self.dim if isinstance(self.dim, tuple) and self.dim else (self.dim,):
            _expect("Pad's dim", dim, int | None, "an int or a tuple of ints")
        if self.side not in ("left", "right"):
            raise ValueError(f"Pad's side must be 'left' or 'right', not {self.side!r}")
        if self.multiple < 1:
            raise ValueError(f"Pad's multiple must be at least 1, not {self.multiple}")
        if self.mask is not None and self.mask == self.lengths:
            raise ValueError(f"Pad's lengths and mask are both named {self.mask!r}")


@dataclass(frozen=True)
class Jagged(Policy):
    """The field is a jagged nested tensor. Fields of equal lengths share offsets, so they add.

    Examples:
        >>> import pinproto
        >>> pinproto.collate([{"x": [1, 2]}, {"x": [3]}], {"x": Jagged()})["x"].offsets()
        tensor([0, 2, 3])
    """


@dataclass(frozen=True)
class Flat(Policy):
    """The samples are concatenated. To cut the batch again, give `offsets` or `counts`.

    Args:
        dim: The dimension to concatenate along.
        offsets: Names a sibling for the int32 running totals, from 0, such as `"cu_seqlens"`.
        counts: `counts(batch)` gives each sample's number of rows. In a registration, it is
            passed the instance of the registered class.

    Raises:
        TypeError: An argument is of the wrong kind.

    Examples:
        >>> import pinproto
        >>> pinproto.collate([{"x": [1, 2]}, {"x": [3]}], {"x": Flat(offsets="cu_seqlens")})
        {'x': tensor([1, 2, 3]), 'cu_seqlens': tensor([0, 2, 3], dtype=torch.int32)}
    """

    dim: int = 0
    _: KW_ONLY
    offsets: str | None = None
    counts: Callable[[Any], Tensor | Sequence[int]] | None = None

    def __post_init__(self) -> None:
        _expect("Flat's dim", self.dim, int, "an int")
        _expect("Flat's offsets", self.offsets, str | None, "the name of a field")
        if self.counts is not None and not callable(self.counts):
            raise TypeError(f"Flat's counts must be a function of the batch, not {self.counts!r}")


@dataclass(frozen=True)
class PerSample(Policy):
    """The field is a list, with each sample's value untouched.

    Examples:
        >>> import pinproto
        >>> pinproto.collate([{"x": [1, 2]}, {"x": None}], {"x": PerSample()})
        {'x': [[1, 2], None]}
    """


@dataclass(frozen=True)
class Shared(Policy):
    """The field is one value, which all samples must agree on.

    Examples:
        >>> import pinproto
        >>> pinproto.collate([{"rate": 16000}, {"rate": 16000}], {"rate": Shared()})
        {'rate': 16000}
    """


@dataclass(frozen=True)
class Host(Policy):
    """The field is never moved off the CPU, and never cast.

    Examples:
        >>> import torch, pinproto
        >>> pinproto.to({"lengths": torch.tensor([3])}, "meta", fields={"lengths": Host()})
        {'lengths': tensor([3])}
    """

    about = "moving"


@dataclass(frozen=True)
class KeepDtype(Policy):
    """The field is moved, but never cast.

    Examples:
        >>> import torch, pinproto
        >>> fields = {"boxes": KeepDtype()}
        >>> pinproto.to({"boxes": torch.tensor([2049.0])}, "cpu", dtype=torch.half, fields=fields)
        {'boxes': tensor([2049.])}
    """

    about = "moving"


def _expect(name: str, value: object, kind: Any, wanted: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be {wanted}, not {value!r}")


Selector: TypeAlias = str | tuple[Hashable, ...]
# The keys are selectors. A mapping's key type is invariant, so `Selector` would refuse `str` keys.
Fields: TypeAlias = Mapping[Any, Policy | tuple[Policy, ...]]
