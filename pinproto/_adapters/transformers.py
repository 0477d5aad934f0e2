"""`BatchEncoding` and `BatchFeature`, whose own `to` works in place and misses nested tensors."""

from __future__ import annotations

from typing import Any

from .. import register
from ..extend import Inner, attributes, copy_with
from ..fields import PerSample, Shared
from . import transformers_caches

_ITEMS = Inner("data")
_FIELDS = {
    ("_encodings",): PerSample(),
    ("_n_sequences",): Shared(),
    ("skip_tensor_conversion",): Shared(),
}


def register_types() -> None:
    transformers_caches.register_types()
    # By name, because importing one of them does not mean that the other's needs are installed.
    for name in "BatchEncoding", "BatchFeature":
        register(f"transformers.{name}", split=_split_encoding, join=_join_encoding, fields=_FIELDS)


def _split_encoding(obj: Any) -> dict[Any, Any]:
    parts: dict[Any, Any] = attributes(obj)
    return {_ITEMS: parts.pop("data"), **parts}


def _join_encoding(obj: Any, parts: dict[Any, Any]) -> Any:
    items = parts.pop(_ITEMS)
    parts["data"] = items.copy() if items is obj.data else items
    if parts.get("_encodings") is not None:
        parts["_encodings"] = _flat_list(parts["_encodings"])
    return copy_with(obj, parts)


def _flat_list(encodings: Any) -> list[Any] | None:
    """A sample lists its one encoding, and a batch lists one for each sample."""
    if not isinstance(encodings, list | tuple):
        return [encodings]
    if not encodings or not isinstance(encodings[0], list | None):
        return list(encodings)
    return None if None in encodings else [one for sample in encodings for one in sample]
