"""Policies, which say how one field of a batch is treated.

A `fields` argument maps a selector to a policy, or to a tuple of them. A string selects that key
or attribute at any depth. A tuple is a path from the root, such as `(1, "boxes")`.

>>> import torch, pinproto
>>> batch = {"image": torch.rand(2), "boxes": torch.rand(2), "sizes": torch.ones(2)}
>>> fields = {"boxes": KeepDtype(), "sizes": Host()}
>>> moved = pinproto.to(batch, "meta", dtype=torch.half, fields=fields)
>>> moved["image"].dtype, moved["boxes"].dtype, moved["sizes"].device.type
(torch.float16, torch.float32, 'cpu')
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeAlias

__all__ = ["Fields", "Host", "KeepDtype", "Policy", "Selector"]


class Policy:
    """The base of all policies. An operation ignores those that are about something else."""

    about: ClassVar[Literal["moving", "batching"]] = "batching"


@dataclass(frozen=True)
class Host(Policy):
    """The field is never moved off the CPU, and never cast."""

    about = "moving"


@dataclass(frozen=True)
class KeepDtype(Policy):
    """The field is moved, but never cast."""

    about = "moving"


Selector: TypeAlias = str | tuple[Hashable, ...]
# The keys are selectors. A mapping's key type is invariant, so `Selector` would refuse `str` keys.
Fields: TypeAlias = Mapping[Any, Policy | tuple[Policy, ...]]
