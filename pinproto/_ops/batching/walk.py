"""What every batch operation shares: the policy of each field, and the hooks of each class."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sized
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple, TypeAlias

from torch import Tensor
from torch.nn import Module

from ..._tree.handlers import DATA, Inner
from ..._tree.methods import parameters_of
from ..._tree.registration import unbatchable
from ..._tree.registry import REGISTRY
from ..._tree.selectors import NO_FIELDS, Choice, Scope, report_near_misses
from ..._tree.tangles import MAX_DEPTH
from ...fields import Fields, Flat, Pad, Policy, Shared
from .errors import Path, fix, where
from .ragged import JaggedMaker
from .records import Attribute, Metadata, Record, record_of

HookName: TypeAlias = Literal["collate", "select", "concat"]
SHARED_BY_DEFAULT = Shared()
_MOST_CACHED_KEYS = 256


def scope_of(fields: Fields | None) -> Scope:
    """Check and compile `fields`. A training loop passes the same ones at every step."""
    if fields is None:
        return NO_FIELDS
    try:
        return _cached_scope(tuple(fields.items()))
    except (TypeError, AttributeError):  # unhashable, or wrong, which the next line reports
        pass
    return _compiled(fields)


@lru_cache(maxsize=64)
def _cached_scope(items: tuple[Any, ...]) -> Scope:
    return _compiled(dict(items))


def _compiled(fields: Fields) -> Scope:
    scope = Scope.of(fields).about("batching")
    if not scope:
        return NO_FIELDS
    for choice in scope.choices:
        if len([policy for policy in choice.policies if policy.about == "batching"]) > 1:
            selector = choice.path[0] if choice.anywhere else choice.path
            raise ValueError(f"fields[{selector!r}] gives one field two forms: {choice.policies}")
    return scope


@lru_cache(maxsize=256)
def _about_batching(scope: Scope) -> Scope:
    return scope.about("batching")


def registered_fields(cls: type) -> Scope:
    fields = REGISTRY.hooks(cls).fields
    return fields if fields is NO_FIELDS else _about_batching(fields)


def siblings_of(policy: Policy | None) -> list[str]:
    """The names of the fields that `policy` fills."""
    if isinstance(policy, Pad):
        return [name for name in (policy.lengths, policy.mask) if name is not None]
    return [policy.offsets] if isinstance(policy, Flat) and policy.offsets is not None else []


class Slot(NamedTuple):
    """One field of a container."""

    key: Any
    policy: Policy | None
    scope: Scope
    path: Path


class Slots(NamedTuple):
    """What the selectors say of one container's keys, which is the same for every batch."""

    each: list[Slot]
    fillers: dict[str, Slot]  # by the name of the sibling that each fills
    names: list[Hashable]
    choices: list[Choice]


@lru_cache(maxsize=512)
def _slots(record: Record, keys: tuple[Any, ...], scope: Scope, path: Path) -> Slots:
    slots = Slots([], {}, [], [])
    for key in keys:
        is_attribute = type(key) is Metadata or type(key) is Attribute
        name = key.name if is_attribute else key
        policies, inside, choices = scope.field(name, record.is_sequence and not is_attribute)
        default = SHARED_BY_DEFAULT if type(key) is Metadata else None
        policy = next((p for p in policies if p.about == "batching"), default)
        is_store = type(key) is Inner and not key.text
        step = () if is_store else ((name, is_attribute or record.by_attribute),)
        slots.each.append(slot := Slot(key, policy, inside, path + step))
        slots.fillers.update(dict.fromkeys(siblings_of(policy), slot))
        slots.names.append(name)
        slots.choices.extend(choices)
    return slots


class Walk:
    """One call of an operation."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self._seen: list[Slots] = []
        self._owners: dict[int, Any] = {}

    @cached_property
    def jagged(self) -> JaggedMaker:
        return JaggedMaker()

    def entering(self, cls: type, owner: Any, scope: Scope) -> Scope:
        """The scope inside `owner`, with the policies that its class registered."""
        if not (registered := registered_fields(cls)):
            return scope
        self._owners.update((id(p), owner) for c in registered.choices for p in c.policies)
        return scope.extended(registered)

    def owner(self, policy: Flat, batch: Any) -> Any:
        """What the policy's `counts` is about: an instance if its class registered it."""
        return self._owners.get(id(policy), batch)

    def slots(self, record: Record, keys: Iterable[Any], scope: Scope, path: Path) -> Slots:
        if len(path) >= MAX_DEPTH:
            raise too_deep(path)
        keys = tuple(keys)
        find = _slots if len(keys) <= _MOST_CACHED_KEYS else _slots.__wrapped__
        slots = find(record, keys, scope, path)
        self._seen.append(slots)
        return slots

    def finish(self) -> None:
        if self.scope is NO_FIELDS:
            return
        matched = {choice for slots in self._seen for choice in slots.choices}
        if not matched.issuperset(self.scope.choices):
            keys = {name for slots in self._seen for name in slots.names}
            report_near_misses(self.scope, matched, keys)

    def call(self, hook: Callable[..., Any], scope: Scope, path: Path, *arguments: Any) -> Any:
        try:
            if not _takes_fields(hook):
                return hook(*arguments)
            self._seen.append(Slots([], {}, [], scope.choices))  # now the hook's to report
            return hook(*arguments, fields=scope.as_fields() or None)
        except Exception as error:
            error.add_note(f"at {where(path)}")
            raise

    def check_reach(self, hook: Callable[..., Any], obj: Any, scope: Scope, path: Path) -> None:
        """Refuse a policy that the hook would pass over."""
        if not scope or hook is list or _takes_fields(hook):
            return
        record = record_of(type(obj))
        fields = record.split(obj) if record else {}
        for key, store in list(fields.items()):
            if type(key) is Inner and (record := record_of(type(store))) and key is not DATA:
                fields |= record.split(store)
        for key in scope.heads.intersection(fields):
            if scope.field(key).policies:
                raise TypeError(
                    f"{where(path)} is a {type(obj).__name__}, which has its own way to batch, so "
                    f"the policy for {key!r} cannot apply inside it. Select the field that you "
                    f"mean by its path, or use a dict, or give the hook a `fields` parameter."
                )

    def size_of(self, batch: Any, scope: Scope, path: Path) -> int | None:
        """The number of samples in a batch whose class has hooks, if it says."""
        if (size := REGISTRY.hooks(type(batch)).size) is not None:
            return int(self.call(size, scope, path, batch))
        return len(batch) if isinstance(batch, Sized) and not isinstance(batch, Mapping) else None


def too_deep(path: Path) -> ValueError:
    return ValueError(
        f"the batch has a cycle, or is nested past {MAX_DEPTH} levels, at {where(path[:8])}..."
    )


def _takes_fields(hook: Callable[..., Any]) -> bool:
    if not isinstance(hook, Hashable):
        return _has_fields_parameter.__wrapped__(hook)
    return _has_fields_parameter(hook)


@lru_cache(maxsize=256)
def _has_fields_parameter(hook: Callable[..., Any]) -> bool:
    return any(parameter.name == "fields" for parameter in parameters_of(hook) or ())


def hook_of(cls: type, name: HookName, path: Path) -> Callable[..., Any] | None:
    """The hook for this operation, or None if the class goes field by field.

    A class that has another hook is refused, unless its registered `fields` describe its batches.
    """
    hooks = REGISTRY.hooks(cls)
    own = getattr(cls, "__collate__", None)
    hook: Callable[..., Any] | None = getattr(hooks, name) or (own if name == "collate" else None)
    has_others = own or hooks.collate or hooks.select or hooks.concat
    if hook is None:
        is_refused = (has_others and not registered_fields(cls)) or issubclass(cls, Module)
    else:
        is_refused = hook is unbatchable
    if is_refused:
        raise needs_hook(cls, name, path)
    return hook


def needs_hook(cls: type, name: HookName, path: Path, why: str = "") -> TypeError:
    parts = "parts" if issubclass(cls, Tensor) else "fields"
    why = why or f"whose {parts} may depend on each other"
    return TypeError(
        f"{where(path)} is a {cls.__name__}, {why}. Call pinproto.register({cls.__name__}, "
        f"{name}=...), or keep it whole. {fix(path, 'PerSample()', 'Shared()')}"
    )
