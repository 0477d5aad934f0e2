"""Warnings that point at the user's own line."""

from __future__ import annotations

import sys
import warnings
from types import FrameType


def warn_caller(message: str) -> None:
    """Warn at the first frame outside this package."""
    level = 1
    frame: FrameType | None = sys._getframe()
    # `skip_file_prefixes` does this from Python 3.12 on.
    while frame is not None and frame.f_globals.get("__name__", "").startswith("pinproto."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)
