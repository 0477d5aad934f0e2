"""The walk that takes a batch apart. `flatten.Flat` puts it together again."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._devices import CPU
from ..fields import Host, KeepDtype
from .attributes import state_of
from .handlers import DATA, OPAQUE, Container, Operation, OwnMethod, Parts
from .hidden import Hidden
from .lookup import Lookup
from .methods import Method
from .parts import BUILT_INS, LONG, is_plain, keys_to
from .registry import REGISTRY
from .search import ARRAY, holds_tensors
from .selectors import NO_FIELDS, Choice, Scope, report_near_misses
from .tangles import MAX_DEPTH

# A walk over shared containers may never end. So every so often it notes which one it is in, and
# once it has enough notes and most are repeats, it stops to look at the batch as a graph.
_NOTE_EVERY = 251
_ENOUGH_NOTES = 200
_PLAIN, _HANDLERS = REGISTRY.plain, REGISTRY.handlers
_TUPLE = BUILT_INS[tuple]


@dataclass(slots=True)
class Call:
    """An object that does the work itself. It is at `home[key]`."""

    method: Method
    home: Any
    key: Any
    scope: Scope  # the selectors that apply inside it
    keeps_dtype: bool = False

    @property
    def obj(self) -> Any:
        return self.home[self.key]


@dataclass(slots=True)
class _Join:
    """A container that waits for its new parts, and then goes to `home[key]`."""

    handler: Container
    obj: Any
    parts: Any
    home: Any
    key: Any
    before: tuple[Any, ...] = ()  # a tensor's parts as they were


class _TangledError(Exception):
    """The batch is so deep or so large that it may have no end."""


class Walk:
    """A batch taken apart. The input is only read.

    Each container that holds a tensor is copied into a plain dict or list, its *parts*. Tensor `i`
    belongs at `_homes[i][_keys[i]]`, and `_joins` lists the containers, innermost first.

    Attributes:
        tensors: In the order of the batch.
        calls: The objects that have their own method for the operation.
    """

    # Defaults for what most batches never need, so that they do not pay to set it.
    _hidden: Hidden | None = None
    _inert: dict[int, Any] | None = None
    _looked_up: Lookup | None = None
    _selection: _Selection | None = None
    _noted: dict[int, Any] | None = None
    _notes = 0

    def __init__(
        self,
        batch: Any,
        operation: Operation,
        there: torch.device | None = None,
        scope: Scope | None = None,
        target: torch.device | None = None,
        warn: bool = True,
        check_names: bool = True,
    ) -> None:
        """
        Args:
            batch: Anything.
            operation: Chooses the handlers.
            there: Tensors on this device are left out. It also says that nothing will be cast.
            scope: Moving policies. What they hold back is left out.
            target: Where the tensors are going, which tells `Host` what to hold back.
            warn: Whether to warn of hidden tensors.
            check_names: Whether to warn of selectors that nearly match.
        """
        self.batch = batch
        self.operation = operation
        self.tensors: list[Tensor] = []
        self.calls: list[Call] = []
        self._homes: list[Any] = []
        self._keys: list[Any] = []
        self._joins: list[_Join] = []
        self._there = there
        self._target = target
        self._warn = warn
        self._until_note = _NOTE_EVERY
        self._scope = scope  # None while no key needs a look
        self._root = root = [batch]
        try:
            cls = type(batch)
            if (cls is dict or cls is list) and len(batch) <= LONG:  # a call less, of very few
                root[0] = parts = batch.copy()
                items = batch.items() if cls is dict else enumerate(batch)
                if not self._visit(parts, items, _PLAIN[operation], 1, batch):
                    root[0] = batch
            else:
                self._visit(root, ((0, batch),), _PLAIN[operation], 0, None)
        except _TangledError:
            self._visit_with_care(scope)
        if scope is not None and check_names and self._selection is not None:
            report_near_misses(scope, self._selection.matched, self._selection.keys)
        if self._hidden is not None and warn:
            self._hidden.warn()

    def _visit(
        self, home: Any, items: Iterable[Any], plain: set[type], depth: int, source: Any
    ) -> bool:
        """Walk the items of `home`. Return whether they hold anything to work on.

        `home` has the parts of `source`, which is None once selectors have chosen the items.
        """
        if source is not None:
            self._until_note -= 1
            if depth > MAX_DEPTH or not (self._until_note or self._is_getting_on(source)):
                raise _TangledError
            if self._scope is not None:
                return self._visit_selected(home, items, plain, depth, self._scope)
        found = False
        there = self._there
        for key, value in items:
            cls = type(value)
            if cls is Tensor and not value.__dict__:
                found = True
                if there is not CPU if value.is_cpu else value.device != there:
                    self.tensors.append(value)
                    self._homes.append(home)
                    self._keys.append(key)
                continue
            if cls in plain:
                continue
            if cls is dict:
                if len(value) > LONG and plain.issuperset(map(type, value.values())):
                    continue
                home[key] = parts = value.copy()
                holds = self._visit(parts, value.items(), plain, depth + 1, value)
            elif cls is list or cls is tuple:
                if len(value) > LONG and is_plain(value, plain):
                    continue
                home[key] = parts = list(value)
                holds = self._visit(parts, enumerate(value), plain, depth + 1, value)
                if holds and cls is tuple:
                    if self.tensors or self.calls:
                        self._joins.append(_Join(_TUPLE, value, parts, home, key))
                    else:
                        home[key] = tuple(parts)
            elif cls is ARRAY and not value.dtype.hasobject:
                continue
            else:
                holds = self._visit_object(value, home, key, plain, depth)
            if holds:
                found = True
            else:
                home[key] = value
        return found

    def _is_getting_on(self, container: Any) -> bool:
        if self._noted is None:
            self._noted = {}
        self._noted[id(container)] = container
        self._notes += 1
        self._until_note = _NOTE_EVERY
        return self._notes < max(_ENOUGH_NOTES, 4 * len(self._noted))

    def _visit_object(self, value: Any, home: Any, key: Any, plain: set[type], depth: int) -> bool:
        try:
            handler = _HANDLERS[self.operation].get(type(value))
            if key is DATA or type(handler) is not Container:
                handler = self._container_for(value, home, key)  # type: ignore[assignment]
                if type(handler) is not Container:
                    return bool(handler)
            home[key] = parts = handler.split(value)
        except Exception as error:
            self._add_path(error, home, key)
            raise
        pending = len(self.tensors) + len(self.calls)
        before = tuple(parts.values()) if handler.is_tensor else ()  # type: ignore[union-attr]
        if not isinstance(parts, dict):
            holds = not is_plain(parts, plain) and self._visit(
                parts, enumerate(parts), plain, depth + 1, value
            )
        elif handler.fields is None or (self._there and handler.fields.only_keeps_dtypes):
            holds = self._visit(parts, parts.items(), plain, depth + 1, value)
        else:
            outer = self._scope
            self._scope = (outer or NO_FIELDS).extended(handler.fields)
            holds = self._visit(parts, parts.items(), plain, depth + 1, value)
            self._scope = outer
        if not holds:
            return False
        waiting = len(self.tensors) + len(self.calls)
        if before and waiting == pending:
            home[key] = value
        elif waiting:
            self._joins.append(_Join(handler, value, parts, home, key, before))
        else:  # nothing has to move so far, so there is nothing to wait for
            try:
                home[key] = handler.join(value, parts)
            except Exception as error:
                self._add_path(error, home, key)
                raise
        return True

    def _container_for(self, value: Any, home: Any, key: Any) -> Container | bool:
        """How to open `value`. Or else deal with it, and return whether it is one to work on."""
        handler = self._lookup().handler(value, key)
        if handler is None:
            self._add_tensor(value, home, key)
            return True
        if type(handler) is Container:
            return handler
        if type(handler) is OwnMethod:
            if handler.method.needs_tensors and not holds_tensors(value):
                return False
            scope = self._scope or NO_FIELDS
            if handler.reentered.fields is not None:
                scope = scope.extended(handler.reentered.fields)
            if scope:
                self._selected().enter_closed(scope, state_of(type(value)).read(value))
            self.calls.append(Call(handler.method, home, key, scope))
            return True
        if handler is OPAQUE:
            self._pass_over(value, home, key)
        return False

    def _add_tensor(self, tensor: Tensor, home: Any, key: Any) -> None:
        self.tensors.append(tensor)
        self._homes.append(home)
        self._keys.append(key)

    def _pass_over(self, value: Any, home: Any, key: Any) -> None:
        cls, plain = type(value), _PLAIN[self.operation]
        if plain.issuperset(map(type, state_of(cls).read(value).values())) and not issubclass(
            cls, ARRAY
        ):
            return
        if self._hidden is None:
            self._hidden = Hidden(self.operation)
        if self.operation == "record_stream":
            for tensor in self._hidden.tensors_in(value, partial(self._path, home, key)):
                self._add_tensor(tensor, home, key)
        elif self._warn:
            self._hidden.check(value, partial(self._path, home, key))

    def _selected(self) -> _Selection:
        if self._selection is None:
            self._selection = _Selection(set(), set(), set())
        return self._selection

    def _visit_selected(
        self, home: Any, items: Iterable[Any], plain: set[type], depth: int, scope: Scope
    ) -> bool:
        selection, is_index = self._selection or self._selected(), type(home) is not dict
        if not is_index:
            selection.keys.update(home)
        if self._inert:
            items = [item for item in items if not self._is_inert(home, item[0], item[1], plain)]
        if not scope.has_paths:
            if is_index or scope.heads.isdisjoint(home):
                return self._visit(home, items, plain, depth, None)
            if len(skipped := scope.skipped) == len(scope.heads):
                items = [item for item in items if item[0] not in skipped]
                return self._visit(home, items, plain, depth, None)
        found = False
        for item in items:
            field = scope.field(item[0], is_index)
            selection.matched.update(field.choices)
            if field.policies and field.stays(self._target == CPU):
                continue
            first_tensor, first_call = len(self.tensors), len(self.calls)
            self._scope = field.scope
            found |= self._visit(home, (item,), plain, depth, None)
            if any(isinstance(policy, KeepDtype | Host) for policy in field.policies):
                selection.uncast.update(range(first_tensor, len(self.tensors)))
                for call in self.calls[first_call:]:
                    call.keeps_dtype = True
        self._scope = scope
        return found

    def _is_inert(self, home: Any, key: Any, value: Any, plain: set[type]) -> bool:
        if self._inert is None or id(value) not in self._inert:
            return False
        if type(value) not in BUILT_INS and type(value) not in plain:
            handler = REGISTRY.handler(type(value), self.operation)
            if handler is OPAQUE or (type(handler) is Container and handler.implied):
                self._pass_over(value, home, key)
        return True

    def _visit_with_care(self, scope: Scope | None) -> None:
        """Start again, now passing over what holds nothing, or refuse the batch."""
        self._scope = scope = scope or NO_FIELDS
        self._inert = self._lookup().untangle(self.batch, scope)
        self.tensors, self._homes, self._keys, self._joins = [], [], [], []
        self.calls, self._selection, self._until_note = [], None, -1
        self._root[0] = self.batch
        plain = _PLAIN[self.operation]
        if not self._is_inert(self._root, 0, self.batch, plain):
            self._visit(self._root, ((0, self.batch),), plain, 0, None)

    def _add_path(self, error: BaseException, home: Parts, key: Any) -> None:
        error.add_note(f"at {self._path(home, key)}")

    def _path(self, home: Parts, key: Any) -> str:
        # Paths are worked out only when needed, so that the walk pays nothing for them.
        return self.path_of((*keys_to(self._root, {id(home)}).get(id(home), ()), key)[1:])

    def path_of(self, keys: Iterable[Any]) -> str:
        return self._lookup().path_of(self.batch, keys)

    def _lookup(self) -> Lookup:
        if self._looked_up is None:
            self._looked_up = Lookup(self.operation, self._target)
        return self._looked_up


@dataclass(slots=True)
class _Selection:
    """What the selectors met on the way."""

    keys: set[Hashable]
    matched: set[Choice]
    uncast: set[int]

    def enter_closed(self, scope: Scope, names: Collection[str]) -> None:
        """Note an object that is not walked, of which only the attributes' `names` are known."""
        self.keys.update(names)
        self.matched.update(scope.leading_into(names))
