"""`BatchEncoding` and `BatchFeature`, whose own `to` works in place and misses nested tensors."""

from __future__ import annotations

from .._tree.attributes import by_attributes
from .._tree.methods import Operation
from .._tree.rule import Rule


def find(cls: type, base: type, operation: Operation) -> Rule | None:
    # By name, because importing one of them does not mean that the other's needs are installed.
    if base.__name__ in ("BatchEncoding", "BatchFeature"):
        return by_attributes(
            cls,
            "transformers adapter",
            stay={"_encodings"},
            is_store=lambda name, _: name == "data",
        )
    return None
