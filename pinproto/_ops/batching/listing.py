"""Tells a list with one entry per sample from a list of fields. Lengths play no part in that."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import Any

from torch import Tensor

from ..._tree.registry import REGISTRY
from ..._tree.search import SCALARS
from ..._tree.selectors import Scope
from ..._tree.tangles import MAX_DEPTH
from .errors import Path, fix, selector_of, where
from .records import Metadata, record_of
from .values import holds_tensors, is_array, is_number
from .walk import registered_fields


class Reading(Enum):
    """What the items of a list are."""

    SAMPLES = auto()
    FIELDS = auto()
    EITHER = auto()  # `collate` makes such a list of fields, and people make one of samples


def reading_of(items: Sequence[Any], scope: Scope) -> Reading:
    """For a list or tuple that is not empty, and has no policy."""
    if scope.has_paths and any(type(head) is int and head < len(items) for head in scope.heads):
        return Reading.FIELDS
    types = set(map(type, items))
    if types <= SCALARS or all(REGISTRY.hooks(cls).collate is list for cls in types):
        return Reading.SAMPLES
    if Tensor in types or any(_holds_data(item, 0) for item in items):
        return Reading.FIELDS
    columns = _total(_columns(item, True, scope.field(0, True).scope) for item in items)
    return Reading.EITHER if columns else Reading.SAMPLES


class Doubts:
    """The lists that read either way. They go as fields, if the batch rules out the other way."""

    def __init__(self) -> None:
        self._lengths: dict[Path, list[int]] = {}

    def add(self, path: Path, lengths: list[int]) -> None:
        """`lengths` has the length of the list in each batch."""
        if not self._covers(path):
            self._lengths[path] = lengths

    def _covers(self, path: Path) -> bool:
        return any(path[: len(doubt)] == doubt for doubt in self._lengths)

    def check(self, sizes: list[int] | None, measured: Iterable[Path]) -> None:
        """`sizes` are those of the batches, going by the fields at the `measured` paths."""
        is_known = not all(map(self._covers, measured))
        for path, lengths in self._lengths.items():
            if not is_known or lengths == sizes:
                raise ValueError(
                    f"{where(path)} may have an entry for each sample, or be the columns that "
                    f"collate makes when each sample has a list of strings. For entries: "
                    f"{fix(path, 'PerSample()')} For columns, say that its first item is a "
                    f"field: fields={{{(*selector_of(path), 0)!r}: ()}}."
                )


def _holds_data(value: Any, depth: int) -> bool:
    if type(value) in SCALARS:
        return False
    if isinstance(value, Tensor) or is_array(value) or depth > MAX_DEPTH:
        return True
    if (record := record_of(type(value))) is None:
        return holds_tensors(value)
    return any(_holds_data(part, depth + 1) for part in record.split(value).values())


def _columns(value: Any, in_sequence: bool, scope: Scope) -> int | None:
    """How many batched fields a value with no tensor holds, or None if `collate` never makes it.

    That turns each sample's `["a", "b"]` into `[("a", "a"), ("b", "b")]`, as torch does. It never
    leaves a number or a lone string, and in a sequence it lists strings in a tuple.
    """
    if value is None:
        return 0
    if (record := record_of(type(value))) is None:
        return None
    is_column = type(value) is (tuple if in_sequence else list)
    if is_column and value and all(record_of(cls) is None for cls in set(map(type, value))):
        return None if all(map(is_number, value)) else 1
    if type(value) is tuple:
        return None
    if registered := registered_fields(record.cls):
        scope = scope.extended(registered)
    counts: list[int | None] = []
    for key, part in record.split(value).items():
        policies, inside, _ = scope.field(key, record.is_sequence)
        if policies or type(key) is Metadata:
            counts.append(len(policies))
        else:
            counts.append(_columns(part, record.is_sequence or record.is_named_tuple, inside))
    return _total(counts)


def _total(counts: Iterable[int | None]) -> int | None:
    total = 0
    for count in counts:
        if count is None:
            return None
        total += count
    return total
