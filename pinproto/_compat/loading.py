"""The parts of torch's loader that ours must share to give the same batches and draws."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import Any

import torch
from torch.utils import data

# Looked into only on use, so that a name that is missing costs one feature and not the import.
_utils: Any = getattr(data, "_utils", None)
is_profiling: Callable[[], bool] = getattr(torch.autograd, "_profiler_enabled", bool)


def index_sampler(loader: data.DataLoader[Any]) -> Iterable[Any]:
    """The batch sampler, or else the sampler. Subclasses override the property to change it."""
    sampler: Iterable[Any] = loader._index_sampler
    return sampler


def reported_length(loader: data.DataLoader[Any]) -> int | None:
    """What an iterable dataset's `__len__` said when the loader's length was last asked for."""
    return getattr(loader, "_IterableDataset_len_called", None)


def set_worker_info(worker_id: int, workers: int, seed: int, dataset: object) -> None:
    """Set what `get_worker_info()` returns. Only for a worker process of our own."""
    info = _utils.worker.WorkerInfo(id=worker_id, num_workers=workers, seed=seed, dataset=dataset)
    _utils.worker._worker_info = info


def numpy_seed(base_seed: int, worker_id: int) -> list[int]:
    """What torch's worker seeds NumPy with."""
    state: list[int] = _utils.worker._generate_state(base_seed, worker_id)
    return state


def collate_with(samples: Any, stack: Callable[..., Any]) -> Any:
    """`default_collate`, with `stack` in place of torch's own way to stack tensors."""
    table = dict(_utils.collate.default_collate_fn_map)
    if table.get(torch.Tensor) is _utils.collate.collate_tensor_fn:
        table[torch.Tensor] = stack
    return _utils.collate.collate(samples, collate_fn_map=table)


def stock_stack(batch: Any) -> Any:
    return _utils.collate.collate_tensor_fn(batch)


class Caller(Enum):
    """Who called a collate function."""

    WORKER_LOOP = auto()  # a worker of torch's or torchdata's, which queues the result
    FETCHER = auto()  # the same code, outside a worker
    OTHER = auto()


def caller_of_collate() -> tuple[Caller, bool]:
    """Who called the calling function, and whether it passed a list of samples to batch.

    Another library's loader tells its collate function neither, so they are read off the stack.
    """
    frame = sys._getframe(1).f_back
    fetcher = frame.f_locals.get("self") if frame and frame.f_code.co_name == "fetch" else None
    if frame is None or not isinstance(fetcher, _utils.fetch._BaseDatasetFetcher):
        return Caller.OTHER, True
    in_loop = frame.f_back is not None and frame.f_back.f_code.co_name == "_worker_loop"
    return Caller.WORKER_LOOP if in_loop else Caller.FETCHER, fetcher.auto_collation


def gpu_in_use(current: torch.device) -> torch.device:
    """`current`, unless only another GPU has a context. Torch's pin thread picks in this way."""
    has_context = getattr(torch._C, "_cuda_hasPrimaryContext", None)
    indexes = filter(has_context, (current.index, *range(torch.cuda.device_count())))
    return torch.device("cuda", next(indexes, current.index)) if has_context else current
