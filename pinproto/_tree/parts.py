"""The plain dicts and lists that containers are split into."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from .handlers import Container, Parts

LONG = 8  # past this length, look for plain values in C before looping in Python
BUILT_INS: dict[type, Container] = {
    dict: Container("mapping", dict.copy, lambda obj, parts: parts, by_attribute=False),
    list: Container("sequence", list, lambda obj, parts: parts, by_attribute=False),
    tuple: Container("sequence", list, lambda obj, parts: tuple(parts), by_attribute=False),
}
_ROWS = frozenset({list, tuple})


def keys_to(root: list[Any], homes: set[int]) -> dict[int, tuple[Any, ...]]:
    """The keys from `root` to the dicts and lists inside it, by id, until `homes` are all found."""
    found: dict[int, tuple[Any, ...]] = {id(root): ()}
    queue: list[Parts] = [root]
    homes = homes - {id(root)}
    for parts in queue:
        if not homes:
            break
        for name, part in items_of(parts):
            if issubclass(type(part), (dict, list)) and id(part) not in found:
                found[id(part)] = (*found[id(parts)], name)
                homes.discard(id(part))
                queue.append(part)
    return found


def items_of(parts: Parts) -> Iterable[tuple[Any, Any]]:
    return dict.items(parts) if isinstance(parts, dict) else enumerate(parts)


def is_plain(items: Sequence[Any], plain: set[type]) -> bool:
    """Whether these are all plain values, or all rows of them."""
    if plain.issuperset(map(type, items)):
        return True
    return _ROWS.issuperset(map(type, items)) and plain.issuperset(
        map(type, chain.from_iterable(items))
    )
