"""fVDB's `JaggedTensor`. `GridBatch` exposes no tensors, so its own `to` moves it."""

from __future__ import annotations

from typing import Any

from fvdb import JaggedTensor

from .._tree.methods import Method, Operation
from .._tree.rule import Container, Inner, OwnMethod, Rule

_LABEL = "fVDB adapter"
_PARTS = [Inner(name, f".{name}") for name in ("jdata", "joffsets", "jidx", "jlidx")]


class _MoveThenCast(Method):
    """Its `to` takes a device or a dtype, never both, and would cast integers too."""

    def __call__(self, obj: Any, target: Any, **offered: Any) -> Any:
        moved = obj.to(target)
        if offered["dtype"] is not None and moved.dtype.is_floating_point:
            moved = moved.to(offered["dtype"])
        return _like(obj, moved)


def find(cls: type, base: type, operation: Operation) -> Rule | None:
    if base is not JaggedTensor:
        return None
    # Only the data can be replaced, and only on its own device.
    keys = _PARTS if operation == "record_stream" else _PARTS[:1]
    parts = Container(
        _LABEL,
        lambda obj: {key: getattr(obj, key.name) for key in keys},
        lambda obj, parts: _like(obj, obj.jagged_like(parts[_PARTS[0]])),
    )
    return (
        OwnMethod(_LABEL, _MoveThenCast("to", "", {"dtype": True}), parts)
        if operation == "to"
        else parts
    )


def _like(obj: Any, result: Any) -> Any:
    """`result`, with the class and attributes of `obj`."""
    new = object.__new__(type(obj))
    vars(new).update(vars(obj) | vars(result))
    return new
