"""`keep_sharing`: repeated tensors stay one object, and views stay views of one storage."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat.transfer import is_transforming
from .single import Blame, is_ordinary, span


class _View(NamedTuple):
    start: int
    end: int
    tensor: Tensor


def move_sharing(
    tensors: list[Tensor], move: Callable[[list[Tensor], Blame], list[Tensor]], blame: Blame
) -> list[Tensor]:
    alone = {id(tensor): tensor for tensor in tensors}
    with_storage = () if is_transforming() else alone.values()
    runs = [run for views in _by_storage(with_storage) for run in _shared_runs(views)]
    stretches = []
    for run in runs:
        start, end = run[0].start, max(view.end for view in run)
        stretches.append(run[0].tensor.as_strided((end - start,), (1,), start))
        for view in run:
            del alone[id(view.tensor)]
    firsts = {id(stretch): run[0].tensor for stretch, run in zip(stretches, runs, strict=True)}
    moved = move([*stretches, *alone.values()], lambda e, t: blame(e, firsts.get(id(t), t)))
    results = dict(zip(alone, moved[len(runs) :], strict=True))
    for run, before, after in zip(runs, stretches, moved, strict=False):
        for start, _, tensor in run:
            results[id(tensor)] = (
                tensor
                if after is before
                else after.as_strided(tensor.shape, tensor.stride(), start - run[0].start)
            )
    return [results[id(tensor)] for tensor in tensors]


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
