"""From a batch to its tensors, and back."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from operator import is_
from typing import Any, TypeVar

from torch import Tensor

from .parts import items_of, keys_to
from .walk import Call, Walk

T = TypeVar("T")


class Flat(Walk):
    """A batch taken apart, which can be rebuilt later, and on another thread."""

    @property
    def uncast(self) -> set[int]:
        """The positions in `tensors` that must keep their dtype."""
        return self._selection.uncast if self._selection else set()

    @property
    def inert(self) -> Collection[int]:
        """The ids of containers that hold no tensor, if the batch is too tangled to walk them."""
        return self._inert or ()

    def key_paths(self) -> list[tuple[Any, ...]]:
        """The keys that lead to each of `tensors`. Equal lists mean the same structure."""
        found = keys_to(self._root, set(map(id, self._homes)))
        return [
            (*found[id(home)], key)[1:] for home, key in zip(self._homes, self._keys, strict=True)
        ]

    def parts_of_type(self, cls: type[T]) -> Iterator[tuple[tuple[Any, ...], T]]:
        """Each such part that a handler's `split` gave, with the keys that lead to it."""
        found = [
            (join.parts, key, part)
            for join in self._joins
            for key, part in items_of(join.parts)
            if type(part) is cls
        ]
        keys = keys_to(self._root, {id(parts) for parts, _, _ in found})
        return (((*keys[id(parts)], key)[1:], part) for parts, key, part in found)

    def nested_tensors(self) -> dict[tuple[Any, ...], Tensor]:
        """Each nested tensor that was taken apart, by the keys that lead to it."""
        found = [join for join in self._joins if join.handler.is_tensor and join.obj.is_nested]
        keys = keys_to(self._root, {id(join.parts) for join in found})
        return {keys[id(join.parts)][1:]: join.obj for join in found}

    def call_methods(self, call_one: Callable[[Call], Any]) -> None:
        """Replace each object that has its own method with `call_one(call)`."""
        for call in self.calls:
            try:
                call.home[call.key] = call_one(call)
            except Exception as error:
                self._add_path(error, call.home, call.key)
                raise

    def rebuild(self, new: Sequence[Tensor] = (), keep_repeats: bool = False) -> Any:
        """The batch with `new` in place of `tensors`. Call it once."""
        if not new and not self._joins:
            return self._root[0]
        homes, keys = self._homes, self._keys
        for index, tensor in enumerate(new):
            homes[index][keys[index]] = tensor
        repeats: dict[tuple[int, Any], Any] = {}
        for join in self._joins:
            obj, before = join.obj, join.before
            if before and all(map(is_, before, join.parts.values())):
                join.home[join.key] = obj
                continue
            try:
                joined = join.handler.join(obj, join.parts)
            except Exception as error:
                self._add_path(error, join.home, join.key)
                raise
            if keep_repeats and before:  # `KeepDtype` may apply in one of its places only
                joined = repeats.setdefault((id(obj), joined.dtype), joined)
            join.home[join.key] = joined
        return self._root[0]

    def path(self, index: int) -> str:
        """The path of `tensors[index]`, until `rebuild` is called."""
        return self._path(self._homes[index], self._keys[index])

    def blame(self, error: BaseException, tensor: Tensor) -> None:
        """Add the path of one of `tensors` to `error`."""
        for index, candidate in enumerate(self.tensors):
            if candidate is tensor:
                return error.add_note(f"at {self.path(index)}")
