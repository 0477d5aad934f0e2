"""Into tensors that exist already."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from .._compat.transfer import copy_all, is_transforming, moving_bytes
from .._devices import selected
from . import limits
from .convert import NO_CAST
from .download import download
from .packing import BATCHED_DTYPES
from .single import Blame, is_ordinary, wait_for
from .upload import upload_packs


def copy_into(
    targets: list[Tensor], sources: list[Tensor], non_blocking: bool, blame: Blame
) -> None:
    """Write each source to its target, which has its shape. No gradient is tracked.

    Every target gets what its source held before the call. `blame` is told of the source.
    """
    routes: defaultdict[tuple[torch.device, torch.device], list[int]] = defaultdict(list)
    for index, (target, source) in enumerate(zip(targets, sources, strict=True)):
        if target is not source:
            routes[source.device, target.device].append(index)
    with torch.no_grad():
        written = {device for _, device in routes}
        if any(origin in written for origin, _ in routes):
            sources = _apart_from(targets, sources)
        for (origin, device), indexes in routes.items():
            route = _Route([targets[i] for i in indexes], [sources[i] for i in indexes], blame)
            if device.type == "cuda" and origin != device:
                route.upload(device, may_wait=not non_blocking)
            elif device.type == "cpu" and origin.type == "cuda":
                route.download()
            else:
                route.copy_directly()
    if not non_blocking:
        for origin, device in routes:
            if origin.type == "cpu" and device.type == "cuda":
                wait_for(device.index)


def _apart_from(targets: list[Tensor], sources: list[Tensor]) -> list[Tensor]:
    """The sources, with a copy in place of each that a write to a target could change."""
    if is_transforming():
        return sources
    # A storage's Python object lives as long as the storage does.
    written = {
        id(target.untyped_storage())
        for target, source in zip(targets, sources, strict=True)
        if target is not source and is_ordinary(target)
    }
    return [
        source.clone()
        if is_ordinary(source) and id(source.untyped_storage()) in written
        else source
        for source in sources
    ]


class _Route:
    """The pairs that go from one device to one device."""

    def __init__(self, targets: list[Tensor], sources: list[Tensor], blame: Blame) -> None:
        self.targets, self.sources, self.blame = targets, sources, blame

    def upload(self, gpu: torch.device, may_wait: bool) -> None:
        left = set(range(len(self.sources)))
        if len(left) >= limits.MIN_TENSORS and not is_transforming():
            with selected(gpu):
                with moving_bytes():
                    arrived = [
                        (pack.indexes, pack.views(flat))
                        for pack, flat in upload_packs(self.sources, gpu, NO_CAST, may_wait)
                    ]
                for indexes, views in arrived:
                    self._write_all(indexes, views)
                    left.difference_update(indexes)
        for index in sorted(left):
            self._write(index, self.sources[index], non_blocking=True)

    def download(self) -> None:
        small = [
            index
            for index, source in enumerate(self.sources)
            if is_ordinary(source) and source.nbytes <= limits.SMALL_BYTES
        ]
        self._write_all(small, download([self.sources[i] for i in small], NO_CAST, self.blame))
        for index in sorted(set(range(len(self.sources))).difference(small)):
            self._write(index, self.sources[index])

    def copy_directly(self) -> None:
        self._write_all(range(len(self.sources)), self.sources)

    def _write_all(self, indexes: Iterable[int], values: Iterable[Tensor]) -> None:
        # Older releases' batched kernel writes every target as if it had the first one's dtype.
        by_dtypes: defaultdict[tuple[torch.dtype, ...], dict[int, Tensor]] = defaultdict(dict)
        for index, value in zip(indexes, values, strict=True):
            by_dtypes[self.targets[index].dtype, value.dtype][index] = value
        for dtypes, group in by_dtypes.items():
            if not (BATCHED_DTYPES.issuperset(dtypes) and self._write_together(group)):
                for index, value in group.items():
                    self._write(index, value)

    def _write_together(self, values: dict[int, Tensor]) -> bool:
        targets, sources = [self.targets[i] for i in values], list(values.values())
        if not all(type(tensor) is Tensor for tensor in targets + sources):
            return False
        try:
            copy_all(targets, sources)
        except RuntimeError:
            return False  # one at a time then tells whom to blame
        return True

    def _write(self, index: int, value: Tensor, non_blocking: bool = False) -> None:
        try:
            self.targets[index].copy_(value, non_blocking)
        except Exception as error:
            self.blame(error, self.sources[index])
            raise
