"""transformers' `Trainer`, on pinproto's loader."""

from __future__ import annotations

from typing import Any

import transformers
from accelerate.data_loader import DataLoaderShard
from torch.utils import data

from .accelerate import with_our_loader

__all__ = ["Trainer"]


class Trainer(transformers.Trainer):
    """`transformers.Trainer`, with the same arguments and the same batches.

    Its loaders hand batches over from their workers in shared slots, and upload them ahead.

    Examples:
        To speed up a subclass of `transformers.Trainer`, put this class before it:

        >>> import transformers
        >>> from pinproto.frameworks.transformers import Trainer
        >>> class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer): ...
    """

    def get_train_dataloader(self, *args: Any, **kwargs: Any) -> data.DataLoader[Any]:
        return _faster(super().get_train_dataloader(*args, **kwargs))

    def get_resumed_dataloader(self, *args: Any, **kwargs: Any) -> data.DataLoader[Any]:
        return _faster(super().get_resumed_dataloader(*args, **kwargs))

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> data.DataLoader[Any]:
        return _faster(super().get_eval_dataloader(*args, **kwargs))

    def get_test_dataloader(self, *args: Any, **kwargs: Any) -> data.DataLoader[Any]:
        return _faster(super().get_test_dataloader(*args, **kwargs))


def _faster(prepared: object) -> data.DataLoader[Any]:
    # The other kind joins several batches on one process, and moves the result.
    device = prepared.device if isinstance(prepared, DataLoaderShard) else None
    is_gpu = device is not None and device.type == "cuda"
    return with_our_loader(prepared, device=device if is_gpu else None)
