"""A conformance check for the author of a container."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator, Set
from contextlib import contextmanager
from enum import Enum
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ._devices import CPU
from ._ops.move import pin_memory, record_stream, skipped_names, to
from ._transfer.single import is_ordinary
from ._tree.handlers import OPAQUE, OwnMethod
from ._tree.paths import path_step
from ._tree.registry import rule_for
from ._tree.search import NEVER_DATA, contents, holds_data
from ._tree.tensors import plain_data

__all__ = ["check_container"]

_META = torch.device("meta")
_MISSING = object()
_Report = Callable[[str], None]


def check_container(
    example: object, *, host: Collection[str] = (), caches: Collection[str] = ()
) -> None:
    """Raise `AssertionError`, listing each problem, unless `example`'s type keeps the contract.

    Without a GPU it checks moves to the `meta` device and to the CPU. With one it also checks a
    round trip, pinning and `record_stream`.

    Args:
        example: A typical instance, with its tensors on the CPU.
        host: Keys or attributes whose tensors are meant to stay on the CPU.
        caches: Keys or attributes that a move may drop or change.
    """
    checker = _Checker(example, host, caches)
    checker.check_move(CPU)
    checker.check_move(_META)
    checker.check_cpu_pinning()
    if torch.cuda.is_available():
        checker.check_gpu(torch.device("cuda", torch.cuda.current_device()))
    if checker.problems:
        lines = "".join(f"\n- {problem}" for problem in checker.problems)
        raise AssertionError(f"{type(example).__qualname__} breaks the pinproto contract:{lines}")


class _Checker:
    """Reads raw state, not the type's own rule, which is the thing under test."""

    def __init__(self, example: object, host: Collection[str], caches: Collection[str]) -> None:
        self.example, self.host, self.caches = example, skipped_names(host), skipped_names(caches)
        self.problems: list[str] = []
        self.before = _flatten(example)
        self.values = {path: t.detach().clone() for path, t in _tensors(self.before).items()}
        if not self.values:
            raise ValueError("the example holds no tensor, so there is nothing to check")
        if not all(tensor.is_cpu for tensor in self.values.values()):
            raise ValueError("the example's tensors must be on the CPU")

    def check_move(self, device: torch.device) -> Any:
        with self._step(f"to({device})") as report, _Watch(device.type != "cuda") as watch:
            moved = to(self.example, device)
            if watch.pins:
                report("it pins memory although the target is not CUDA")
            if moved is self.example and device != CPU:
                report("it returns the input, not a new object")
            self._compare(moved, report)
            self._require(moved, report, lambda t: t.device == device, "is left behind")
            return moved

    def check_cpu_pinning(self) -> None:
        rule = rule_for(type(self.example), "pin_memory")
        with self._step("pin_memory(cpu)") as report, _Watch(block_pinning=True) as watch:
            if rule is OPAQUE:
                report("nothing can pin it: add pin_memory(), inherit Movable, or register it")
            # pinproto itself would not call the method for this target, but others may.
            if isinstance(rule, OwnMethod) and rule.method.target is not None:
                result = rule.method(self.example, CPU)
            else:
                result = pin_memory(self.example, CPU)
            if watch.pins:
                report("it pins memory although the target is not CUDA")
            self._compare(result, report)

    def check_gpu(self, gpu: torch.device) -> None:
        with self._step(f"pin_memory({gpu})") as report:
            pinned = pin_memory(self.example, gpu)
            self._compare(pinned, report)
            self._require(pinned, report, Tensor.is_pinned, "is not pinned", self.caches)
        moved = self.check_move(gpu)
        if moved is not None:
            with self._step("record_stream") as report, _Watch(block_pinning=False) as watch:
                record_stream(moved, torch.cuda.current_stream())
                self._require(moved, report, watch.was_recorded, "is not recorded", self.caches)
            with self._step(f"to(cpu) from {gpu}") as report:
                self._compare(back := to(moved, CPU), report)
                self._require(back, report, lambda t: t.is_cpu, "is left behind")

    @contextmanager
    def _step(self, name: str) -> Iterator[_Report]:
        def report(problem: str) -> None:
            self.problems.append(f"{name}: {problem}")

        try:
            with warnings.catch_warnings():
                warnings.filterwarnings(
                    "ignore", ".*passes through unchanged"
                )  # reported as a problem
                yield report
        except Exception as error:
            report(f"it raises {type(error).__name__}: {error}")
        now = _flatten(self.example)
        for path in self.before | now:
            if not self._is_untouched(path, now) and not _names_any(path, self.caches):
                report(f"it modifies its input at {path}")
                self.before = now
                break

    def _is_untouched(self, path: str, now: dict[str, Any]) -> bool:
        old, new = self.before.get(path, _MISSING), now.get(path, _MISSING)
        if not holds_data(old):
            return _same_value(old, new)
        return new is old and (path not in self.values or _same_data(old, self.values[path]))

    def _require(
        self,
        result: Any,
        report: _Report,
        holds: Callable[[Tensor], bool],
        fault: str,
        exempt: frozenset[Hashable] = frozenset(),
    ) -> None:
        for path, tensor in _tensors(_flatten(result)).items():
            if tensor.numel() and not holds(tensor) and not _names_any(path, self.host | exempt):
                report(f"{path} {fault}")

    def _compare(self, result: Any, report: _Report) -> None:
        after = _flatten(result)
        skipped: tuple[str, ...] = ()
        for path, old in self.before.items():
            if path.startswith(skipped) or _names_any(path, self.caches):
                continue
            new = after.get(path, _MISSING)
            if problem := self._difference(path, old, new):
                report(f"{path} {problem}")
                skipped += (f"{path}.", f"{path}[")

    def _difference(self, path: str, old: Any, new: Any) -> str | None:
        if new is _MISSING:
            return "is lost"
        if isinstance(new, torch.device):  # a record of where the tensors are
            return None
        if type(new) is not type(old) and not isinstance(old, torch.nn.Parameter):
            return f"changes from {type(old).__name__} to {type(new).__name__}"
        if path in self.values:
            if new.requires_grad != old.requires_grad and torch.is_grad_enabled():
                return "is cut off from its gradient"
            if _strides(new) != _strides(old):
                return "changes its strides"
            same = _same_data(new, self.values[path])
            return None if same else "changes its dtype, shape or values"
        if issubclass(type(old), dict) and list(new) != list(old) and new.keys() == old.keys():
            return "changes the order of its keys"
        return None if _same_value(old, new) else f"changes from {old!r} to {new!r}"


class _Watch(TorchFunctionMode):
    """Notes calls to `record_stream`, and can count and block those that pin."""

    def __init__(self, block_pinning: bool) -> None:
        super().__init__()
        self.block_pinning, self.pins = block_pinning, 0
        self._recorded: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is Tensor.record_stream:
            self._recorded.add(args[0].untyped_storage().data_ptr())
        if self.block_pinning and func is Tensor.pin_memory:
            self.pins += 1
            return args[0]
        if self.block_pinning and kwargs.pop("pin_memory", False):
            self.pins += 1
        return func(*args, **kwargs)

    def was_recorded(self, tensor: Tensor) -> bool:
        checkable = tensor.is_cuda and tensor.layout is torch.strided
        return not checkable or tensor.untyped_storage().data_ptr() in self._recorded


def _names_any(path: str, names: frozenset[Hashable]) -> bool:
    """Whether any step of the path is one of these keys or attributes."""
    return any(
        path_step(name, False) in path or re.search(rf"\.{re.escape(str(name))}\b", path)
        for name in names
    )


def _flatten(root: Any) -> dict[str, Any]:
    """Every part by its path. An object that several paths reach is opened on the first."""
    found: dict[str, Any] = {}
    opened: set[int] = set()

    def add(obj: Any, path: str, around: tuple[int, ...]) -> None:
        found[path], cls = obj, type(obj)
        if id(obj) in opened or id(obj) in around or issubclass(cls, (*NEVER_DATA, Set)):
            return
        if cls not in (dict, list, tuple) and not issubclass(cls, Tensor):
            opened.add(id(obj))
        for key, by_attribute, value in contents(obj):
            add(value, path + path_step(key, by_attribute), (*around, id(obj)))

    add(root, "example", ())
    return found


def _strides(tensor: Tensor) -> tuple[int, ...] | None:
    """Those of a copy, which has no gaps."""
    data = plain_data(tensor)
    return torch.empty_like(data, device=_META).stride() if is_ordinary(data) else None


def _tensors(flat: dict[str, Any]) -> dict[str, Tensor]:
    return {path: plain_data(value) for path, value in flat.items() if holds_data(value)}


def _same_data(tensor: Tensor, expected: Tensor) -> bool:
    tensor = plain_data(tensor).detach()
    try:
        actual = tensor if tensor.is_meta else tensor.cpu()
        expected = expected.to(actual.device)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    except AssertionError:
        return False
    return True


def _same_value(old: Any, new: Any) -> bool:
    """Compare values that have no parts. Those that have are compared part by part."""
    cls = type(old)
    if old is new or cls is not type(new):
        return old is new
    has_parts = not issubclass(cls, (*NEVER_DATA, Set)) and next(contents(old), None) is not None
    if has_parts or _compares_by_identity(cls) or callable(old) or issubclass(cls, Tensor):
        return not issubclass(cls, Enum) and old is not _MISSING
    equal: Any = getattr(old, "shape", None) == getattr(new, "shape", None) and old == new
    return bool(equal.all() if hasattr(equal, "all") else equal)


def _compares_by_identity(cls: type) -> bool:
    return not any("__eq__" in vars(base) for base in cls.__mro__[:-1])
