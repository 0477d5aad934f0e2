"""Messages that name the field, the samples that disagree, and the policy that would fix it."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from ..._tree.handlers import Inner
from ..._tree.paths import Step, render

# Each key from the root, and whether it is an attribute. Plain pairs are the cheapest to make.
Path: TypeAlias = tuple[tuple[Any, bool], ...]

RAGGED_POLICIES = ("Pad()", "Jagged()", "Flat()", "PerSample()")
_MOST_NAMED = 5
_brief = reprlib.Repr()
_brief.maxother = _brief.maxstring = 60


class Noun(NamedTuple):
    """What the things being merged are called, and their numbers if those are not 0, 1, 2..."""

    name: str
    labels: Sequence[int] = ()

    def __str__(self) -> str:
        return self.name

    def at(self, position: int) -> str:
        return f"{self.name} {self.labels[position] if self.labels else position}"


def where(path: Path) -> str:
    return render(Step(*step) for step in path)


def selector_of(path: Path) -> tuple[Any, ...]:
    return tuple(key for key, _ in path if type(key) is not Inner)


def fix(path: Path, *policies: str) -> str:
    """The sentence that says which `fields` argument would work."""
    keys = selector_of(path)
    if not keys:
        return f"Put it in a dict, so that `fields` can give it {' or '.join(policies)}."
    selector = keys[-1] if isinstance(keys[-1], str) else keys
    others = f", or use {' or '.join(policies[1:])}" if policies[1:] else ""
    return f"Pass fields={{{selector!r}: {policies[0]}}}{others}."


def disagreement(descriptions: Iterable[object], noun: Noun) -> str:
    """Such as `"(2, 4) in samples 0 and 2; (3, 4) in sample 1"`."""
    groups: dict[str, list[int]] = {}
    for position, description in enumerate(descriptions):
        groups.setdefault(str(description), []).append(
            noun.labels[position] if noun.labels else position
        )
    named = [f"{text} in {_listed(positions, noun.name)}" for text, positions in groups.items()]
    return "; ".join(named[:_MOST_NAMED] + ["and so on"] * (len(named) > _MOST_NAMED))


def _listed(positions: list[int], noun: str) -> str:
    if len(positions) == 1:
        return f"{noun} {positions[0]}"
    plural = f"{noun}es" if noun.endswith("ch") else f"{noun}s"
    shown = [str(position) for position in positions[:_MOST_NAMED]]
    last = f"{len(positions) - _MOST_NAMED} more" if len(positions) > _MOST_NAMED else shown.pop()
    return f"{plural} {', '.join(shown)} and {last}"


def kind_of(value: object) -> str:
    return "None" if value is None else type(value).__name__


def brief(value: object) -> str:
    if isinstance(value, Tensor) and value.numel() > 8:
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return _brief.repr(value)


def unfit(path: Path, policy: object, value: object) -> TypeError:
    return TypeError(
        f"{where(path)} is of type {kind_of(value)}, which {type(policy).__name__} does not fit. "
        f"Give that policy to the tensors themselves. {fix(path, 'PerSample()', 'Shared()')}"
    )


def sizes_differ(path: Path, size: int, other: Path, other_size: int) -> str:
    shared = next((i for i, (a, b) in enumerate(zip(path, other, strict=False)) if a != b), 0)
    is_in_one_list = shared > 0 and type(path[shared][0]) is int
    if not is_in_one_list and len(path) > shared + 1 and type(path[-1][0]) is int:
        shared, is_in_one_list = len(path) - 1, True
    advice = fix(path, "Flat(counts=...)", "Shared()", "PerSample()")
    if is_in_one_list:
        advice = "A list of tensors, or of tuples of strings, is not taken to be one per sample. "
        advice += fix(path[:shared], "PerSample()")
    return (
        f"{where(path)} has {size} entries, but {where(other)} has {other_size}, and each should "
        f"have one per sample. Give a policy to the one that does not. {advice}"
    )


def no_dimension(path: Path) -> ValueError:
    return ValueError(
        f"{where(path)} has no dimensions, so it has no entry per sample. Leave it out of the "
        f"batch, or make it one value for all. {fix(path, 'Shared()')}"
    )


def not_a_list(path: Path, value: object) -> TypeError:
    return TypeError(
        f"{where(path)} is of type {kind_of(value)}, but a PerSample field of a batch is a list. "
        f"Leave the policy out, or use another. {fix(path, 'Shared()')}"
    )
