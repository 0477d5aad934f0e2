"""Calls an object's own `to`, `pin_memory` or `record_stream` the way its signature asks."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from inspect import Parameter
from types import CodeType, FrameType
from typing import Any, Literal, TypeAlias

Operation: TypeAlias = Literal["to", "pin_memory", "record_stream"]

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_DEVICE_NAME = re.compile(r"device|(^|_)(dev|gpu|cuda|rank)($|_)")
_PLACE_NAME = re.compile(r"d|target|where|dst|dest|destination|loc|location|place|arg")
_LOOSE_ANNOTATION = re.compile(r"\b(str|int|Any|object|_empty)\b")


@dataclass(frozen=True, eq=False)
class Method:
    """How to call one class's method."""

    name: Operation
    # The parameter that takes the device or stream: "" by position, None if there is none.
    target: str | None
    # The options of `to` that it names, and whether each is passed even when it is unset.
    options: Mapping[str, bool] = field(default_factory=dict)
    bodies: frozenset[CodeType] = frozenset()

    def __call__(self, obj: Any, target: Any, **offered: Any) -> Any:
        keywords = {
            name: offered[name]
            for name, always in self.options.items()
            if always or offered[name]  # otherwise the method's own default stands
        }
        if self.target:
            keywords[self.target] = target
        bound = getattr(obj, self.name)
        result = bound(target, **keywords) if self.target == "" else bound(**keywords)
        return obj if result is None else result

    def running_on(self) -> set[int]:
        """The ids of the objects on which this thread is inside the method.

        The stack also shows a call that the user made, which a flag of ours would miss: the
        method would then run twice.
        """
        running = set()
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            code = frame.f_code
            if code is _CALL and frame.f_locals["self"].name == self.name:
                running.add(id(frame.f_locals["obj"]))
            elif code.co_name == self.name and code in self.bodies and code.co_argcount:
                running.add(id(frame.f_locals.get(code.co_varnames[0])))
            frame = frame.f_back
        return running


_CALL = Method.__call__.__code__


def read_method(owner: type, name: Operation) -> Method | None:
    """The method that `owner` itself defines, or None if that attribute is something else."""
    function = getattr(owner, name, None)
    if (
        not (callable(function) and inspect.isroutine(function))
        or isinstance(vars(owner)[name], staticmethod | classmethod)
        or name in getattr(owner, "__dataclass_fields__", ())
    ):
        return None
    parameters = _parameters(function)
    bodies = frozenset(
        code
        for base in owner.__mro__
        if (code := getattr(inspect.unwrap(vars(base).get(name, len)), "__code__", None))
    )
    if name == "record_stream":
        return Method(name, "", bodies=bodies)
    named = {
        p.name: p for p in parameters or () if p.kind not in (*_VARIADIC, Parameter.POSITIONAL_ONLY)
    }
    if name == "pin_memory":
        by_position = parameters and parameters[0].name == "device" and "device" not in named
        target = "device" if "device" in named else "" if by_position else None
        return Method(name, target, bodies=bodies)
    if parameters is None:  # compiled, with its signature in its docstring at best
        return Method(name, "") if "device" in (function.__doc__ or "").lower() else None
    target = _device_parameter(parameters)
    if target is None:
        return None
    options: dict[str, bool] = {
        option: option == "non_blocking" or named[option].default is Parameter.empty
        for option in ("non_blocking", "dtype", "skip", "keep_sharing")
        if option in named
    }
    return Method(name, target, options, bodies)


def _parameters(function: Callable[..., Any]) -> list[Parameter] | None:
    """The parameters after `self`."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:
        return None
    return parameters if parameters and parameters[0].kind in _VARIADIC else parameters[1:]


def _device_parameter(parameters: list[Parameter]) -> str | None:
    """Where a `to` takes its device, or None if it converts units or the like."""
    if not parameters:
        return None
    first = parameters[0]
    for parameter in parameters:
        if parameter.kind not in _VARIADIC and _DEVICE_NAME.search(parameter.name):
            positional = parameter is first and first.kind is not Parameter.KEYWORD_ONLY
            return "" if positional else parameter.name
    if first.kind is Parameter.VAR_KEYWORD:
        return "device"
    annotation = str(first.annotation)
    vague = first.kind is Parameter.VAR_POSITIONAL or _PLACE_NAME.fullmatch(first.name)
    about_devices = (
        "device" in annotation.lower()
        or any(p.name == "non_blocking" for p in parameters[1:])
        or (vague and _LOOSE_ANNOTATION.search(annotation))
    )
    return "" if about_devices and first.name != "dtype" else None
