"""Marks for `torch.compile`, and what it cannot trace by itself."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

from torch import Tensor
from torch.compiler import disable, is_dynamo_compiling

from . import private

F = TypeVar("F", bound=Callable[..., Any])


def outside_graph(function: F) -> F:
    """`torch.compiler.disable`, without the second that importing the compiler takes."""
    return cast(F, private("torch._compile:_disable_dynamo", disable)(function))


def constant_in_graph(function: F) -> F:
    """`torch.compiler.assume_constant_result`, likewise."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


_noted = threading.local()
_COMPILERS_MARKS = ("_dynamo", "_has_dynamo", "_specialize_on")


def attributes_of(tensor: Tensor) -> dict[str, Any]:
    """`vars(tensor)`, which the compiler refuses to trace."""
    if not is_dynamo_compiling():  # it may give up on one frame, and trace those inside
        return vars(tensor)
    from torch._dynamo.comptime import comptime

    comptime(_note_names)
    return {name: getattr(tensor, name) for name in _noted_names()}


def _note_names(context: Any) -> None:
    """Runs inside the compiler, and has it compile again for a tensor with other attributes."""
    names: dict[str, Any] = {}
    with suppress(AttributeError, ImportError):
        from torch._dynamo.guards import GuardBuilder, install_guard
        from torch._dynamo.source import AttrSource

        local = context.get_local("tensor")
        variable = local._i_will_not_complain_if_bc_breaks_VariableTracker().realize()
        tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
        argument = variable.as_proxy().node.meta.get("grapharg")
        if argument is not None and variable.source is not None:
            names |= vars(argument.example)
            attributes = AttrSource(variable.source, "__dict__")
            install_guard(attributes.make_guard(GuardBuilder.SEQUENCE_LENGTH))
        names |= tracer.output.side_effects.store_attr_mutations.get(variable, {})
    # The compiler's own marks, as from `mark_dynamic`, describe the input alone.
    _noted.names = tuple(name for name in names if not name.startswith(_COMPILERS_MARKS))


@constant_in_graph
def _noted_names() -> tuple[str, ...]:
    return cast(tuple[str, ...], _noted.names)
