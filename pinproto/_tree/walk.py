"""The interface that `_pipeline.side_stream` still uses."""

from __future__ import annotations

from typing import Any

from .flatten import Flat
from .selectors import Scope


class Walk(Flat):
    def __init__(self, batch: Any, operation: Any, there: Any, skip: Any) -> None:
        super().__init__(batch, operation, there, Scope.of(None, skip or ()) or None)
        self.objects = self.calls

    def call_methods(self, call_one: Any) -> None:
        super().call_methods(lambda call: call_one(call.method, call.obj))
