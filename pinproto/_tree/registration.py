"""What one call of `register` says of a type."""

from __future__ import annotations

import enum
import inspect
import sys
from abc import ABCMeta
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, TypeAlias

from .methods import parameters_of
from .selectors import NO_FIELDS, Scope

Split: TypeAlias = Callable[[Any], Mapping[Any, Any]]
Join: TypeAlias = Callable[[Any, dict[Any, Any]], Any]
Collate: TypeAlias = Callable[..., Any]
Select: TypeAlias = Callable[..., Any]
Concat: TypeAlias = Callable[..., Any]
Size: TypeAlias = Callable[[Any], int]


class Rank(enum.IntEnum):
    """Who registered. For one class, the highest wins, whatever came first."""

    BUILT_IN = 0
    PLUGIN = 1
    USER = 2


class Hooks(NamedTuple):
    """What a class, or its nearest base, registered for the batch operations."""

    fields: Scope = NO_FIELDS
    collate: Collate | None = None
    select: Select | None = None
    concat: Concat | None = None
    size: Size | None = None


@dataclass(frozen=True, eq=False)
class Registration:
    target: type | str
    split: Split | None
    join: Join | None
    hooks: Hooks
    rank: Rank = Rank.USER
    label: str = "registered"

    @property
    def names_parts(self) -> bool:
        """Hooks alone leave a class's parts as they were. No hooks at all means its attributes."""
        return self.split is not None or not any(self.hooks)

    def matches(self, cls: type) -> bool:
        """Whether it is for this very class, and not for a base."""
        target = self.target
        if isinstance(target, str):
            return _is_named(cls, target)
        if target is cls:
            return True
        is_abstract = isinstance(target, ABCMeta) and "__subclasshook__" in vars(target)
        return is_abstract and target not in cls.__mro__ and issubclass(cls, target)


def _is_named(cls: type, name: str) -> bool:
    """Match where the class is defined, or where an imported package exports it."""
    if not name.endswith(cls.__name__):
        return False
    if name == f"{cls.__module__}.{cls.__qualname__}":
        return True
    package, *path = name.split(".")
    if path[-1] != cls.__name__ or package not in sys.modules:
        return False
    exported: object = sys.modules[package]
    for step in path:
        exported = getattr(exported, step, None)
    return exported is cls


def check_signature(function: Callable[..., Any] | None, name: str, *arguments: str) -> None:
    try:
        # A built-in, such as `vars`, may have no signature.
        if function is not None and (parameters := parameters_of(function)) is not None:
            inspect.Signature(parameters).bind(*arguments)
    except TypeError as error:
        raise TypeError(
            f"{name} must be callable as {name}({', '.join(arguments)}): {error}"
        ) from None


def unbatchable(*arguments: object) -> NoReturn:
    """A hook that refuses, for a class whose fields cannot be batched or cut one by one.

    Examples:
        >>> import pinproto
        >>> @pinproto.register(collate=unbatchable)
        ... class Mesh:
        ...     pass
        >>> pinproto.collate([Mesh(), Mesh()])  # doctest: +IGNORE_EXCEPTION_DETAIL
        Traceback (most recent call last):
        TypeError: ...
    """
    raise TypeError("this type has no hook for that operation")
