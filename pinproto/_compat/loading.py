"""The parts of torch's loader."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map

COLLATE_FNS: dict[Any, Any] = default_collate_fn_map
stock_stack: Callable[..., Any] = collate_tensor_fn


def result_goes_to_queue() -> bool:
    """Whether the calling collate function returns straight to a loader's worker loop."""
    fetch = sys._getframe(1).f_back
    loop = fetch and fetch.f_back
    return loop is not None and loop.f_code.co_name == "_worker_loop"
