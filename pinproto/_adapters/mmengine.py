"""Data elements. Their data fields move, and their metainfo stays as it is."""

from __future__ import annotations

from typing import Any

from mmengine.structures import BaseDataElement

from .. import register


def register_types() -> None:
    # As in mmengine's own loaders, a batch of them is a list.
    register(BaseDataElement, split=_split, join=_join, collate=list)


def _split(obj: Any) -> dict[Any, Any]:
    # A field that is a property keeps its value under its name with an underscore.
    fields = obj._data_fields
    return {
        name[1:] if name[0] == "_" and name[1:] in fields else name: value
        for name, value in vars(obj).items()
        if name in fields
    }


def _join(obj: Any, parts: dict[Any, Any]) -> Any:
    new = object.__new__(type(obj))
    state = vars(new)
    state |= vars(obj)
    state["_data_fields"] = obj._data_fields.copy()
    state["_metainfo_fields"] = obj._metainfo_fields.copy()
    for name, part in parts.items():
        state[name if name in state else f"_{name}"] = part
    return new
