"""Keeps pinproto's loader at work inside one that accelerate has prepared."""

from __future__ import annotations

from typing import Any

from accelerate import Accelerator
from accelerate.data_loader import IterableDatasetShard
from torch.utils import data

from .._loader.loader import DataLoader
from .._loader.stateful import StatefulDataLoader

__all__ = ["prepare"]

_TORCH_OPTIONS = (
    "num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "generator",
    "multiprocessing_context", "prefetch_factor", "persistent_workers", "in_order",
)  # fmt: skip


def prepare(accelerator: Accelerator, loader: DataLoader[Any]) -> data.DataLoader[Any]:
    """Like `accelerator.prepare(loader)`, which would put torch's loader in the place of ours.

    Args:
        accelerator: It still shares out the batches, and sees the end of each epoch.
        loader: Its `seed`, `fields`, `dtype` and `skip` stay in force, and the result has its
            `stats`. Its batches go to its `device`, or else to the accelerator's.

    Returns:
        accelerate's loader, which reads from a pinproto loader.

    Raises:
        TypeError: If `loader` is not a `pinproto.DataLoader`, or is a `StatefulDataLoader`.
        ValueError: If the accelerator was told to use torchdata's stateful loader, or if it
            dispatches batches from one process and `loader` has `dtype` or `skip`.

    Examples:
        >>> import accelerate, pinproto
        >>> from pinproto.frameworks.accelerate import prepare
        >>> loader = prepare(accelerate.Accelerator(), pinproto.DataLoader(range(4), 2))
        >>> [batch.tolist() for batch in loader], loader.stats().batches
        ([[0, 1], [2, 3]], 2)
    """
    if not isinstance(loader, DataLoader) or isinstance(loader, StatefulDataLoader):
        raise TypeError(
            f"prepare takes a pinproto.DataLoader, not a {type(loader).__name__}. To resume under "
            "accelerate, use its skip_first_batches."
        )
    if accelerator.use_stateful_dataloader:
        raise ValueError("with use_stateful_dataloader=True, call accelerator.prepare(loader)")
    # Only a loader that reads on every process can leave the move to us.
    dispatches = accelerator.dispatch_batches
    if dispatches is None:
        is_stream = isinstance(loader.dataset, data.IterableDataset)
        dispatches = is_stream and accelerator.device_placement
    if dispatches and (loader.dtype is not None or loader.skip):
        raise ValueError(
            "accelerate moves whole batches when it dispatches them, so dtype and skip need "
            "DataLoaderConfiguration(dispatch_batches=False)"
        )
    # accelerate's own move would take along what must stay behind. Otherwise it has nothing to do,
    # except in a loader that `skip_first_batches` makes from this one.
    holds_back = bool(loader.fields or loader.skip or loader.device is not None)
    placement = False if holds_back and not dispatches else None
    prepared: data.DataLoader[Any] = accelerator.prepare_data_loader(loader, placement)
    options: dict[str, Any] = {
        "seed": loader.seed,
        "fields": loader.fields,
        "pin_memory_map": loader.pin_memory_map,
    }
    if not dispatches and (loader.device is not None or accelerator.device_placement):
        device = accelerator.device if loader.device is None else loader.device
        options |= {"device": device, "dtype": loader.dtype, "skip": loader.skip}
    with_our_loader(prepared, **options)
    inner = getattr(prepared, "base_dataloader", None)
    if isinstance(inner, DataLoader):
        inner._ranks_split_one_stream = isinstance(inner.dataset, IterableDatasetShard)
        if inner.batch_size is None and inner.batch_sampler is not None:
            inner._epochs = loader._epochs  # accelerate's `set_epoch` goes to that loader's sampler
    return prepared


def with_our_loader(prepared: Any, **options: Any) -> data.DataLoader[Any]:
    """Replace the stock loader inside `prepared`. Any other kind of loader stays."""
    stock = getattr(prepared, "base_dataloader", None)
    if type(stock) is data.DataLoader:
        options |= {name: getattr(stock, name) for name in _TORCH_OPTIONS}
        if isinstance(stock.dataset, data.IterableDataset):
            options |= {"batch_size": stock.batch_size, "drop_last": stock.drop_last}
        elif stock.batch_sampler is None:
            options |= {"batch_size": None, "sampler": stock.sampler}
        elif stock.batch_size is None:
            options |= {"batch_sampler": stock.batch_sampler}
        else:
            options |= {"batch_size": stock.batch_size, "sampler": stock.sampler}
        prepared.base_dataloader = DataLoader(stock.dataset, **options)
    loader: data.DataLoader[Any] = prepared
    return loader
