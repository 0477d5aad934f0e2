"""The kinds of rule that a type can get."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from .methods import Method

Parts: TypeAlias = dict[Any, Any] | list[Any]


@dataclass(frozen=True, eq=False)
class Inner:
    """The key of a part that users do not name: `skip` never matches it, paths show `text`."""

    name: str
    text: str = ""
    holds_attributes: bool = False


# A tensor's own data. The walk takes whatever is under this key as a leaf.
DATA = Inner("data")


@dataclass(frozen=True, slots=True, eq=False)
class Container:
    """`split` returns a new dict or list. The walk edits it, then `join` may keep it."""

    label: str
    split: Callable[[Any], Parts]
    join: Callable[[Any, Any], Any]
    by_attribute: bool = True  # paths read `.name`, not `["name"]`
    is_tensor: bool = False  # comes back as it is when none of its parts changed


@dataclass(frozen=True, slots=True, eq=False)
class OwnMethod:
    """The object does the work itself."""

    label: str
    method: Method
    reentered: Container  # for when that method hands its object back to pinproto


@dataclass(frozen=True, slots=True, eq=False)
class PassThrough:
    label: str


PLAIN = PassThrough("plain value")
OPAQUE = PassThrough("passed through")  # may hide tensors in its attributes

Rule: TypeAlias = Container | OwnMethod | PassThrough
