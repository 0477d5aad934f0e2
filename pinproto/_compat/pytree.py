"""The classes registered with torch's pytree."""

from __future__ import annotations

from torch.utils._pytree import SUPPORTED_NODES

PYTREE_NODES = SUPPORTED_NODES
