"""Makes a batch from samples."""

from __future__ import annotations

import array
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from itertools import chain
from operator import countOf
from pathlib import PurePath
from typing import Any, Protocol, TypeAlias, TypeVar, overload

import torch
from torch import Tensor

from ..._compat.batching import COLLATE_TABLE, added_table_entry, table_is_edited
from ..._compat.tensors import is_wrapper_subclass
from ..._tree.plugins import package_of
from ..._tree.registry import REGISTRY
from ..._tree.search import SCALARS
from ..._tree.selectors import NO_FIELDS, Scope
from ..._tree.tangles import MAX_DEPTH
from ...fields import Fields, Flat, Jagged, Pad, PerSample, Policy, Shared
from ...protocols import SupportsCollate
from .dense import Allocator, Assembler, are_bare_tensors, attributes_of, check_dense, from_array
from .errors import Noun, Path, brief, fix, unfit, where
from .merge import Column, Merge, Siblings, are_alike
from .mixtures import is_view, like_the_first
from .padding import pad_samples
from .ragged import concatenated, holds_plain_items, offsets_of
from .records import DICT_RECORD, record_of
from .values import check_opaque, check_unmasked, holds_tensors, is_array, is_number, numpy
from .walk import SHARED_BY_DEFAULT, Slot, hook_of, needs_hook, scope_of, too_deep

T = TypeVar("T")
K = TypeVar("K")


class _Array(Protocol):
    @property
    def __array_interface__(self) -> Any: ...


_ChangesClass: TypeAlias = SupportsCollate | Sequence[Any] | PurePath | _Array

_SAMPLE = Noun("sample")
_ASSEMBLER = Assembler(_SAMPLE)
_NUMBERS = {int, float, bool}
_TRANSPOSED = (torch.Size, range, bytearray, memoryview, array.array)  # as torch does


@overload
def collate(samples: Iterable[int | float], fields: Fields | None = None) -> Tensor: ...
@overload
def collate(samples: Iterable[dict[K, Any]], fields: Fields | None = None) -> dict[K, Any]: ...
@overload
def collate(samples: Iterable[_ChangesClass], fields: Fields | None = None) -> Any: ...
@overload
def collate(samples: Iterable[T], fields: Fields | None = None) -> T: ...
def collate(samples: Iterable[Any], fields: Fields | None = None) -> Any:
    """Make a batch from samples, with nothing lost. It works as any loader's `collate_fn`.

    Where torch's `default_collate` succeeds and loses nothing, the result is the same.

    Args:
        samples: Values of one structure.
        fields: Policies for the fields that are not simply stacked.

    Returns:
        The batch. It has the class of the samples, except that numbers and arrays become tensors,
        strings are listed, tuples become lists, and a hook may return what it likes.

    Raises:
        TypeError: Types are mixed, a policy does not fit its field, or a type needs a hook.
        ValueError: There are no samples, or they differ in keys, shapes or metadata.

    Examples:
        >>> import pinproto
        >>> from pinproto.fields import Pad
        >>> samples = [{"tokens": [1, 2], "name": "a"}, {"tokens": [3], "name": "b"}]
        >>> pinproto.collate(samples, {"tokens": Pad(0)})
        {'tokens': tensor([[1, 2],
                [3, 0]]), 'name': ['a', 'b']}
    """
    return _Collate(scope_of(fields), _ASSEMBLER).run(samples)


class Collator:
    """`collate` with its `fields` checked once, and with memory from `empty` for large results."""

    def __init__(self, fields: Fields | None = None, empty: Allocator | None = None) -> None:
        self._scope = scope_of(fields)
        self.fields = None if fields is None else dict(fields)
        self._assembler = Assembler(_SAMPLE, empty)

    def with_allocator(self, empty: Allocator) -> Collator:
        return Collator(self.fields, empty)

    def __call__(self, samples: Iterable[Any]) -> Any:
        return _Collate(self._scope, self._assembler).run(samples)

    def __repr__(self) -> str:
        return f"pinproto.collate(fields={self.fields!r})"


class _Collate(Merge):
    hook_name = "collate"

    def __init__(self, scope: Scope, assembler: Assembler) -> None:
        super().__init__(scope)
        self.assembler = assembler
        self.reads_table = table_is_edited()

    def run(self, samples: Iterable[Any]) -> Any:
        if type(samples) is not list and type(samples) is not tuple:
            if isinstance(samples, str | Mapping) and not hasattr(samples, "batch_size"):
                raise TypeError(f"collate takes a list of samples, not a {type(samples).__name__}")
            samples = list(samples)
        if not samples:
            raise ValueError("collate needs at least one sample")
        batch = self.column(samples, self.scope, ())
        self.finish()
        return batch

    def column(self, column: Column, scope: Scope, path: Path) -> Any:
        cls = type(column[0])
        if self.reads_table and (entry := _table_entry(cls)) is not None:
            return entry(column, collate_fn_map=COLLATE_TABLE)
        if countOf(map(type, column), cls) != len(column):
            return self._uncommon(column, set(map(type, column)), scope, path)
        if cls is Tensor:
            if not any(map(attributes_of, column)):
                return self.assembler.stack(column, path)
        elif cls is dict:
            batch = self.plain_dicts(column, scope, path) if scope is NO_FIELDS else None
            return self.records(DICT_RECORD, column, scope, path) if batch is None else batch
        elif cls in _NUMBERS:
            return self.assembler.numbers(column, {cls}, path)
        elif cls is str:
            return column[:]
        elif cls is tuple or cls is list:
            if not scope.heads and countOf(map(len, column), len(column[0])) == len(column):
                if len(path) >= MAX_DEPTH:
                    raise too_deep(path)
                columns = enumerate(zip(*column, strict=True))
                return [self.column(values, scope, (*path, (i, False))) for i, values in columns]
        elif (np := numpy()) is not None:
            if cls is np.ndarray:
                return self.assembler.stack_arrays(column, path)
            if cls.__module__ == "numpy" and issubclass(cls, (np.number, np.bool_)):
                return self.assembler.numbers(column, {cls}, path)
        return self._uncommon(column, {cls}, scope, path)

    def _uncommon(self, column: Column, types: set[type], scope: Scope, path: Path) -> Any:
        first = column[0]
        cls = type(first)
        if (hook := hook_of(cls, "collate", path)) is not None:
            self.check_alike(column, types, path)
            self.check_reach(hook, first, scope, path)
            return self.call(hook, scope, path, list(column))
        if types == {type(None)}:
            return None
        one_of_each = [first] if len(types) == 1 else list({type(v): v for v in column}.values())
        if all(map(is_number, one_of_each)) or (
            any(map(is_number, one_of_each)) and all(map(_is_scalar, column))
        ):
            return self.assembler.numbers(column, types, path)
        if _is_text(column, one_of_each):
            return column[:]
        if any(is_array(value) and hasattr(value, "mask") for value in one_of_each):
            check_unmasked(column, path, self.noun)
        if all(map(is_array, one_of_each)):
            return self.assembler.stack_arrays(column, path)
        if len(types) > 1 and all(type(v) in _BARE or is_array(v) for v in one_of_each):
            return self.column([from_array(v).as_subclass(Tensor) for v in column], scope, path)
        if not are_alike(types) and (alike := like_the_first(column)) is not None:
            return self.column(alike, scope, path)
        self.check_alike(column, types, path)
        if isinstance(first, Tensor):
            return self._labelled(column, None, scope, path, Siblings({}))
        if cls is tuple or cls is list or cls in _TRANSPOSED:
            column, cls = (column if types == {list} else list(map(list, column))), list
        if isinstance(first, Set):
            raise needs_hook(cls, "collate", path, "whose items have no order to batch them by")
        if (record := record_of(cls)) is not None:
            if record.is_collection and not record.may_hide_state and is_view(first):
                return self._views(column, scope, path)
            return self.records(record, column, scope, path)
        check_opaque(column, path)
        return column[:]

    def _views(self, column: Column, scope: Scope, path: Path) -> Any:
        """As in torch: the class is kept if its constructor takes the items."""
        cls = type(column[0])
        items = self.column(
            list(map(dict if issubclass(cls, Mapping) else list, column)),
            self.entering(cls, column, scope),
            path,
        )
        try:
            return cls(items)
        except TypeError:
            return items

    def with_policy(self, column: Column, slot: Slot, siblings: Siblings) -> Any:
        _, policy, scope, path = slot
        if isinstance(policy, PerSample):
            return list(column)
        if isinstance(policy, Shared):
            return self.agreed(column, path, "PerSample()", owner=policy is SHARED_BY_DEFAULT)
        if are_bare_tensors(column):
            return self.data(column, policy, path, siblings)
        types = set(map(type, column))
        if types == {type(None)}:
            return None
        if any(issubclass(cls, Tensor) for cls in types) and any(
            isinstance(v, Tensor) and (type(v) is not Tensor or v.__dict__) for v in column
        ):
            self.check_alike(column, types, path)
            return self._labelled(column, policy, scope, path, siblings)
        return self.data(column, policy, path, siblings)

    def _labelled(
        self, column: Column, policy: Policy | None, scope: Scope, path: Path, siblings: Siblings
    ) -> Any:
        """Tensors with a class or attributes, which the batch keeps."""
        cls = type(column[0])
        check_dense(column[0], path)
        if isinstance(policy, Jagged) and cls not in _BARE:
            raise TypeError(
                f"{where(path)} is a {cls.__name__}, and a jagged tensor would lose that class. "
                f"{fix(path, 'PerSample()', 'Pad()', 'Flat()')}"
            )
        if policy is not None and REGISTRY.hooks(cls).collate:
            raise unfit(path, policy, column[0])
        if is_wrapper_subclass(cls) or (record := record_of(cls)) is None:
            if policy is None and type(batch := self.assembler.stack(column, path)) is cls:
                return batch
            raise needs_hook(cls, "collate", path)
        return self.records(record, column, scope, path, (policy, siblings))

    def data(self, column: Column, policy: Policy | None, path: Path, siblings: Siblings) -> Any:
        if policy is None:
            return self.assembler.stack(column, path)
        if isinstance(policy, Pad):
            values, lengths, mask = pad_samples(column, policy, self.assembler, path)
            if policy.lengths is not None and lengths is not None:
                _check_given(policy.lengths, siblings, lengths, path)
                siblings.fill(policy.lengths, lengths, path)
            if policy.mask is not None and mask is not None:
                _check_given(policy.mask, siblings, mask, path)
                siblings.fill(policy.mask, mask, path)
            return values
        if isinstance(policy, Jagged):
            return self.jagged(concatenated(column, 0, policy, self.assembler, path))
        if not isinstance(policy, Flat):
            raise unfit(path, policy, column[0])
        flat: Any
        if policy.dim == 0 and holds_plain_items(column):
            flat, counts = list(chain.from_iterable(column)), list(map(len, column))
        else:
            flat, counts = concatenated(column, policy.dim, policy, self.assembler, path)
        if policy.offsets is not None:
            _check_given(policy.offsets, siblings, None, path)
            device = getattr(flat, "device", torch.device("cpu"))
            siblings.fill(policy.offsets, offsets_of(counts, torch.int32, device), path)
        return flat


_BARE = (Tensor, torch.nn.Parameter)


def _table_entry(cls: type) -> Callable[..., Any] | None:
    """MONAI adds its own entry on first use, and a batch must not change its form mid-run."""
    entry = added_table_entry(cls)
    is_librarys = entry is not None and package_of(entry) == package_of(cls)
    return None if is_librarys and REGISTRY.hooks(cls).collate else entry


def _is_text(column: Column, one_of_each: list[Any]) -> bool:
    """Strings, perhaps among other values. torch lists whatever follows a first string."""
    if not any(isinstance(value, str | bytes) for value in one_of_each):
        return False
    if all(
        isinstance(v, str | bytes | PurePath) or type(v) in SCALARS or is_number(v)
        for v in one_of_each
    ):
        return True
    return isinstance(column[0], str | bytes) and not any(
        holds_tensors(v) or is_array(v) for v in column
    )


def _is_scalar(value: Any) -> bool:
    is_data = is_array(value) or (type(value) is Tensor and not value.requires_grad)
    return is_number(value) or (is_data and value.ndim == 0)


def _check_given(name: str, siblings: Siblings, made: Tensor | None, path: Path) -> None:
    """Samples may bring a sibling of their own, such as a mask of ones, if it says nothing more."""
    given = siblings.given.get(name, ())
    if set(map(type, given)) <= {type(None)}:
        return
    is_mask = made is not None and made.dtype is torch.bool
    wanted = [] if made is None else (made.flatten(1).sum(1) if is_mask else made).tolist()
    for position, value in enumerate(given):
        if value is None:
            continue
        if made is not None and is_mask and isinstance(value, list):
            if value.count(1) == len(value) == wanted[position]:
                continue
        elif made is not None and not isinstance(value, str):
            tensor = torch.as_tensor(value)
            is_full = is_mask and tensor.numel() == wanted[position] and bool((tensor == 1).all())
            if is_full or (not is_mask and tensor.tolist() == wanted[position]):
                continue
        raise ValueError(
            f"the policy of {where(path)} fills {name!r}, which would overwrite {brief(value)} in "
            f"sample {position}. Choose another name, or give {name!r} a policy of its own instead."
        )
