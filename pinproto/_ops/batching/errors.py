"""Messages that name the field, the samples that disagree, and the policy that would fix it."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable
from typing import Any, TypeAlias

from torch import Tensor

from ..._tree.handlers import Inner
from ..._tree.paths import Step, render

# Each key from the root, and whether it is an attribute. Plain pairs are the cheapest to make.
Path: TypeAlias = tuple[tuple[Any, bool], ...]

RAGGED_POLICIES = ("Pad()", "Jagged()", "Flat()", "PerSample()")
_MOST_NAMED = 5
_brief = reprlib.Repr()
_brief.maxother = _brief.maxstring = 60


def where(path: Path) -> str:
    return render(Step(*step) for step in path)


def fix(path: Path, *policies: str) -> str:
    """The sentence that says which `fields` argument would work."""
    keys = tuple(key for key, _ in path if type(key) is not Inner)
    if not keys:
        return f"Put it in a dict, so that `fields` can give it {' or '.join(policies)}."
    selector = keys[-1] if isinstance(keys[-1], str) else keys
    others = f", or use {' or '.join(policies[1:])}" if policies[1:] else ""
    return f"Pass fields={{{selector!r}: {policies[0]}}}{others}."


def disagreement(descriptions: Iterable[object], noun: str) -> str:
    """Such as `"(2, 4) in samples 0 and 2; (3, 4) in sample 1"`."""
    groups: dict[str, list[int]] = {}
    for position, description in enumerate(descriptions):
        groups.setdefault(str(description), []).append(position)
    named = [f"{text} in {_listed(positions, noun)}" for text, positions in groups.items()]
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
