"""Seeds MONAI's transforms, which own their generators. Its loader does, and torch's does not.

Every worker starts with a copy of those generators, so left alone they give the same augmentations
in each worker and in each epoch. Nothing here imports MONAI unless the program already has.
"""

from __future__ import annotations

import gc
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from itertools import islice
from types import FunctionType
from typing import Any

from torch import Tensor
from torch.utils import data

from .._tree.search import NEVER_DATA, SCALARS
from .messages import Job

_FIRST_ITEMS = 64  # of a list or dict, which may be a whole dataset


def random_transforms(job: Job) -> list[Any]:
    """The objects with a MONAI generator that the dataset and the collate function lead to."""
    if (module := sys.modules.get("monai.transforms.transform")) is None:
        return []
    return [
        part
        for part in _reachable([job.dataset, job.collate_fn])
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


def _reachable(roots: list[object]) -> Iterator[object]:
    found = {id(root): root for root in roots}
    queue = deque(roots)
    while queue:
        yield (obj := queue.popleft())
        for part in _parts(obj):
            if type(part) not in SCALARS and id(part) not in found:
                found[id(part)] = part
                queue.append(part)


def _parts(obj: Any) -> Iterable[object]:
    cls = type(obj)
    if cls is FunctionType:  # such as `lambda sample: augment(sample)`
        parts = [obj.__globals__.get(name) for name in obj.__code__.co_names]
        parts += obj.__defaults__ or ()
        parts = [part for part in parts if callable(part) and type(part) is not FunctionType]
        for cell in obj.__closure__ or ():
            with suppress(ValueError):  # it is empty
                parts.append(cell.cell_contents)
        return parts
    if issubclass(cls, (*NEVER_DATA, Tensor)):
        return ()
    if cls not in (list, tuple, dict):
        return gc.get_referents(obj)[: _FIRST_ITEMS**2]
    items = obj.values() if cls is dict else obj
    first = list(islice(items, _FIRST_ITEMS))
    is_data = not any(callable(item) or issubclass(type(item), data.Dataset) for item in first)
    return first if is_data else list(items)
