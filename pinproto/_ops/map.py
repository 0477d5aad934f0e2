"""`tensors`, `map_tensors` and `copy_into`. None of them calls an object's own `to`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._compat.jagged import noted_bounds
from .._transfer import copying
from .._tree.flatten import Flat
from .._tree.handlers import Inner, Layout, RecordOnly
from .._tree.search import holds_tensors

T = TypeVar("T")


def tensors(obj: object) -> list[Tensor]:
    """List the tensors in `obj`, depth first and in the order of each container.

    A tensor that appears twice is listed twice. A jagged tensor or a `DTensor` is one tensor.

    Args:
        obj: A tensor, or any nesting of containers.

    Returns:
        The tensors themselves, not copies.

    Raises:
        ValueError: Tensors are in a cycle, or nested past 100 levels.

    Examples:
        >>> import torch, pinproto
        >>> pinproto.tensors({"x": [torch.tensor(1), "a"], "y": torch.tensor(2)})
        [tensor(1), tensor(2)]
    """
    return Flat(obj, "map").tensors


def map_tensors(fn: Callable[[Tensor], Tensor], obj: T) -> T:
    """Replace each tensor in `obj` with `fn(tensor)`, and keep classes and attributes.

    Args:
        fn: Called on each of `tensors(obj)`, in that order.
        obj: A tensor, or any nesting of containers. It is not modified.

    Returns:
        A batch of the same classes as `obj`.

    Raises:
        TypeError: `fn` returned something other than a tensor.
        ValueError: Tensors are in a cycle, or nested past 100 levels.

    Examples:
        >>> import torch, pinproto
        >>> pinproto.map_tensors(torch.neg, {"x": (torch.tensor(1), "a")})
        {'x': (tensor(-1), 'a')}
    """
    if not callable(fn):
        raise TypeError(f"map_tensors takes the function first, not a {type(fn).__name__}")
    flat, results = Flat(obj, "map"), list[Tensor]()
    try:
        for tensor in flat.tensors:
            result: object = fn(tensor)
            if not isinstance(result, Tensor):
                raise TypeError(f"fn must return a tensor, not {type(result).__name__}")
            results.append(result)
    except Exception as error:
        error.add_note(f"at {flat.path(len(results))}")
        raise
    mapped: T = flat.rebuild(results)
    return mapped


def copy_into(target: object, source: object, *, non_blocking: bool = False) -> None:
    """Write each tensor of `source` into the tensor at the same path in `target`.

    The target's tensors keep their memory, device and dtype, as the static inputs of a CUDA graph
    must. Small tensors travel together. Only tensors are written, and no gradient is tracked.

    Args:
        target: A tensor, or any nesting of containers.
        source: A batch with tensors of the same shapes at the same paths.
        non_blocking: Do not wait for a copy to CUDA. Other copies are always complete on return.

    Raises:
        ValueError: The paths or shapes differ, something that the target has cached would go
            stale, or one tensor would get two values. Nothing has been written.

    Examples:
        >>> import torch, pinproto
        >>> static = {"x": torch.zeros(2)}
        >>> pinproto.copy_into(static, {"x": torch.ones(2)})
        >>> static
        {'x': tensor([1., 1.])}
    """
    into, out_of = Flat(target, "open"), Flat(source, "open")
    order = _source_order(into, out_of)
    sources = [out_of.tensors[index] for index in order]
    for index, (old, new) in enumerate(zip(into.tensors, sources, strict=True)):
        if _shape(old) != _shape(new):
            raise ValueError(
                f"{into.path(index)} has shape {_shape(old)} in the target "
                f"and {_shape(new)} in the source"
            )
    _check_layouts(into, out_of)
    _check_jagged_bounds(into, out_of)
    _check_caches(into)
    if len(set(map(id, into.tensors))) < len(sources):
        _check_repeats(into, sources)
    copying.copy_into(into.tensors, sources, non_blocking, out_of.blame)


def _source_order(target: Flat, source: Flat) -> list[int]:
    """For each of the target's tensors, the position of the source's."""
    wanted, offered = target.key_paths(), source.key_paths()
    if wanted == offered:
        return list(range(len(wanted)))
    wanted, offered = list(map(_named, wanted)), list(map(_named, offered))
    positions = {keys: index for index, keys in enumerate(offered)}
    for flat, own, others, who, other in (
        (target, wanted, positions, "target", "source"),
        (source, offered, set(wanted), "source", "target"),
    ):
        for index, keys in enumerate(own):
            if keys not in others:
                raise ValueError(f"{flat.path(index)} is a tensor in the {who} but not the {other}")
    return [positions[keys] for keys in wanted]


def _check_layouts(target: Flat, source: Flat) -> None:
    if not (wanted := list(target.parts_of_type(Layout))):
        return
    offered = {_named(keys): layout.value for keys, layout in source.parts_of_type(Layout)}
    for keys, layout in wanted:
        old, new = (
            value.tolist() if isinstance(value, Tensor) else value
            for value in (layout.value, offered.get(_named(keys)))
        )
        if old != new:
            raise ValueError(
                f"{target.path_of(keys)} is {old} in the target and {new} in the source, "
                "so the target would misread the new tensors"
            )


def _check_caches(target: Flat) -> None:
    for keys, wrapped in target.parts_of_type(RecordOnly):
        if holds_tensors(wrapped):
            raise ValueError(
                f"{target.path_of(keys)} holds tensors that copy_into cannot write, so they would "
                "be stale. If it is a cache, map_tensors(lambda t: t, target) gives a target "
                "without it, on the same memory."
            )


def _check_jagged_bounds(target: Flat, source: Flat) -> None:
    wanted = target.nested_tensors()
    offered = {_named(keys): new for keys, new in source.nested_tensors().items()} if wanted else {}
    for keys, old in wanted.items():
        least, most = noted_bounds(old) if old.layout is torch.jagged else (None, None)
        if old.is_meta or (least is None and most is None):
            continue
        for length in _extreme_lengths(offered[_named(keys)]):
            if length < (least or 0) or (most is not None and length > most):
                raise ValueError(
                    f"{target.path_of(keys)} has min_seqlen={least} and max_seqlen={most} in the "
                    f"target, so it would misread the source's rows of length {length}. Make the "
                    "target with wider bounds, by torch.nested.nested_tensor_from_jagged."
                )


def _extreme_lengths(jagged: Any) -> list[int]:
    least, most = noted_bounds(jagged)
    if least is not None and most is not None:  # reading the lengths may wait for a GPU
        return [least, most]
    lengths = jagged.offsets().diff() if jagged.lengths() is None else jagged.lengths()
    return [int(length) for length in lengths.aminmax()] if len(lengths) else []


def _check_repeats(target: Flat, sources: list[Tensor]) -> None:
    firsts: dict[int, int] = {}
    for index, (tensor, source) in enumerate(zip(target.tensors, sources, strict=True)):
        first = firsts.setdefault(id(tensor), index)
        if source is not sources[first] and not _same_values(source, sources[first]):
            raise ValueError(
                f"{target.path(first)} and {target.path(index)} are one tensor in the target, "
                "but differ in the source. Give the target a tensor for each."
            )


def _same_values(left: Tensor, right: Tensor) -> bool:
    if left.is_meta or right.is_meta:
        return True
    right = right.to(left.device)
    return bool(((left == right) | (left.isnan() & right.isnan())).all())


def _named(keys: tuple[Any, ...]) -> tuple[Any, ...]:
    """Without the steps that users do not see, so that a dict can fill a `BatchEncoding`."""
    return tuple(key for key in keys if type(key) is not Inner or key.text)


def _shape(tensor: Tensor) -> tuple[Any, ...]:
    if tensor.is_nested:
        return tuple(tuple(row.shape) for row in tensor.unbind())
    return tuple(tensor.shape)
