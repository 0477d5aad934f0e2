"""What other libraries learn from `get_worker_info()`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace

from . import private

_worker = private("torch.utils.data._utils.worker", SimpleNamespace())


@contextmanager
def as_if_in_no_worker() -> Iterator[None]:
    """For a library's collate function, which in a worker makes a new shared file per tensor."""
    info = getattr(_worker, "_worker_info", None)
    _worker._worker_info = None
    try:
        yield
    finally:
        _worker._worker_info = info
