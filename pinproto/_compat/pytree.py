"""The classes registered with torch's pytree."""

from __future__ import annotations

from typing import Any

from . import private

PYTREE_NODES: dict[type, Any] = private("torch.utils._pytree:SUPPORTED_NODES", {})
