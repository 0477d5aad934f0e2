"""Seeds MONAI's transforms, which own their generators. Its loader does, and torch's does not.

Every worker starts with a copy of those generators, so left alone they give the same augmentations
in each worker and in each epoch. Nothing here imports MONAI unless the program already has.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from torch.utils import data

from .messages import Job
from .reach import reachable


def random_transforms(job: Job) -> list[Any]:
    """The objects with a MONAI generator that the dataset and the collate function lead to."""
    if (module := sys.modules.get("monai.transforms.transform")) is None:
        return []
    return [
        part
        for part in reachable([job.dataset, job.collate_fn])
        # A stream seeds itself alike in every worker, so that they agree on their shares.
        if issubclass(type(part), module.Randomizable)
        and not isinstance(part, data.IterableDataset)
    ]


def seed_transforms(job: Job, worker_seed: int) -> None:
    """In a worker, give the draws of MONAI's own loader, and new ones where it reaches none."""
    if transforms := random_transforms(job):
        generator = import_module("numpy.random").RandomState(divmod(worker_seed, 1 << 32))
        for transform in transforms:
            transform.R = generator
        import_module("monai.data.utils").set_rnd(job.dataset, seed=worker_seed)


@contextmanager
def drawing_from_numpy(transforms: Sequence[Any]) -> Iterator[None]:
    """Lend them NumPy's global generator, which is seeded for each sample anyway."""
    own = [transform.R for transform in transforms]
    for transform in transforms:
        transform.R = sys.modules["numpy.random"].random.__self__
    try:
        yield
    finally:
        for transform, generator in zip(transforms, own, strict=True):
            transform.R = generator
