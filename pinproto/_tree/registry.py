"""Decides, once per type and operation, which rule handles it."""

from __future__ import annotations

import array
import dataclasses
import inspect
import pathlib
import sys
from collections import UserString
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any, TypeVar, overload

import torch
from torch import Tensor

from .._compat.pytree import PYTREE_NODES
from .._compat.tensors import is_wrapper_subclass
from .attributes import by_attributes, state_of
from .methods import Operation, read_method
from .plugins import load_plugins
from .rule import OPAQUE, PLAIN, Container, OwnMethod, Rule
from .search import NEVER_DATA, SCALARS
from .structures import structure_rule
from .tensors import labelled_tensor, tensor_rule

C = TypeVar("C", bound=type)
Split = Callable[[Any], Mapping[Any, Any]]
Join = Callable[[Any, dict[Any, Any]], Any]

_BUILT_IN_ADAPTERS = frozenset(
    "fvdb mmengine monai tensordict torch torch_geometric torchrec torchvision transformers".split()  # noqa: SIM905
)
_HOLD_NO_TENSORS = (
    *(str, bytes, bytearray, memoryview, range, array.array, UserString),
    *(torch.Size, pathlib.PurePath, *NEVER_DATA),
)
_CACHE_LIMIT = 4096  # some programs make a class per batch

_registered: dict[type | str, Container | None] = {}  # None: by attributes
rules: dict[Operation, dict[type, Rule]] = {"to": {}, "pin_memory": {}, "record_stream": {}}
# Per operation, the types that it is known to pass over without a look.
plain_types: dict[Operation, set[type]] = {operation: set(SCALARS) for operation in rules}


@overload
def register(cls: C, *, split: Split | None = None, join: Join | None = None) -> C: ...
@overload
def register(cls: str, *, split: Split | None = None, join: Join | None = None) -> str: ...
@overload
def register(*, split: Split | None = None, join: Join | None = None) -> Callable[[C], C]: ...
def register(
    cls: type | str | None = None, *, split: Split | None = None, join: Join | None = None
) -> Any:
    """Teach pinproto a type and its subclasses. Also works as a class decorator.

    With neither `split` nor `join`, the parts are the instance's attributes. A registration
    outranks the class's own methods and any adapter that pinproto or a plug-in ships.

    Args:
        cls: A class, or its dotted name. A name imports nothing.
        split: `split(obj)` returns a mapping from names to the parts that may hold tensors.
        join: `join(obj, parts)` returns a new object like `obj` with those parts.
    """
    if cls is None:
        return lambda decorated: register(decorated, split=split, join=join)
    if isinstance(cls, str):
        if "." not in cls or not all(map(str.isidentifier, cls.split("."))):
            raise ValueError(f"expected a dotted name such as 'package.Class', not {cls!r}")
    elif not isinstance(cls, type):
        raise TypeError(f"register() takes a class or its dotted name, not {cls!r}")
    elif cls in (object, dict, list, tuple, Tensor) or cls in SCALARS:
        raise ValueError(f"the handling of {cls.__name__} is fixed; register a subclass")
    if (split is None) != (join is None):
        raise TypeError(f"register({cls!r}) needs both split and join, or neither")
    _registered[cls] = None if split is None or join is None else _checked_rule(split, join)
    _forget()
    return cls


def rule_for(cls: type, operation: Operation) -> Rule:
    rule = rules[operation].get(cls)
    if rule is None or (rule is OPAQUE and cls in PYTREE_NODES):  # torch does not tell us
        if len(rules[operation]) > _CACHE_LIMIT:
            _forget()
        for base in cls.__mro__:
            _load_plugins_for(base)
        before = dict(_registered)
        rule = _resolve(cls, operation)
        if before == _registered:  # unless another thread registered something meanwhile
            rules[operation][cls] = rule
            if rule is PLAIN:
                plain_types[operation].add(cls)
    return rule


def _forget() -> None:
    for operation, cached in rules.items():
        cached.clear()
        plain_types[operation].intersection_update(SCALARS)


def _load_plugins_for(cls: type) -> None:
    if cls not in _registered:
        earlier = dict(_registered)
        load_plugins(_package(cls))
        if earlier != _registered:
            _registered.update({**_registered, **earlier})  # the user's choices stand
            _forget()


def _resolve(cls: type, operation: Operation, *, own_methods: bool = True) -> Rule:
    if issubclass(cls, type):
        return PLAIN
    for base in cls.__mro__:
        adapter = _registration(cls, base) or _built_in_adapter(cls, base, operation)
        if adapter is not None and (own_methods or isinstance(adapter, Container)):
            return adapter
        if base is Tensor and issubclass(cls, Tensor):
            return tensor_rule(cls, operation)
        if own_methods and operation in vars(base):
            own_methods = False  # even a non-method hides those of the bases
            if method := read_method(base, operation):
                fallback = _resolve(cls, operation, own_methods=False)
                label = f"{base.__name__}.{operation}()"
                if not isinstance(fallback, Container):
                    fallback = by_attributes(cls, "attributes")
                return OwnMethod(label, method, fallback)
    if issubclass(cls, _HOLD_NO_TENSORS):
        return PLAIN
    return structure_rule(cls) or (OPAQUE if state_of(cls) else PLAIN)


def _registration(cls: type, base: type) -> Container | None:
    for key, rule in reversed(list(_registered.items())):
        if key is base or (isinstance(key, str) and _is_named(base, key)):
            if rule is not None:
                return dataclasses.replace(rule, is_tensor=issubclass(cls, Tensor))
            label = "Movable" if _package(base) == "pinproto" else "registered"
            if issubclass(cls, Tensor):
                return None if is_wrapper_subclass(cls) else labelled_tensor(cls, label)
            structure = structure_rule(cls) if cls not in PYTREE_NODES else None
            return dataclasses.replace(structure or by_attributes(cls, label), label=label)
    return None


def _is_named(cls: type, name: str) -> bool:
    """Match where the class is defined, or where an imported package exports it."""
    if name == f"{cls.__module__}.{cls.__qualname__}":
        return True
    package, *path = name.split(".")
    if path[-1] != cls.__name__ or package not in sys.modules:
        return False
    exported: object = sys.modules[package]
    for step in path:
        exported = getattr(exported, step, None)
    return exported is cls


def _built_in_adapter(cls: type, base: type, operation: Operation) -> Rule | None:
    # A decorator such as `tensorclass` leaves its library's methods on the user's class.
    for package in (_package(base), _package(vars(base).get(operation))):
        if package in _BUILT_IN_ADAPTERS:
            adapter = import_module(f"pinproto._adapters.{package}")
            rule: Rule | None = adapter.find(cls, base, operation)
            if rule is not None:
                return rule
    return None


def _package(obj: object) -> str:
    return str(getattr(obj, "__module__", "")).partition(".")[0]


def _checked_rule(split: Split, join: Join) -> Container:
    _check_signature(split, "split", "obj")
    _check_signature(join, "join", "obj", "parts")

    def checked_split(obj: Any) -> dict[Any, Any]:
        parts = split(obj)
        if not isinstance(parts, Mapping):
            raise TypeError(
                f"the split registered for {type(obj).__name__} must return a mapping "
                f"from names to parts, not {type(parts).__name__}"
            )
        return dict(parts)

    def checked_join(obj: Any, parts: dict[Any, Any]) -> Any:
        new = join(obj, parts)
        if new is None:
            raise TypeError(f"the join registered for {type(obj).__name__} returned None")
        return new

    return Container("registered", checked_split, checked_join)


def _check_signature(function: Callable[..., Any], name: str, *arguments: str) -> None:
    try:
        inspect.signature(function).bind(*arguments)
    except ValueError:
        return  # a built-in, such as `vars`, may have no signature
    except TypeError as error:
        raise TypeError(
            f"{name} must be callable as {name}({', '.join(arguments)}): {error}"
        ) from None
