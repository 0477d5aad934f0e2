"""Batches of graphs, by PyG's own `Batch`, with checks for what that would drop."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from torch import Tensor
from torch_geometric.data import Batch
from torch_geometric.data.data import BaseData

from .. import collate, register
from .._compat.workers import as_if_in_no_worker
from ..fields import Flat

_MADE_BY_BATCH = ("batch", "ptr", "num_nodes")


def register_hooks() -> None:
    register(BaseData, collate=_collate, select=_select, concat=_concat, size=_size)


def _keys(graph: Any) -> set[tuple[Any, str]]:
    return {(store._key, name) for store in graph.stores for name in store._mapping}


def _collate(graphs: list[Any], follow: list[str] | None = None) -> Any:
    expected = _keys(graphs[0])
    for position, graph in enumerate(graphs):
        if (keys := _keys(graph)) != expected:
            store, name = key = min(keys ^ expected, key=str)
            has, lacks = (position, 0) if key in keys else (0, position)
            raise ValueError(
                f"graph {has} has {name!r}{f' in {store!r}' if store else ''}, but graph {lacks} "
                f"does not. Give it to every graph, empty if need be, or use PerSample()."
            )
    _check_dtypes(graphs)
    with as_if_in_no_worker():
        return Batch.from_data_list(graphs, follow_batch=follow)


def _check_dtypes(graphs: list[Any]) -> None:
    """PyG lets torch promote, which rounds a large integer among floats."""
    columns = defaultdict(list)
    for graph in graphs:
        for store in graph.stores:
            for name, value in store._mapping.items():
                if type(value) is Tensor:
                    columns[name if store._key is None else (store._key, name)].append(value)
    for key, values in columns.items():
        if len({value.dtype for value in values}) > 1:
            collate([{key: value.flatten()} for value in values], {(key,): Flat()})


def _size(batch: Any) -> int:
    """Also checks that PyG knows which rows of each attribute are whose."""
    if not hasattr(batch, "_slice_dict"):
        raise TypeError(
            f"this {type(batch).__name__} is not a batch of graphs. Make one with "
            f"pinproto.collate, or give the field PerSample() or Shared()."
        )
    made = {*_MADE_BY_BATCH, *(f"{n}_{s}" for n in _followed(batch) for s in ("batch", "ptr"))}
    for store in batch.stores:
        slices = batch._slice_dict if store._key is None else batch._slice_dict.get(store._key, {})
        for name, value in store._mapping.items():
            if name not in made and not _fits(value, slices.get(name)):
                raise ValueError(
                    f"{name!r} was set after the graphs were batched, so PyG does not know which "
                    f"rows are whose. Keep it beside the graphs, as a Flat(counts=...) field."
                )
    return int(batch.num_graphs)


def _fits(value: Any, bounds: Any) -> bool:
    if isinstance(value, Tensor) and isinstance(bounds, Tensor) and bounds.dim() == 1:
        return int(bounds[-1]) in value.shape
    return bounds is not None


def _followed(batch: Any) -> list[str]:
    """The `follow_batch` that it was made with."""
    keys = _keys(batch)
    return [n for s, n in keys if (s, f"{n}_batch") in keys and (s, f"{n}_ptr") in keys]


def _select(batch: Any, index: int | list[int]) -> Any:
    if isinstance(index, int):
        return batch.get_example(index)
    if not index:
        raise ValueError("PyG has no batch of no graphs")
    return _collate(batch.index_select(index), _followed(batch))


def _concat(batches: list[Any]) -> Any:
    return _collate([g for batch in batches for g in batch.to_data_list()], _followed(batches[0]))
