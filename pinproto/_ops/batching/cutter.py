"""The walk that divides each field of a batch among the results."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from itertools import islice, repeat
from typing import Any, NamedTuple

from torch import Tensor

from ..._compat.tensors import is_wrapper_subclass
from ..._tree.attributes import state_of
from ..._tree.handlers import DATA
from ..._tree.registry import REGISTRY
from ..._tree.search import SCALARS
from ..._tree.selectors import NO_FIELDS, Scope
from ..._tree.tangles import MAX_DEPTH
from ...fields import Flat, Jagged, Pad, PerSample, Shared
from .dense import check_dense
from .divisions import Division, take
from .errors import Path, no_dimension, not_a_list, sizes_differ, unfit, where
from .listing import Doubts, Reading, reading_of
from .padding import Padded
from .ragged import Rows, offsets_of
from .records import Record, has_inner_pieces, record_of
from .spans import flat_spans, is_jagged, jagged_spans
from .trimming import trimmed
from .values import check_lone, check_metadata, holds_tensors, is_array, sibling
from .walk import (
    SHARED_BY_DEFAULT,
    Slot,
    Walk,
    hook_of,
    needs_hook,
    siblings_of,
    too_deep,
)


class Cutter(Walk):
    """Each method gives a value's part of every result.

    A shared value may come before the first field that has a size, so its parts never end.
    """

    def __init__(self, scope: Scope, division: Division, batch: Any) -> None:
        super().__init__(scope)
        self.division = division
        self.batch = batch
        self.size = -1
        self.measured: list[Path] = []
        self.doubts: Doubts | None = None

    def run(self, count: int | None = None) -> list[Any]:
        results = self.value(self.batch, self.scope, ())
        if self.size < 0:
            raise ValueError(
                "nothing in the batch says how many samples it has: it holds no tensor or list "
                "with an entry for each"
            )
        if self.doubts is not None:
            self.doubts.check([self.size], self.measured)
        self.finish()
        return list(islice(results, count or len(self.division.groups)))

    def measure(self, size: int, path: Path) -> None:
        self.measured.append(path)
        if size == self.size:
            return
        if self.size >= 0:
            raise ValueError(sizes_differ(path, size, self.measured[0], self.size))
        self.size = size
        try:
            self.division.fit(size)
        except IndexError as error:
            raise IndexError(f"{error}, going by {where(path)}") from None

    def is_per_sample(self, items: Sequence[Any], scope: Scope, path: Path) -> bool:
        if (reading := reading_of(items, scope)) is Reading.EITHER:
            self.doubts = self.doubts or Doubts()
            self.doubts.add(path, [len(items)])
        return reading is Reading.SAMPLES

    def value(self, value: Any, scope: Scope, path: Path) -> Iterable[Any]:
        cls = type(value)
        if cls is Tensor and not value.__dict__:
            return self.tensor(value, path)
        if cls in SCALARS:
            return repeat(value)
        if cls is dict and scope is NO_FIELDS:
            if len(path) >= MAX_DEPTH:
                raise too_deep(path)
            parts = [self.value(v, scope, (*path, (key, False))) for key, v in value.items()]
            return self.dicts(list(value), parts)
        if cls is list or cls is tuple:
            if not value:
                return map(cls, repeat(()))
            if self.is_per_sample(value, scope, path):
                return self.items(value, path)
        elif is_array(value):
            return self.items(value, path) if value.ndim else repeat(value)
        elif (hook := hook_of(cls, "select", path)) is not None:
            return self.hooked(hook, value, scope, path)
        elif is_jagged(value):
            return self.jagged_tensor(value, path)
        elif isinstance(value, Set) and not holds_tensors(value):
            return repeat(value)
        if (record := record_of(cls)) is None:
            check_lone([value], path)
            return repeat(value)
        return self.record(record, value, scope, path)

    def tensor(self, tensor: Tensor, path: Path) -> Sequence[Tensor]:
        check_dense(tensor, path)
        if not (shape := tensor.shape):
            raise no_dimension(path)
        self.measure(shape[0], path)
        return self.division.tensor(tensor)

    def items(self, items: Any, path: Path) -> Sequence[Any]:
        self.measure(len(items), path)
        return self.division.items(items)

    def dicts(self, keys: list[Any], parts: list[Iterable[Any]]) -> Iterable[dict[Any, Any]]:
        if not keys:
            return map(dict, repeat(()))
        sized = next((part for part in parts if isinstance(part, list | tuple)), None)
        if sized is not None and len(sized) == 1:
            return [dict(zip(keys, map(next, map(iter, parts)), strict=False))]
        if sized is None:
            return map(dict, map(zip, repeat(keys), zip(*parts, strict=False)))
        results: list[dict[Any, Any]] = [{} for _ in sized]
        for key, column in zip(keys, parts, strict=False):
            for result, part in zip(results, column, strict=False):
                result[key] = part
        return results

    def record(
        self, record: Record, obj: Any, scope: Scope, path: Path, outer: _Field | None = None
    ) -> Iterable[Any]:
        fields = record.split(obj)
        is_wrapper = isinstance(obj, Tensor) and is_wrapper_subclass(record.cls)
        if is_wrapper or isinstance(obj, Set) or has_inner_pieces(fields):
            raise needs_hook(record.cls, "select", path)
        if record.is_sequence and record.cls not in (list, tuple):
            items = [part for key, part in fields.items() if type(key) is int]
            if items and self.is_per_sample(items, scope, path):
                return self.listed(record, obj, fields, items, path)
        scope = self.entering(record.cls, obj, scope)
        slots = self.slots(record, fields, scope, path).each
        filled: dict[Any, Iterable[Any] | None] = {}  # None: the results do without it
        parts = {
            slot.key: self.with_policy(fields[slot.key], _Field(slot, fields, filled))
            for slot in slots
            if siblings_of(slot.policy)
        }
        for slot in slots:
            value = fields[slot.key]
            if slot.key is DATA:
                parts[DATA] = self.data(value, outer) if outer else self.tensor(value, path)
            elif slot.key in filled:
                if filled[slot.key] is not None or record.declares_fields:
                    parts[slot.key] = filled[slot.key] or repeat(None)
            elif slot.policy is None:
                parts[slot.key] = self.value(value, slot.scope, slot.path)
            elif slot.key not in parts:
                parts[slot.key] = self.with_policy(value, _Field(slot, fields, filled))
        keys = [key for key in fields if key in parts]
        results = self.dicts(keys, [parts[key] for key in keys])
        if record.cls is dict:
            return results
        if record.may_hide_state:
            self.check_nothing_hidden(record, obj, fields, path)
        return map(record.join, repeat(obj), results)

    def listed(
        self, record: Record, obj: Any, fields: dict[Any, Any], items: list[Any], path: Path
    ) -> Iterable[Any]:
        """A sequence of some other class than `list`, with an entry per sample."""
        parts = self.items(items, path)
        if self.division.gives_samples:
            return parts
        attributes = {key: part for key, part in fields.items() if type(key) is not int}
        return [record.join(obj, dict(enumerate(part)) | attributes) for part in parts]

    def check_nothing_hidden(
        self, record: Record, obj: Any, fields: dict[Any, Any], path: Path
    ) -> None:
        """What `split` leaves out would go whole into every result."""
        hidden = record.unexposed(obj, fields)
        after = state_of(record.cls).read(record.join(obj, dict(fields))) if hidden else {}
        for name, value in hidden.items():
            may_be_per_sample = (isinstance(value, list) and value) or is_array(value)
            if after.get(name) is value and (may_be_per_sample or holds_tensors(value)):
                raise needs_hook(record.cls, "select", path, f"whose split leaves out {name!r}")

    def with_policy(self, value: Any, field: _Field) -> Iterable[Any]:
        _, policy, scope, path = field.slot
        if policy is SHARED_BY_DEFAULT:
            check_metadata(value, path)
        if value is None or isinstance(policy, Shared):
            return repeat(value)
        if isinstance(policy, PerSample):
            if isinstance(value, list | tuple):
                return self.items(value if type(value) is tuple else list(value), path)
            raise not_a_list(path, value)
        if isinstance(policy, Jagged):
            if not is_jagged(value):
                raise unfit(path, policy, value)
            return self.jagged_tensor(value, path)
        if isinstance(value, Tensor) and (type(value) is not Tensor or value.__dict__):
            record = record_of(type(value))
            if record is None or is_jagged(value) or REGISTRY.hooks(type(value)).select:
                raise unfit(path, policy, value)
            return self.record(record, value, scope, path, field)
        return self.data(value, field)

    def data(self, value: Any, field: _Field) -> Iterable[Any]:
        policy, path = field.slot.policy, field.slot.path
        if isinstance(policy, Flat):
            return self.flat(value, policy, field)
        if not isinstance(policy, Pad) or not isinstance(value, Tensor):
            raise unfit(path, policy, value)
        parts = self.tensor(value, path)
        if not self.division.gives_samples or not siblings_of(policy):
            return parts
        lengths, mask = (
            sibling(field.fields.get(n), n, path) for n in (policy.lengths, policy.mask)
        )
        for name, given in (policy.lengths, lengths), (policy.mask, mask):
            if given is not None:
                self.measure(len(given), (*path[:-1], (name, path[-1][1])))
                field.filled[name] = None
        return trimmed(Padded(value, lengths, mask), policy, path)

    def flat(self, value: Any, policy: Flat, field: _Field) -> Iterable[Any]:
        path = field.slot.path
        offsets = None if policy.offsets is None else field.fields.get(policy.offsets)
        spans = flat_spans(value, policy, offsets, self.owner(policy, self.batch), path)
        self.measure(len(spans.lengths), path)
        if offsets is not None and policy.offsets not in field.filled:
            field.filled[policy.offsets] = None
            if not self.division.gives_samples:
                field.filled[policy.offsets] = [
                    offsets_of(take(spans.lengths, group), offsets.dtype, offsets.device)
                    for group in self.division.groups
                ]
        return spans.divide(self.division)

    def jagged_tensor(self, jagged: Any, path: Path) -> Sequence[Tensor]:
        spans = jagged_spans(jagged)
        self.measure(len(spans.lengths), path)
        parts = spans.divide(self.division)
        if self.division.gives_samples:
            return parts
        dtype = jagged.offsets().dtype
        return [
            self.jagged(Rows(values, take(spans.lengths, group)), spans.dim, dtype)
            for values, group in zip(parts, self.division.groups, strict=True)
        ]

    def hooked(self, hook: Callable[..., Any], obj: Any, scope: Scope, path: Path) -> list[Any]:
        size = self.size_of(obj, scope, path)
        if size is not None:
            self.measure(size, path)
        elif self.size < 0:
            name = type(obj).__name__
            raise TypeError(
                f"{where(path)} is a {name}, which does not say how many samples it has. Give it "
                f"a __len__, or call pinproto.register({name}, size=...)."
            )
        self.check_reach(hook, obj, scope, path)
        is_single = self.division.gives_samples
        indexes = (group[0] if is_single else list(group) for group in self.division.groups)
        return [self.call(hook, scope, path, obj, index) for index in indexes]


class _Field(NamedTuple):
    """A field that has a policy, the fields beside it, and the parts of those that it fills."""

    slot: Slot
    fields: Mapping[Any, Any]
    filled: dict[Any, Iterable[Any] | None]
