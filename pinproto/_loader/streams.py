"""What the loader must know of a streaming dataset from `datasets`, to resume it exactly."""

from __future__ import annotations

import sys
from typing import Any

from .messages import Stateful


def is_hub_stream(dataset: object) -> bool:
    """Its order depends on `set_epoch`, which reaches running workers too, and on nothing else."""
    module = sys.modules.get("datasets.iterable_dataset")
    return module is not None and isinstance(dataset, module.IterableDataset)


def has_exact_state(dataset: Any) -> bool:
    """Whether loading its state loses no sample. If not, a resume must read the pass again."""
    if is_hub_stream(dataset):
        return _can_be_restored(getattr(dataset, "_ex_iterable", None))
    return isinstance(dataset, Stateful)


def remembers_passes(dataset: object) -> bool:
    """Whether a pass may depend on those that the same copy made before it."""
    return isinstance(dataset, Stateful) and not is_hub_stream(dataset)


def forget_loaded_state(dataset: Any) -> None:
    """Otherwise each later pass would start there too, until the dataset's epoch changed."""
    if is_hub_stream(dataset):
        dataset.load_state_dict({})


def _can_be_restored(step: Any) -> bool:
    # The samples in a shuffle buffer are not in the state. The state of a concatenation does not
    # load in a worker, which has fewer of its parts.
    module = sys.modules["datasets.iterable_dataset"]
    concatenation = getattr(module, "VerticallyConcatenatedMultiSourcesExamplesIterable", ())
    if step is None or hasattr(step, "buffer_size") or isinstance(step, concatenation):
        return False
    inputs = [step.ex_iterable] if hasattr(step, "ex_iterable") else []
    return all(map(_can_be_restored, [*inputs, *getattr(step, "ex_iterables", ())]))
