"""`Data`, `HeteroData`, `TemporalData`, their batches, `EdgeIndex` and `Index`."""

from __future__ import annotations

import copy
from typing import Any

from torch_geometric import EdgeIndex, Index
from torch_geometric.data import HeteroData
from torch_geometric.data.data import BaseData
from torch_geometric.data.storage import BaseStorage

from .._tree.methods import Operation
from .._tree.rule import Container, Inner, Rule

_LABEL = "PyG adapter"
_GLOBAL_STORE = Inner("global store", holds_attributes=True)
_INDEX_PARTS = [
    Inner(name, f".{name}")
    for name in ("_data", "_indptr", "_T_perm", "_T_index", "_T_indptr", "_value")
]


def find(cls: type, base: type, operation: Operation) -> Rule | None:
    if base is HeteroData:
        return Container(_LABEL, _split_stores, _join_stores, by_attribute=False)
    if base is BaseData:
        return Container(_LABEL, lambda obj: dict(obj.stores[0]._mapping), _join_store)
    if base is BaseStorage:
        return Container(_LABEL, lambda store: dict(store._mapping), _join_bare_store)
    if base in (EdgeIndex, Index):
        return Container(_LABEL, _split_index, _join_index, is_tensor=True)
    return None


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
