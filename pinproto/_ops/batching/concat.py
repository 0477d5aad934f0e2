"""Joins batches into one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from itertools import chain
from operator import countOf
from typing import Any, TypeVar

from torch import Tensor

from ..._compat.batching import length_of
from ..._compat.tensors import is_wrapper_subclass
from ..._tree.handlers import RecordOnly
from ..._tree.registry import REGISTRY
from ..._tree.search import SCALARS
from ..._tree.selectors import NO_FIELDS, Scope
from ...fields import Fields, Flat, Jagged, Pad, PerSample, Policy, Shared
from .dense import Assembler, are_bare_tensors, attributes_of, check_dense, shape_of
from .errors import (
    Noun,
    Path,
    disagreement,
    fix,
    no_dimension,
    not_a_list,
    sizes_differ,
    unfit,
    where,
)
from .listing import Doubts, Reading, reading_of
from .merge import Column, Merge, Siblings
from .padding import check_value, pad_to
from .ragged import Rows, aligned, offsets_of
from .records import DICT_RECORD, Record, record_of
from .spans import flat_dim, flat_spans, is_jagged, jagged_spans
from .values import check_lone, check_metadata, holds_tensors, is_array, numpy, sibling
from .walk import SHARED_BY_DEFAULT, Slot, hook_of, needs_hook, scope_of

T = TypeVar("T")
_ASSEMBLER = Assembler(Noun("batch"))


def concat(batches: Iterable[T], fields: Fields | None = None) -> T:
    """Join batches into one, in order. Gradients flow back to each.

    Args:
        batches: Batches of one structure, and of any sizes.
        fields: Policies for the fields that are not simply stacked.

    Returns:
        A batch of the same class. A `Pad` field is padded to the widest.

    Raises:
        TypeError: Types are mixed, a policy does not fit its field, or a type needs a hook.
        ValueError: There are no batches, they differ in keys, shapes or shared values, or the
            fields of one disagree about its number of samples.

    Examples:
        >>> import torch, pinproto
        >>> first = {"y": torch.tensor([7, 8]), "name": ["a", "b"]}
        >>> pinproto.concat([first, {"y": torch.tensor([9]), "name": ["c"]}])
        {'y': tensor([7, 8, 9]), 'name': ['a', 'b', 'c']}
    """
    if type(batches) is not list and isinstance(batches, str | Mapping | Tensor):
        raise TypeError(f"concat takes a list of batches, not a {type(batches).__name__}")
    joined: T = Concat(scope_of(fields), list(batches), _ASSEMBLER).run()
    return joined


class Concat(Merge):
    hook_name = "concat"

    def __init__(self, scope: Scope, batches: list[Any], assembler: Assembler) -> None:
        super().__init__(scope)
        self.assembler = assembler
        self.batches = batches
        self.sizes: list[int] | None = None
        self.measured: list[Path] = []
        self.doubts: Doubts | None = None

    def run(self) -> Any:
        if not self.batches:
            raise ValueError("concat needs at least one batch")
        batch = self.column(self.batches, self.scope, ())
        if self.doubts is not None:
            self.doubts.check(self.sizes, self.measured)
        self.finish()
        return batch

    def measure(self, sizes: list[int], path: Path) -> None:
        self.measured.append(path)
        if self.sizes is None:
            self.sizes = sizes
        elif sizes != self.sizes:
            at = next(i for i, size in enumerate(sizes) if size != self.sizes[i])
            problem = sizes_differ(path, sizes[at], self.measured[0], self.sizes[at])
            raise ValueError(f"in {self.noun.at(at)}, {problem}")

    def are_per_sample(self, lists: Column, scope: Scope, path: Path) -> bool:
        """For lists that are not all empty."""
        if _types_of_items(lists) <= SCALARS:
            return reading_of(next(filter(None, lists)), scope) is Reading.SAMPLES
        readings = {reading_of(items, scope) for items in lists if items}
        if Reading.FIELDS in readings or Reading.EITHER not in readings:
            return Reading.FIELDS not in readings
        self.doubts = self.doubts or Doubts()
        self.doubts.add(path, list(map(len, lists)))
        if len(set(map(len, lists))) > 1:
            self.doubts.check(None, ())
        return False

    def column(self, column: Column, scope: Scope, path: Path) -> Any:
        cls = type(column[0])
        if countOf(map(type, column), cls) == len(column):
            if cls is Tensor and not any(map(attributes_of, column)):
                return self.tensors(column, path)
            if cls is dict:
                batch = self.plain_dicts(column, scope, path) if scope is NO_FIELDS else None
                return self.records(DICT_RECORD, column, scope, path) if batch is None else batch
        types = set(map(type, column))
        if types <= {list, tuple}:
            if not any(column):
                return cls()
            if self.are_per_sample(column, scope, path):
                return self.items(column, path)
        elif types <= SCALARS:
            return self.agreed(column, path, "PerSample()")
        self.check_alike(column, types, path)
        return self._uncommon(column, scope, path)

    def _uncommon(self, column: Column, scope: Scope, path: Path) -> Any:
        first = column[0]
        cls = type(first)
        if (hook := hook_of(cls, "concat", path)) is not None:
            sizes = [self.size_of(batch, scope, path) for batch in column]
            if None not in sizes:
                self.measure([size or 0 for size in sizes], path)
            self.check_reach(hook, first, scope, path)
            return self.call(hook, scope, path, list(column))
        if is_jagged(first):
            return self.jagged_tensors(column, path)
        if is_array(first) and first.ndim:
            self.measure(list(map(len, column)), path)
            return self.arrays(column, 0, path)
        if cls is RecordOnly:
            return first
        record = None if isinstance(first, Set) and not holds_tensors(first) else record_of(cls)
        if record is None:
            check_lone(column, path)
            return self.agreed(column, path, "PerSample()")
        if isinstance(first, Set) or (isinstance(first, Tensor) and is_wrapper_subclass(cls)):
            raise needs_hook(cls, "concat", path)
        if record.is_sequence and cls not in (list, tuple):
            lists = [list(sequence) for sequence in column]
            if any(lists) and self.are_per_sample(lists, scope, path):
                return self.listed(record, column, lists, path)
        return self.records(record, column, scope, path)

    def tensors(self, column: Column, path: Path) -> Tensor:
        check_dense(column[0], path)
        sizes = list(map(length_of, column))
        if not all(sizes):
            if not all(map(Tensor.dim, column)):
                raise no_dimension(path)
            column = aligned(column, 0, self.assembler, path)
        self.measure(sizes, path)
        return self.assembler.cat(column, 0, path)

    def items(self, column: Column, path: Path) -> Any:
        self.measure(list(map(len, column)), path)
        return (tuple if type(column[0]) is tuple else list)(chain.from_iterable(column))

    def listed(self, record: Record, column: Column, lists: Column, path: Path) -> Any:
        """Sequences of some other class than `list`, with an entry per sample."""
        others = [{k: v for k, v in record.split(s).items() if type(k) is not int} for s in column]
        items = dict(enumerate(self.items(lists, path)))
        if len(items) > (getattr(column[0], "maxlen", None) or len(items)):
            raise ValueError(f"{where(path)} has a maxlen that is too small for every sample")
        return record.join(column[0], items | self.agreed(others, path, "PerSample()"))

    def arrays(self, column: Column, dim: int, path: Path) -> Any:
        np = numpy()
        filled = [array for array in column if array.size] or column[:1]
        if len({a.dtype.kind if a.dtype.kind in "SU" else a.dtype for a in filled}) > 1:
            raise self.assembler.mixed_dtypes(column, path)
        filled = [a if a.size or a.ndim > 1 else filled[0].take([], dim) for a in column]
        try:
            return (np.ma if hasattr(column[0], "mask") else np).concatenate(filled, dim)
        except ValueError as error:
            raise self.assembler.explained(error, column, path, ("PerSample()",)) from None

    def jagged_tensors(self, column: Column, path: Path) -> Tensor:
        spans = list(map(jagged_spans, column))
        self.measure([len(each.lengths) for each in spans], path)
        if len({each.dim for each in spans}) > 1:
            dims = disagreement((f"dimension {each.dim + 1}" for each in spans), self.noun)
            raise ValueError(f"{where(path)} is ragged in {dims}")
        dim, lengths = spans[0].dim, list(chain.from_iterable(each.lengths for each in spans))
        pieces = [each.rows(range(len(each.lengths))) for each in spans]
        values = self.assembler.cat(aligned(pieces, dim, self.assembler, path), dim, path)
        return self.jagged(Rows(values, lengths), dim, column[0].offsets().dtype)

    def with_policy(self, column: Column, slot: Slot, siblings: Siblings) -> Any:
        _, policy, scope, path = slot
        first, types = column[0], set(map(type, column))
        if policy is SHARED_BY_DEFAULT:
            check_metadata(first, path)
        if isinstance(policy, Shared):
            return self.agreed(column, path, "PerSample()", owner=policy is SHARED_BY_DEFAULT)
        if types == {type(None)}:
            return None
        self.check_alike(column, types, path)
        if isinstance(policy, PerSample):
            if not isinstance(first, list | tuple):
                raise not_a_list(path, first)
            return self.items(column, path)
        if isinstance(policy, Jagged):
            if not is_jagged(first):
                raise unfit(path, policy, first)
            return self.jagged_tensors(column, path)
        if isinstance(first, Tensor) and not are_bare_tensors(column):
            record = record_of(type(first))
            if (
                record is None
                or is_wrapper_subclass(type(first))
                or REGISTRY.hooks(type(first)).concat
            ):
                raise unfit(path, policy, first)
            return self.records(record, column, scope, path, (policy, siblings))
        return self.data(column, policy, path, siblings)

    def data(self, column: Column, policy: Policy | None, path: Path, siblings: Siblings) -> Any:
        if policy is None:
            return self.tensors(column, path)
        if isinstance(policy, Flat):
            return self.flat(column, policy, path, siblings)
        if not isinstance(policy, Pad) or not isinstance(column[0], Tensor):
            raise unfit(path, policy, column[0])
        for name in policy.lengths, policy.mask:
            if name is not None:
                given = [sibling(value, name, path) for value in siblings.given[name]]
                at = (*path[:-1], (name, path[-1][1]))
                # Lengths never differ in width, so this only joins them.
                siblings.fill(name, self.padded(given, Pad(0, side=policy.side), at), path)
        return self.padded(column, policy, path)

    def padded(self, column: Column, policy: Pad, path: Path) -> Tensor:
        column = aligned(column, 0, self.assembler, path)
        if len({tensor.dim() for tensor in column}) > 1:
            advice = f"Pad needs one number of dimensions. {fix(path, 'PerSample()')}"
            raise self.assembler.ragged(column, path, advice)
        check_value(policy, column[0].dtype, path)
        size = list(map(max, zip(*map(shape_of, column), strict=True)))[1:]
        return self.tensors([pad_to(t, size, policy.value, policy.side) for t in column], path)

    def flat(self, column: Column, policy: Flat, path: Path, siblings: Siblings) -> Any:
        dim = max(flat_dim(value, policy, path)[0] for value in column)
        if policy.offsets is not None or policy.counts is not None:
            given = siblings.given[policy.offsets] if policy.offsets else [None] * len(column)
            owners = self.owner(policy, self.batches)
            lengths = [
                flat_spans(value, policy, offsets, owner, path).lengths
                for value, offsets, owner in zip(column, given, owners, strict=True)
            ]
            self.measure(list(map(len, lengths)), path)
            if policy.offsets is not None and (model := given[0]) is not None:
                joined = offsets_of(list(chain.from_iterable(lengths)), model.dtype, model.device)
                siblings.fill(policy.offsets, joined, path)
        if isinstance(column[0], Tensor):
            return self.assembler.cat(aligned(column, dim, self.assembler, path), dim, path)
        if is_array(column[0]):
            return self.arrays(column, dim, path)
        return (tuple if type(column[0]) is tuple else list)(chain.from_iterable(column))


def _types_of_items(lists: Column) -> set[type]:
    return set(map(type, chain.from_iterable(lists)))
