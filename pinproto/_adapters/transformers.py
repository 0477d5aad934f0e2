"""`BatchEncoding` and `BatchFeature`, whose own `to` works in place and misses nested tensors."""

from __future__ import annotations

from typing import Any

from .. import register
from ..extend import Inner, attributes, copy_with
from . import transformers_caches

_ITEMS = Inner("data")


def register_types() -> None:
    transformers_caches.register_types()
    # By name, because importing one of them does not mean that the other's needs are installed.
    register("transformers.BatchEncoding", split=_split_encoding, join=_join_encoding)
    register("transformers.BatchFeature", split=_split_encoding, join=_join_encoding)


def _split_encoding(obj: Any) -> dict[Any, Any]:
    parts: dict[Any, Any] = attributes(obj)
    parts.pop("_encodings", None)  # one per sample, and not worth a look
    return {_ITEMS: parts.pop("data"), **parts}


def _join_encoding(obj: Any, parts: dict[Any, Any]) -> Any:
    items = parts.pop(_ITEMS)
    parts["data"] = items.copy() if items is obj.data else items
    return copy_with(obj, parts)
