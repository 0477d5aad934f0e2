"""Matches `fields` and `skip` against a batch, one key at a time."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from ..fields import Fields, Host, KeepDtype, Policy
from .diagnostics import warn_caller
from .handlers import Inner


@dataclass(frozen=True)
class Skipped(Policy):
    """What `skip` gives a field: it stays where it is."""

    about = "moving"


@dataclass(frozen=True, eq=False)
class Choice:
    """One entry of `fields`, or one name of `skip`."""

    path: tuple[Hashable, ...]
    policies: tuple[Policy, ...]
    anywhere: bool  # a lone name, which matches at any depth
    argument: str = "fields"


class _Pending(NamedTuple):
    choice: Choice
    rest: tuple[Hashable, ...]  # the part of its path that is still to come


class Field(NamedTuple):
    """What the selectors say of one key."""

    policies: tuple[Policy, ...]
    scope: Scope  # for the parts of the value
    choices: tuple[Choice, ...] = ()  # those that matched, outranked or not

    def stays(self, going_to_cpu: bool = False) -> bool:
        """Whether a move leaves it where it is."""
        kinds = Skipped if going_to_cpu else (Skipped, Host)
        return any(isinstance(policy, kinds) for policy in self.policies)


class Scope:
    """The selectors that can still match inside one value, strongest first. Immutable."""

    def __init__(self, pending: Iterable[_Pending] = ()) -> None:
        self._pending = tuple(pending)
        self._hash = hash(self._pending)
        self._fields: dict[tuple[Hashable, bool], Field] = {}
        self._extended: dict[Scope, Scope] = {}
        self.heads = frozenset(entry.rest[0] for entry in self._pending)
        names = [entry for entry in self._pending if entry.choice.anywhere]
        self.has_paths = len(names) < len(self._pending)
        self.only_keeps_dtypes = all(e.choice.policies == (KeepDtype(),) for e in self._pending)
        self._unmatched = Field((), Scope(names) if self.has_paths else self)

    @classmethod
    def of(cls, fields: Fields | None, skip: Iterable[Hashable] = ()) -> Scope:
        """Check and compile the arguments. `skip` outranks a path, and a path outranks a name."""
        if fields is not None and not isinstance(fields, Mapping):
            raise TypeError(f"fields must be a mapping from selectors to policies, not {fields!r}")
        choices = [Choice((name,), (Skipped(),), True, "skip") for name in skip]
        choices += sorted((_checked(*item) for item in (fields or {}).items()), key=_is_name)
        return cls(_Pending(choice, choice.path) for choice in choices)

    def __bool__(self) -> bool:
        return bool(self._pending)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Scope) and self._pending == other._pending

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Scope, (self._pending,)

    @cached_property
    def choices(self) -> list[Choice]:
        return [entry.choice for entry in self._pending]

    def field(self, key: Hashable, is_index: bool = False) -> Field:
        """Step into `key`. Only a path can select a position in a sequence."""
        if key not in self.heads:
            is_store = type(key) is Inner and not key.text
            return Field((), self) if is_store else self._unmatched
        found = self._fields.get((key, is_index))
        if found is None:
            found = self._fields[key, is_index] = self._match(key, is_index)
        return found

    @cached_property
    def skipped(self) -> frozenset[Hashable]:
        """The names that `skip` gave."""
        return frozenset(c.path[0] for c in self.choices if c.argument == "skip")

    @property
    def without_paths(self) -> Scope:
        """The names, which hold at any depth."""
        return self._unmatched.scope

    def extended(self, weaker: Scope) -> Scope:
        """This scope inside an object whose class registered `weaker`."""
        if not self._pending:
            return weaker
        if weaker not in self._extended:
            self._extended[weaker] = Scope(dict.fromkeys(self._pending + weaker._pending))
        return self._extended[weaker]

    def about(self, topic: str) -> Scope:
        """Without the selectors that have nothing to say on `topic`."""
        return Scope(
            entry
            for entry in self._pending
            if not entry.choice.policies or any(p.about == topic for p in entry.choice.policies)
        )

    def leading_into(self, keys: Collection[Hashable]) -> list[Choice]:
        """The selectors whose next step is one of `keys`, or is not a name."""
        return [
            choice
            for choice, (step, *_) in self._pending
            if step in keys or not isinstance(step, str)
        ]

    def as_fields(self) -> dict[Any, tuple[Policy, ...]]:
        """The `fields` argument that would mean the same for the value itself."""
        return {
            entry.rest[0] if entry.choice.anywhere else entry.rest: entry.choice.policies
            for entry in reversed(self._pending)
            if entry.choice.argument == "fields"
        }

    def _match(self, key: Hashable, is_index: bool) -> Field:
        inside, matched = [], []
        for entry in self._pending:
            choice, rest = entry
            if choice.anywhere:
                inside.append(entry)
            if rest[0] == key and not (is_index and choice.anywhere):
                if len(rest) == 1:
                    matched.append(choice)
                else:
                    inside.append(_Pending(choice, rest[1:]))
        scope = Scope(inside) if self.has_paths else self
        return Field(_strongest(matched), scope, tuple(matched))


NO_FIELDS = Scope()


def _strongest(choices: list[Choice]) -> tuple[Policy, ...]:
    """On each topic, the policies of the first choice that has any. `()` ends the search."""
    policies: list[Policy] = []
    for choice in choices:
        if not choice.policies:
            break
        settled = {policy.about for policy in policies}
        policies += [policy for policy in choice.policies if policy.about not in settled]
    return tuple(policies)


def _is_name(choice: Choice) -> bool:
    return choice.anywhere


def _checked(selector: Any, given: Any) -> Choice:
    if not isinstance(selector, str | tuple) or selector == ():
        raise TypeError(
            f"a selector in fields must be a name or a path such as (1, 'boxes'), not {selector!r}"
        )
    policies = given if isinstance(given, tuple) else (given,)
    for policy in policies:
        if not isinstance(policy, Policy):
            is_class = isinstance(policy, type) and issubclass(policy, Policy)
            fix = f"; write {policy.__name__}()" if is_class else ""
            raise TypeError(
                f"fields[{selector!r}] must be a policy from pinproto.fields, or a tuple of them, "
                f"not {policy!r}{fix}"
            )
    if isinstance(selector, str):
        return Choice((selector,), policies, anywhere=True)
    return Choice(selector, policies, anywhere=False)


def report_near_misses(
    scope: Scope, matched: Collection[Choice], keys: Collection[Hashable]
) -> None:
    """Warn of each selector that matched nothing, but nearly matches one of the batch's `keys`."""
    for choice in scope.choices:
        if choice in matched or (choice.anywhere and choice.path[0] in keys):
            continue
        names = [other for other in scope.choices if other.anywhere]
        unselected = frozenset(keys).difference(c.path[-1] for c in (*matched, *names))
        absent = [step for step in choice.path if isinstance(step, str) and step not in keys]
        selector = choice.path[0] if choice.anywhere else choice.path
        problem = f"pinproto: {selector!r} in {choice.argument} matches nothing in the batch."
        if absent and (nearest := _nearest(absent[0], unselected)):
            warn_caller(f"{problem} Did you mean {nearest!r}?")
        elif not absent and isinstance(choice.path[-1], str) and choice.path[-1] in unselected:
            warn_caller(f"{problem} It has a {choice.path[-1]!r}, but at another path.")


@lru_cache(maxsize=64)
def _nearest(name: str, keys: frozenset[Hashable]) -> str | None:
    by_lower_case = {key.lower(): key for key in keys if isinstance(key, str)}
    close = difflib.get_close_matches(name.lower(), by_lower_case, 1, 0.8)
    return by_lower_case[close[0]] if close else None
