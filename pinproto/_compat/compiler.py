"""Marks for `torch.compile`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch._compile import _disable_dynamo

F = TypeVar("F", bound=Callable[..., Any])


def outside_graph(function: F) -> F:
    """`torch.compiler.disable`, without the second that importing the compiler takes."""
    return cast(F, _disable_dynamo(function))


def constant_in_graph(function: F) -> F:
    """`torch.compiler.assume_constant_result`, likewise."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
