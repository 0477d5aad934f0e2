"""`Data`, `HeteroData`, `TemporalData`, their batches, `EdgeIndex` and `Index`."""

from __future__ import annotations

import copy
from typing import Any

from torch_geometric import EdgeIndex, Index
from torch_geometric.data import HeteroData
from torch_geometric.data.data import BaseData
from torch_geometric.data.storage import BaseStorage

from .. import register
from ..extend import Inner
from . import torch_geometric_batches

_GLOBAL_STORE = Inner("global store", holds_attributes=True)
_INDEX_PARTS = [
    Inner(name, f".{name}")
    for name in ("_data", "_indptr", "_T_perm", "_T_index", "_T_indptr", "_value")
]


def register_types() -> None:
    torch_geometric_batches.register_hooks()
    register(HeteroData, split=_split_stores, join=_join_stores)
    register(BaseData, split=lambda obj: obj.stores[0]._mapping, join=_join_store)
    register(BaseStorage, split=lambda store: store._mapping, join=_join_bare_store)
    register(EdgeIndex, split=_split_index, join=_join_index)
    register(Index, split=_split_index, join=_join_index)


# A batch's slice tables are private to its stores, and stay on the host as with PyG's own `to`.
def _join_store(obj: Any, parts: dict[Any, Any]) -> Any:
    return _join_stores(obj, {_GLOBAL_STORE: parts})


def _join_bare_store(store: Any, parts: dict[Any, Any]) -> Any:
    new = copy.copy(store)
    new._mapping.update(parts)
    return new


def _split_stores(obj: Any) -> dict[Any, Any]:
    return {_GLOBAL_STORE if s._key is None else s._key: s._mapping for s in obj.stores}


def _join_stores(obj: Any, parts: dict[Any, Any]) -> Any:
    new = copy.copy(obj)
    for store, items in zip(new.stores, parts.values(), strict=True):
        store._mapping.update(items)
    return new


def _split_index(obj: Any) -> dict[Any, Any]:
    state = vars(obj)
    return {key: state[key.name] for key in _INDEX_PARTS if key.name in state}


def _join_index(obj: Any, parts: dict[Any, Any]) -> Any:
    base: Any = EdgeIndex if isinstance(obj, EdgeIndex) else Index
    new = base.__new__(type(obj), parts[_INDEX_PARTS[0]])
    vars(new).update(vars(obj), **{key.name: part for key, part in parts.items()})
    return new
