"""The registrations, and the handlers that were worked out from them."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar, overload

from torch import Tensor

from .._compat.pytree import PYTREE_NODES
from ..fields import Fields
from .dispatch import Dispatch
from .handlers import OPAQUE, PLAIN, Handler, Operation
from .plugins import load_built_in, load_plugins, package_of
from .registration import (
    Collate,
    Concat,
    Hooks,
    Join,
    Rank,
    Registration,
    Select,
    Size,
    Split,
    check_signature,
)
from .search import SCALARS
from .selectors import Scope

C = TypeVar("C", bound=type)

_OPERATIONS: tuple[Operation, ...] = ("to", "pin_memory", "record_stream", "open", "map")
_CACHE_LIMIT = 4096  # some programs make a class per batch


class _Author(threading.local):
    """Whose code this thread is running."""

    rank = Rank.USER
    label = "registered"


class Registry:
    """Decides once per type and operation.

    Readers take no lock. The lock orders writes, and is never held while other people's code
    runs, since that may import a module that another thread is registering from.
    """

    def __init__(self) -> None:
        self.handlers: dict[Operation, dict[type, Handler]] = {op: {} for op in _OPERATIONS}
        # The types that each operation is known to pass over without a look.
        self.plain: dict[Operation, set[type]] = {op: set(SCALARS) for op in _OPERATIONS}
        # Strongest first. Replaced, never edited, so that its identity tells its version.
        self.registrations: tuple[Registration, ...] = ()
        self._hooks: dict[type, Hooks] = {}
        self._loaded: set[tuple[Rank, str]] = set()
        self._author = _Author()
        self.reset_lock()

    def reset_lock(self) -> None:
        self._lock = threading.RLock()

    def add(self, registration: Registration) -> None:
        is_ours = package_of(registration.target) == "pinproto" and self._author.rank is Rank.USER
        label = getattr(registration.target, "__name__", "") if is_ours else self._author.label
        registration = replace(registration, rank=self._author.rank, label=label)
        with self._lock:
            newest_first = (registration, *self.registrations)
            self.registrations = tuple(sorted(newest_first, key=lambda entry: -entry.rank))
            self._forget()

    def handler(self, cls: type, operation: Operation) -> Handler:
        handler = self.handlers[operation].get(cls)
        if handler is None or (handler is OPAQUE and cls in PYTREE_NODES):  # torch does not tell us
            registrations = self._with_adapters_for(cls)
            handler = Dispatch(cls, registrations).handler(operation)
            with self._lock:
                if registrations is self.registrations:
                    self.handlers[operation][cls] = handler
                    if handler is PLAIN:
                        self.plain[operation].add(cls)
        return handler

    def hooks(self, cls: type) -> Hooks:
        hooks = self._hooks.get(cls)
        if hooks is None:
            registrations = self._with_adapters_for(cls)
            hooks = Dispatch(cls, registrations).hooks()
            with self._lock:
                if registrations is self.registrations:
                    self._hooks[cls] = hooks
        return hooks

    def _forget(self) -> None:
        self._hooks.clear()
        for operation in _OPERATIONS:
            self.handlers[operation].clear()
            self.plain[operation].intersection_update(SCALARS)

    def _with_adapters_for(self, cls: type) -> tuple[Registration, ...]:
        if max(len(self._hooks), *map(len, self.handlers.values())) > _CACHE_LIMIT:
            with self._lock:
                self._forget()
        for base in cls.__mro__:
            package = package_of(base)
            self._load(Rank.BUILT_IN, package, load_built_in)
            # A decorator such as `tensorclass` leaves its library's methods on the user's class.
            self._load(Rank.BUILT_IN, package_of(vars(base).get("to")), load_built_in)
            # Registering the class is the user's way round a plug-in that fails.
            if not any(entry.target is base and entry.rank for entry in self.registrations):
                self._load(Rank.PLUGIN, package, load_plugins)
        return self.registrations

    def _load(self, rank: Rank, package: str, load: Callable[[str], None]) -> None:
        """Load once. Two threads may both load, and one that fails is tried again next time."""
        if (rank, package) in self._loaded:
            return
        author = self._author
        outer = author.rank, author.label
        author.rank = rank
        author.label = f"{package} adapter" if rank is Rank.BUILT_IN else "registered"
        try:
            load(package)
        finally:
            author.rank, author.label = outer
        self._loaded.add((rank, package))


REGISTRY = Registry()
if sys.platform != "win32":  # another thread may hold the lock when a worker is forked
    os.register_at_fork(after_in_child=REGISTRY.reset_lock)


@overload
def register(
    cls: C,
    *,
    split: Split | None = None,
    join: Join | None = None,
    fields: Fields | None = None,
    collate: Collate | None = None,
    select: Select | None = None,
    concat: Concat | None = None,
    size: Size | None = None,
) -> C: ...
@overload
def register(
    cls: str,
    *,
    split: Split | None = None,
    join: Join | None = None,
    fields: Fields | None = None,
    collate: Collate | None = None,
    select: Select | None = None,
    concat: Concat | None = None,
    size: Size | None = None,
) -> str: ...
@overload
def register(
    *,
    split: Split | None = None,
    join: Join | None = None,
    fields: Fields | None = None,
    collate: Collate | None = None,
    select: Select | None = None,
    concat: Concat | None = None,
    size: Size | None = None,
) -> Callable[[C], C]: ...
def register(
    cls: type | str | None = None,
    *,
    split: Split | None = None,
    join: Join | None = None,
    fields: Fields | None = None,
    collate: Collate | None = None,
    select: Select | None = None,
    concat: Concat | None = None,
    size: Size | None = None,
) -> Any:
    """Teach pinproto a type and its subclasses. Also works as a class decorator.

    With no other argument, the parts are the instance's attributes. With only `fields` or hooks,
    a type that pinproto already opens keeps its parts. A registration outranks the class's own
    methods, and any adapter that pinproto or a plug-in ships.

    Args:
        cls: A class, or its dotted name. A name imports nothing.
        split: `split(obj)` returns a mapping from names to the parts that may hold tensors.
        join: `join(obj, parts)` returns a new object like `obj` with those parts.
        fields: Policies for its fields. Paths start at the instance.
        collate: `collate(samples)` makes a batch from instances.
        select: `select(batch, index)` returns a batch for a list of positions, and one sample for
            an int. Positions are in range, and never negative.
        concat: `concat(batches)` joins batches. Like `collate` and `select`, it is passed the
            caller's policies if it has a parameter named `fields`.
        size: `size(batch)` is the number of samples, for a class with hooks. The default is `len`.

    Returns:
        `cls`, or a decorator if there is none.

    Raises:
        TypeError: An argument is of the wrong kind, or only one of `split` and `join` is given.
        ValueError: The name is not dotted, or the class is a basic one such as `dict`.

    Examples:
        >>> import torch, pinproto
        >>> @pinproto.register
        ... class Cloud:
        ...     def __init__(self, points):
        ...         self.points = points
        >>> pinproto.to(Cloud(torch.rand(5, 3)), "meta").points.device
        device(type='meta')
    """
    if (split is None) != (join is None):
        raise TypeError(f"register({cls!r}) needs both split and join, or neither")
    check_signature(split, "split", "obj")
    check_signature(join, "join", "obj", "parts")
    check_signature(collate, "collate", "samples")
    check_signature(select, "select", "batch", "index")
    check_signature(concat, "concat", "batches")
    check_signature(size, "size", "batch")
    hooks = Hooks(Scope.of(fields), collate, select, concat, size)

    def add(target: type | str) -> type | str:
        _check_target(target)
        REGISTRY.add(Registration(target, split, join, hooks))
        return target

    return add if cls is None else add(cls)


def _check_target(cls: object) -> None:
    if isinstance(cls, str):
        if "." not in cls or not all(map(str.isidentifier, cls.split("."))):
            raise ValueError(f"expected a dotted name such as 'package.Class', not {cls!r}")
    elif not isinstance(cls, type):
        raise TypeError(f"register() takes a class or its dotted name, not {cls!r}")
    elif cls in (object, dict, list, tuple, Tensor) or cls in SCALARS:
        raise ValueError(f"the handling of {cls.__name__} is fixed; register a subclass")
