"""Calls an object's own `to`, `pin_memory` or `record_stream` the way its signature asks."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from inspect import Parameter
from types import CodeType, FrameType
from typing import Any

from ..protocols import SupportsTo
from .handlers import MethodName

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_OPTIONS = ("non_blocking", "dtype", "skip", "fields", "keep_sharing", "memory_format")


@dataclass(frozen=True, eq=False)
class Method:
    """How to call one class's method."""

    name: MethodName
    # The parameter that takes the device or stream: "" by position, None if there is none.
    target: str | None
    # The options of `to` that it takes, and whether each is passed even when it is unset.
    options: Mapping[str, bool] = field(default_factory=dict)
    # A `to` that says nothing of devices may convert units, so it is called only for tensors.
    needs_tensors: bool = False
    bodies: frozenset[CodeType] = frozenset()

    def __call__(self, obj: Any, target: Any, **offered: Any) -> Any:
        keywords = {
            name: offered.get(name)
            for name, always in self.options.items()
            if always or offered.get(name)  # otherwise the method's own default stands
        }
        if self.target:
            keywords[self.target] = target
        bound = getattr(obj, self.name)
        result = bound(target, **keywords) if self.target == "" else bound(**keywords)
        return obj if result is None else result

    def running_on(self) -> set[int]:
        """The ids of the objects on which this thread is inside the method.

        A method may hand its object to pinproto. When the user called that method, only the stack
        shows it: with a flag of ours, the method would run twice.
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


def read_method(cls: type, owner: type, name: MethodName) -> Method | None:
    """The method that `cls` gets from `owner`, or None if that attribute is something else."""
    function = getattr(owner, name, None)
    if (
        not (callable(function) and inspect.isroutine(function))
        or isinstance(vars(owner)[name], staticmethod | classmethod)
        or name in getattr(owner, "__dataclass_fields__", ())
        or getattr(owner, "_is_protocol", False)  # a declaration, whose body does nothing
    ):
        return None
    parameters = parameters_of(function)
    if parameters and parameters[0].kind not in _VARIADIC:
        del parameters[0]  # self
    bodies = frozenset(
        code
        for base in owner.__mro__
        if (code := getattr(inspect.unwrap(vars(base).get(name, len)), "__code__", None))
    )
    if name == "record_stream":
        return Method(name, "", bodies=bodies)
    if name == "pin_memory":
        device = next((p for p in parameters or () if p.name == "device"), None)
        if device is None:
            return Method(name, None, bodies=bodies)
        target = "" if device.kind is Parameter.POSITIONAL_ONLY else "device"
        return Method(name, target, bodies=bodies)
    if parameters is None:  # compiled, with its signature in its docstring at best
        return Method(name, "", needs_tensors="device" not in (function.__doc__ or "").lower())
    return _read_to(parameters, SupportsTo in cls.__mro__, bodies)


def parameters_of(function: Callable[..., Any]) -> list[Parameter] | None:
    """None for a compiled function that has no signature."""
    try:
        if sys.version_info >= (3, 14):
            from annotationlib import Format

            # An annotation may name something that was imported under TYPE_CHECKING.
            signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
        else:
            signature = inspect.signature(function)
    except ValueError:
        return None
    return list(signature.parameters.values())


def _read_to(
    parameters: list[Parameter], declared: bool, bodies: frozenset[CodeType]
) -> Method | None:
    candidates = [p for p in parameters if p.name not in _OPTIONS]
    if not candidates:
        return None  # there is no way to give it a device
    named_device = next(filter(_names_a_device, candidates), None)
    device = named_device or candidates[0]
    if device.kind is Parameter.VAR_KEYWORD:
        target = "device"
    elif device is parameters[0] and device.kind is not Parameter.KEYWORD_ONLY:
        target = ""
    elif device.kind in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY):
        target = device.name
    else:
        return None
    options = {
        p.name: p.name == "non_blocking" or p.default is Parameter.empty
        for p in parameters
        if p.name in _OPTIONS and p.kind not in (*_VARIADIC, Parameter.POSITIONAL_ONLY)
    }
    is_protocol = declared or "non_blocking" in options or device.kind in _VARIADIC
    if parameters[-1].kind is Parameter.VAR_KEYWORD:
        options.setdefault("non_blocking", False)
    return Method("to", target, options, not (is_protocol or named_device), bodies)


def _names_a_device(parameter: Parameter) -> bool:
    return "device" in f"{parameter.name} {parameter.annotation}".lower()
