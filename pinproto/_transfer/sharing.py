"""`keep_sharing`: repeated tensors stay one object, and views stay views of one storage."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat.transfer import is_transforming
from .convert import Cast
from .single import Blame, is_ordinary, span


class _View(NamedTuple):
    start: int
    end: int
    tensor: Tensor


class SharedViews:
    """A list of tensors reduced to the `distinct` ones to move, with their `cast` and `blame`."""

    def __init__(self, tensors: list[Tensor], cast: Cast, blame: Blame) -> None:
        self._blame = blame
        # A tensor that keeps its dtype cannot share memory with one that is cast.
        self._keys = [
            (id(tensor), index in cast.exempt and tensor.is_floating_point())
            for index, tensor in enumerate(tensors)
        ]
        by_key = dict(zip(self._keys, tensors, strict=True))
        self.distinct: list[Tensor] = []
        self._runs: list[list[_View]] = []  # for each of `distinct`; empty if it is no stretch
        self._add([tensor for (_, exempt), tensor in by_key.items() if not exempt])
        first_exempt = len(self.distinct)
        self._add([tensor for (_, exempt), tensor in by_key.items() if exempt])
        self.cast = Cast(cast.dtype, frozenset(range(first_exempt, len(self.distinct))))

    def blame(self, error: BaseException, tensor: Tensor) -> None:
        for distinct, run in zip(self.distinct, self._runs, strict=True):
            if distinct is tensor:
                return self._blame(error, run[0].tensor if run else tensor)

    def restore(self, moved: list[Tensor]) -> list[Tensor]:
        """The whole list, given `distinct` after the move."""
        results = {}
        for index, (before, after) in enumerate(zip(self.distinct, moved, strict=True)):
            exempt, run = index in self.cast.exempt, self._runs[index]
            results[id(before), exempt] = after
            for start, _, tensor in run:
                results[id(tensor), exempt] = (
                    tensor
                    if after is before
                    else after.as_strided(tensor.shape, tensor.stride(), start - run[0].start)
                )
        return [results[key] for key in self._keys]

    def _add(self, tensors: list[Tensor]) -> None:
        alone = {id(tensor): tensor for tensor in tensors}
        for views in _by_storage(() if is_transforming() else tensors):
            for run in _shared_runs(views):
                start, end = run[0].start, max(view.end for view in run)
                self.distinct.append(run[0].tensor.as_strided((end - start,), (1,), start))
                self._runs.append(run)
                for view in run:
                    del alone[id(view.tensor)]
        self.distinct += alone.values()
        self._runs += [[]] * len(alone)


def _by_storage(tensors: Iterable[Tensor]) -> Iterator[list[_View]]:
    groups: defaultdict[Any, list[_View]] = defaultdict(list)
    tracking = torch.is_grad_enabled()
    for tensor in tensors:
        # A gradient must flow back through the view itself, which a shared copy would bypass.
        if is_ordinary(tensor) and tensor.numel() and not (tracking and tensor.requires_grad):
            storage = id(tensor.untyped_storage())  # the object lives as long as the storage
            start = int(tensor.storage_offset())
            key = storage, tensor.dtype, tensor.is_conj(), tensor.is_neg()
            groups[key].append(_View(start, start + span(tensor), tensor))
    return (sorted(views, key=lambda view: view.start) for views in groups.values())


def _shared_runs(views: list[_View]) -> Iterator[list[_View]]:
    """All the views if they fill most of their stretch, or else each gapless run that does."""
    if _worth_sharing(views):
        yield views
        return
    runs: list[list[_View]] = []
    end = -1
    for view in views:
        if view.start > end:
            runs.append([])
        runs[-1].append(view)
        end = max(end, view.end)
    yield from filter(_worth_sharing, runs)


def _worth_sharing(views: list[_View]) -> bool:
    distinct = {(v.start, v.tensor.shape, v.tensor.stride()): v for v in views}.values()
    filled = sum(min(view.tensor.numel(), view.end - view.start) for view in distinct)
    return len(views) > 1 and 2 * filled > max(view.end for view in views) - views[0].start
