"""The walk over many containers of one structure, which `collate` and `concat` both are."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from itertools import repeat
from operator import itemgetter
from typing import Any, TypeAlias

from ..._tree.attributes import state_of
from ..._tree.handlers import DATA
from ..._tree.selectors import Scope
from ..._tree.tangles import MAX_DEPTH
from ...fields import Policy
from .dense import Assembler
from .errors import Noun, Path, brief, disagreement, fix, kind_of, where
from .records import Record, has_inner_pieces
from .values import same
from .walk import HookName, Slot, Walk, needs_hook, too_deep

Column: TypeAlias = Sequence[Any]  # one field's value in each sample, or in each batch
_ALIKE = ({list, tuple}, {dict, OrderedDict, defaultdict})


def are_alike(types: set[type]) -> bool:
    return len(types) == 1 or any(types <= alike for alike in _ALIKE)


class Siblings:
    """The fields that policies fill in one container: what came in, and what goes out."""

    def __init__(self, given: dict[str, Column]) -> None:
        self.given = given
        self.made: dict[str, Any] = {}
        self._makers: dict[str, Path] = {}

    def fill(self, name: str, value: Any, path: Path) -> None:
        if name in self.made and not same(self.made[name], value):
            raise ValueError(
                f"{where(self._makers[name])} and {where(path)} both fill {name!r}, but their "
                f"sizes differ: {brief(self.made[name])} and {brief(value)}. Give each its own."
            )
        self.made[name], self._makers[name] = value, path


class Merge(Walk, ABC):
    hook_name: HookName
    assembler: Assembler

    @property
    def noun(self) -> Noun:
        return self.assembler.noun

    @abstractmethod
    def column(self, column: Column, scope: Scope, path: Path) -> Any:
        """Merge values that have no policy."""

    @abstractmethod
    def with_policy(self, column: Column, slot: Slot, siblings: Siblings) -> Any: ...

    @abstractmethod
    def data(self, column: Column, policy: Policy | None, path: Path, siblings: Siblings) -> Any:
        """Merge tensors, whatever their class."""

    def plain_dicts(self, column: Column, scope: Scope, path: Path) -> dict[Any, Any] | None:
        """The short way for the commonest case: equal keys, and no policies."""
        first = column[0]
        if len(path) >= MAX_DEPTH:
            raise too_deep(path)
        if sum(map(len, column)) != len(first) * len(column):
            return None
        batch = {}
        try:
            for key in first:
                batch[key] = list(map(itemgetter(key), column))
        except KeyError:
            return None
        for key, values in batch.items():
            batch[key] = self.column(values, scope, (*path, (key, False)))
        return batch

    def records(
        self,
        record: Record,
        column: Column,
        scope: Scope,
        path: Path,
        outer: tuple[Policy | None, Siblings] | None = None,
    ) -> Any:
        """Merge field by field. A tensor's data takes the `outer` policy, which is the tensor's."""
        rows = column
        if record.cls is not dict:
            rows = record.split_all(column)
            if has_inner_pieces(rows[0]):
                raise needs_hook(record.cls, self.hook_name, path)
            scope = self.entering(record.cls, column, scope)
        slots, names, _, _ = self.slots(record, rows[0], scope, path)
        self._check_keys(record, rows, names, scope, path)
        siblings = Siblings({name: list(map(dict.get, rows, repeat(name))) for name in names})
        # torch gives a tuple for the strings in a sequence, and a list for those in a mapping.
        make = tuple if record.is_sequence or record.is_named_tuple else list
        fields = dict.fromkeys(rows[0])
        for slot in slots:
            if slot.key in names:
                continue
            values = make(map(itemgetter(slot.key), rows))
            if slot.key is DATA:
                policy, theirs = outer or (None, siblings)
                fields[DATA] = self.data(values, policy, path, theirs)
            elif slot.policy is None:
                fields[slot.key] = self.column(values, slot.scope, slot.path)
            else:
                fields[slot.key] = self.with_policy(values, slot, siblings)
        if names:
            fields.update(siblings.made)
            for slot in slots:
                if slot.key in names and slot.key not in siblings.made:  # its filler is None
                    fields[slot.key] = self.column(siblings.given[slot.key], slot.scope, slot.path)
        if record.cls is dict:
            return fields
        if not record.may_hide_state:
            return record.join(column[0], fields)
        new = record.join(column[0], dict(fields))
        self._check_nothing_dropped(record, column, record.unexposed(new, fields), path)
        return new

    def agreed(self, column: Column, path: Path, *policies: str, owner: bool = False) -> Any:
        """The value that all have. With `owner`, the fix is for the object that holds it."""
        first = column[0]
        if all(same(first, value) for value in column):
            return first
        described = [brief(v) + ("" if same(first, v) else " (different)") for v in column]
        if brief(first) + " (different)" not in described:
            described = list(map(brief, column))
        raise ValueError(
            f"{where(path)} must be the same in every {self.noun}, but is "
            f"{disagreement(described, self.noun)}. {fix(path[:-1] if owner else path, *policies)}"
        )

    def check_alike(self, column: Column, types: set[type], path: Path) -> None:
        if not are_alike(types):
            raise TypeError(
                f"{where(path)} has mixed types: {disagreement(map(kind_of, column), self.noun)}. "
                f"{fix(path, 'PerSample()')}"
            )

    def _check_keys(
        self, record: Record, rows: Column, siblings: dict[str, Slot], scope: Scope, path: Path
    ) -> None:
        keys = set().union(*rows)
        if not siblings and sum(map(len, rows)) == len(keys) * len(rows):
            return
        has_fixed_keys = record.is_sequence or record.is_named_tuple
        has_fixed_keys |= record.declares_fields and not record.cls.__dictoffset__
        for name, slot in siblings.items():
            if slot.key == name or (has_fixed_keys and name not in rows[0]):
                raise TypeError(
                    f"the policy of {where(slot.path)} fills a sibling {name!r}, but its "
                    f"{record.cls.__name__} has no place for one. Use a dict, or declare that "
                    f"field with a default of None."
                )
        given = keys.intersection(siblings)
        optional = sum(name in row for name in given for row in rows)
        keys -= given
        if sum(map(len, rows)) - optional == len(keys) * len(rows):
            return
        if record.is_sequence and len(set(map(len, rows))) > 1:
            raise ValueError(
                f"{where(path)} differs in length: {disagreement(map(len, rows), self.noun)}. "
                f"{fix(path, 'Pad()', 'Jagged()', 'Flat()', 'PerSample()')}"
            )
        key = next(k for row in rows for k in row if k in keys and not all(k in r for r in rows))
        (slot,) = self.slots(record, [key], scope, path).each
        presence = ("present" if key in row else "missing" for row in rows)
        raise ValueError(
            f"{where(slot.path)} is {disagreement(presence, self.noun)}. Give it to every "
            f"{self.noun}, as None if need be. {fix(slot.path, 'PerSample()')}"
        )

    def _check_nothing_dropped(
        self, record: Record, column: Column, unexposed: dict[str, Any], path: Path
    ) -> None:
        """What `split` leaves out comes from the first object, so the others must agree."""
        states = list(map(state_of(record.cls).read, column)) if unexposed else []
        for name, value in unexposed.items():
            if name in states[0] and same(value, states[0][name]):
                values = [state.get(name) for state in states]
                self.agreed(values, (*path, (name, True)), "PerSample()", owner=True)
