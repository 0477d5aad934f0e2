"""fVDB's `JaggedTensor`. `GridBatch` exposes no tensors, so its own `to` moves it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from fvdb import JaggedTensor

from .. import register
from ..extend import Inner, RecordOnly, unbatchable

_CONTENTS = Inner("contents", holds_attributes=True)
_INDICES = Inner("indices")


class _Contents:
    """The data, which can be replaced only on its own device. Only fVDB can move the indices."""

    def __init__(self, jagged: Any) -> None:
        self.jdata = jdata = jagged.jdata
        # A function, which pinproto does not look inside, so that it finds the data only once.
        self.around: Callable[[Any], Any] = lambda data: (
            jagged if data is jdata else jagged.jagged_like(data)
        )

    def to(self, device: torch.device, dtype: torch.dtype | None = None) -> _Contents:
        # Its `to` takes a device or a dtype, never both, and would cast integers too.
        moved = self.around(self.jdata).to(device)
        if dtype is not None and moved.dtype.is_floating_point:
            moved = moved.to(dtype)
        return _Contents(moved)


def register_types() -> None:
    refused: dict[str, Any] = dict.fromkeys(("collate", "select", "concat"), unbatchable)
    register(JaggedTensor, split=_split, join=_join, **refused)
    register("fvdb.GridBatch", **refused)


def _split(obj: Any) -> dict[Any, Any]:
    return {_CONTENTS: _Contents(obj), _INDICES: RecordOnly((obj.joffsets, obj.jidx, obj.jlidx))}


def _join(obj: Any, parts: dict[Any, Any]) -> Any:
    contents = parts[_CONTENTS]
    new = object.__new__(type(obj))
    vars(new).update(vars(obj) | vars(contents.around(contents.jdata)))
    return new
