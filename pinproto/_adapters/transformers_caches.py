"""transformers' key-value caches. `update` edits them in place, so a copy shares no layer."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from .. import register
from ..extend import attributes, copy_with, unbatchable

_MODULE = "transformers.cache_utils"


def register_types() -> None:
    for name in "Cache", "CacheLayerMixin", "LinearAttentionCacheLayerMixin":
        register(
            f"{_MODULE}.{name}",
            split=attributes,
            join=_join,
            collate=unbatchable,
            select=unbatchable,
            concat=unbatchable,
        )


def _join(obj: Any, parts: dict[str, Any]) -> Any:
    before = attributes(obj)
    # A layer notes the device and dtype of its states, and makes new tensors to match.
    for old, new in _tensor_pairs(before, parts):
        if before.get("device") is not None and new.device != old.device:
            parts["device"] = new.device
        if old.dtype == before.get("dtype") and new.dtype != old.dtype:
            parts["dtype"] = new.dtype
    return copy_with(obj, _unshared(parts, before))


def _tensor_pairs(old: Any, new: Any) -> Iterator[tuple[Tensor, Tensor]]:
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        yield old, new
    elif type(old) is type(new) is dict:
        for key in old.keys() & new.keys():
            yield from _tensor_pairs(old[key], new[key])
    elif type(old) is type(new) is list:
        for pair in zip(old, new, strict=False):
            yield from _tensor_pairs(*pair)


def _unshared(new: Any, old: Any) -> Any:
    """`new`, with a copy of each part that held no tensor and so came through as it was."""
    if type(new) is type(old) is dict:
        return {key: _unshared(part, old.get(key)) for key, part in new.items()}
    if type(new) is type(old) is list and len(new) == len(old):
        return [_unshared(*pair) for pair in zip(new, old, strict=True)]
    if new is old and any(base.__module__ == _MODULE for base in type(new).__mro__):
        return copy_with(new, _unshared(attributes(new), attributes(new)))
    return new
