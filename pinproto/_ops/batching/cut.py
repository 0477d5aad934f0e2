"""Takes a batch apart: into samples, into microbatches, or down to a selection."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar, overload

from torch import Tensor

from ...fields import Fields
from .cutter import Cutter
from .divisions import Runs, Samples, Selection
from .walk import (
    scope_of,
)

T = TypeVar("T")
K = TypeVar("K")


@overload
def uncollate(batch: dict[K, Any], fields: Fields | None = None) -> list[dict[K, Any]]: ...
@overload
def uncollate(batch: Sequence[Any], fields: Fields | None = None) -> list[Any]: ...
@overload
def uncollate(batch: T, fields: Fields | None = None) -> list[T]: ...
def uncollate(batch: Any, fields: Fields | None = None) -> list[Any]:
    """Take a batch apart into its samples. Their tensors are views of the batch's.

    Args:
        batch: A batch from `collate`, or from anywhere else, such as a model's outputs.
        fields: Policies for the fields that are not simply stacked.

    Returns:
        The samples, without the siblings that policies filled, and so without their padding.

    Raises:
        TypeError: A policy does not fit its field, or a type needs a hook.
        ValueError: The fields disagree about the number of samples.

    Examples:
        >>> import torch, pinproto
        >>> pinproto.uncollate({"y": torch.tensor([7, 8]), "name": ["a", "b"]})
        [{'y': tensor(7), 'name': 'a'}, {'y': tensor(8), 'name': 'b'}]
    """
    return Cutter(scope_of(fields), Samples(), batch).run()


def select(batch: T, index: slice | Sequence[int] | Tensor, fields: Fields | None = None) -> T:
    """Take some of a batch's samples, as a batch. Gradients flow back to `batch`.

    Args:
        batch: Any batch.
        index: A slice, or a list, tensor or array of positions or of one boolean per sample.
        fields: Policies for the fields that are not simply stacked.

    Returns:
        A batch of the same class. A slice with a step of 1 gives views, and others give copies.

    Raises:
        IndexError: A position is out of range, or a mask is of the wrong length.
        TypeError: `index` is of another kind, a policy does not fit, or a type needs a hook.
        ValueError: The fields disagree about the number of samples.

    Examples:
        >>> import torch, pinproto
        >>> batch = {"y": torch.tensor([7, 8, 9]), "name": ["a", "b", "c"]}
        >>> pinproto.select(batch, batch["y"] != 8)
        {'y': tensor([7, 9]), 'name': ['a', 'c']}
    """
    selected: T = Cutter(scope_of(fields), Selection(index), batch).run(1)[0]
    return selected


def microbatches(batch: T, size: int, fields: Fields | None = None) -> list[T]:
    """Cut a batch into batches of `size` samples, and a last one of the rest.

    Args:
        batch: Any batch.
        size: The number of samples in each.
        fields: Policies for the fields that are not simply stacked.

    Returns:
        Batches of the same class, whose tensors are views. Gradients flow back to `batch`.

    Raises:
        TypeError: A policy does not fit its field, or a type needs a hook.
        ValueError: `size` is less than 1, or the fields disagree about the number of samples.

    Examples:
        >>> import torch, pinproto
        >>> pinproto.microbatches({"y": torch.tensor([7, 8, 9]), "name": ["a", "b", "c"]}, 2)
        [{'y': tensor([7, 8]), 'name': ['a', 'b']}, {'y': tensor([9]), 'name': ['c']}]
    """
    return Cutter(scope_of(fields), Runs(size), batch).run()
