"""The options of PyG's loader, on pinproto's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch_geometric.loader.dataloader import Collater

from .._compat.workers import as_if_in_no_worker

__all__ = ["Collate"]


@dataclass(frozen=True)
class Collate:
    """The collate function of PyG's loader, without its shared file for every tensor.

    `pinproto.DataLoader` batches graphs by itself, so this is only for the two options.

    Args:
        follow_batch: For each of these attributes, the batch says which graph a row is from.
        exclude_keys: Attributes to leave out.

    Examples:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from pinproto.frameworks.torch_geometric import Collate
        >>> Collate(follow_batch=["x"])([Data(torch.ones(2, 1)), Data(torch.ones(1, 1))]).x_batch
        tensor([0, 0, 1])
    """

    follow_batch: Sequence[str] | None = None
    exclude_keys: Sequence[str] | None = None

    def __call__(self, samples: Sequence[Any]) -> Any:
        with as_if_in_no_worker():
            return Collater(samples, self.follow_batch, self.exclude_keys)(samples)
