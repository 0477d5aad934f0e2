"""What a move does beside changing the device, checked once."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from .._tree.flatten import Flat
from .._tree.selectors import Scope
from ..fields import Fields
from ..protocols import Skip


class MoveOptions(NamedTuple):
    """Picklable, and safe to share between threads."""

    dtype: torch.dtype | None = None
    scope: Scope | None = None  # `skip`, and those of `fields` that are about moving
    keep_sharing: bool = False
    memory_format: torch.memory_format | None = None

    @classmethod
    def checked(
        cls,
        *,
        dtype: torch.dtype | None = None,
        skip: Skip = (),
        fields: Fields | None = None,
        keep_sharing: bool = False,
        memory_format: torch.memory_format | None = None,
    ) -> MoveOptions:
        """From a user's arguments."""
        if dtype is not None:
            check_dtype(dtype)
        if memory_format is not None and not isinstance(memory_format, torch.memory_format):
            raise TypeError(f"memory_format must be a torch.memory_format, not {memory_format!r}")
        if memory_format is not None and memory_format == torch.preserve_format:
            memory_format = None
        scope = None if skip == () and fields is None else _moving_scope(fields, skip)
        return cls(dtype, scope, keep_sharing, memory_format)

    def flatten(self, batch: Any, device: torch.device) -> Flat:
        """`batch` taken apart for a move. Tensors that are on `device` already are listed too."""
        return Flat(batch, "to", None, self.scope, device)


DEVICE_ONLY = MoveOptions()


def skipped_names(skip: Skip) -> frozenset[Hashable]:
    if isinstance(skip, str):
        return frozenset([skip])
    if not isinstance(skip, Iterable):
        raise TypeError(f"skip must be a name or a collection of names, not {skip!r}")
    return frozenset(skip)


def check_dtype(dtype: torch.dtype) -> None:
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise TypeError(f"dtype must be a floating-point torch.dtype, not {dtype!r}")


def _moving_scope(fields: Fields | None, skip: Skip) -> Scope | None:
    names = skipped_names(skip)
    if fields is None or isinstance(fields, (dict, Mapping)):
        try:
            return _remembered_scope(tuple(fields.items()) if fields else (), names)
        except TypeError:
            pass  # a policy that cannot be hashed, or an error that is raised again below
    return Scope.of(fields, names).about("moving") or None


@lru_cache(maxsize=64)
def _remembered_scope(fields: tuple[Any, ...], skip: frozenset[Hashable]) -> Scope | None:
    return Scope.of(dict(fields), skip).about("moving") or None
