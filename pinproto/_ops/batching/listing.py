"""Tells a list with one entry per sample from a list of fields. Lengths play no part in that."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from ..._tree.registry import REGISTRY
from ..._tree.search import SCALARS
from ..._tree.selectors import Scope
from ..._tree.tangles import MAX_DEPTH
from .records import Metadata, record_of
from .values import holds_tensors, is_array, is_number
from .walk import registered_fields


def is_per_sample(items: Sequence[Any], scope: Scope) -> bool:
    """For a list or tuple that is not empty, and has no policy."""
    if scope.has_paths and any(type(head) is int and head < len(items) for head in scope.heads):
        return False
    types = set(map(type, items))
    if types <= SCALARS or all(REGISTRY.hooks(cls).collate is list for cls in types):
        return True
    if Tensor in types or any(_holds_data(item, 0) for item in items):
        return False
    return not _total(_columns(item, True, scope.field(0, True).scope) for item in items)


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
