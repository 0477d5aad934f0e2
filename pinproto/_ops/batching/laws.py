"""Checks on an example that the batch operations undo each other."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from ..._tree.copies import private_copy
from ..._tree.handlers import Layout, RecordOnly
from ..._tree.paths import Step, render
from ...fields import Fields
from .collate import collate
from .concat import concat
from .cut import microbatches, select, uncollate
from .errors import brief
from .records import Attribute, Metadata, record_of
from .values import same

_Ignored = Callable[[str], bool]


def broken_laws(samples: Sequence[Any], fields: Fields | None, ignored: _Ignored) -> Iterator[str]:
    """A sentence for each law that the batch of `samples` breaks.

    Each side of a comparison gets a batch of its own, since a library may fill caches as it reads.
    """
    count = len(samples)
    # It repeats and reorders samples, and has them all, so that its padding is the batch's.
    order = [*reversed(range(count)), 0]

    def batch(positions: Sequence[int] = range(count)) -> Any:
        return collate([private_copy(samples[position]) for position in positions], fields)

    laws: dict[str, Callable[[], tuple[Any, Any]]] = {
        "collate(uncollate(batch))": lambda: (collate(uncollate(batch(), fields), fields), batch()),
        "concat(microbatches(batch, 2))": lambda: (
            concat(microbatches(batch(), 2, fields), fields),
            batch(),
        ),
        f"select(batch, {order})": lambda: (select(batch(), order, fields), batch(order)),
        "len(uncollate(batch))": lambda: (len(uncollate(batch(), fields)), count),
    }
    for name, law in laws.items():
        try:
            problem = first_difference(*law(), ignored)
        except Exception as error:
            problem = f"it raises {type(error).__name__}: {error}"
        if problem:
            yield f"{name}: {problem}"


def first_difference(
    actual: Any, expected: Any, ignored: _Ignored, steps: tuple[Step, ...] = ()
) -> str | None:
    path = render(steps)
    if ignored(path) or type(expected) is RecordOnly:
        return None
    if type(expected) is Layout and type(actual) is Layout:
        actual, expected = actual.value, expected.value
    record = None if isinstance(expected, Tensor | set | frozenset) else record_of(type(expected))
    if record is None or type(actual) is not type(expected):
        if same(actual, expected):
            return None
        return f"{path} is {brief(actual)}, but should be {brief(expected)}"
    ours, theirs = record.split(actual), record.split(expected)
    for key in theirs | ours:
        is_attribute = type(key) in (Attribute, Metadata)
        inside = (*steps, Step(key.name, True) if is_attribute else Step(key, record.by_attribute))
        if key in ours and key in theirs:
            if problem := first_difference(ours[key], theirs[key], ignored, inside):
                return problem
        elif not ignored(render(inside)):
            return f"{render(inside)} is {'lost' if key in theirs else 'added'}"
    return None
