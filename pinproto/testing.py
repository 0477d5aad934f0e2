"""A conformance check for the author of a container."""

from __future__ import annotations

import io
import pickle
import re
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence, Set
from contextlib import contextmanager
from enum import Enum
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ._devices import CPU
from ._ops.batching.laws import broken_laws
from ._ops.move import pin_memory, record_stream, to
from ._ops.options import skipped_names
from ._transfer.single import is_ordinary
from ._tree.copies import private_copy
from ._tree.flatten import Flat
from ._tree.handlers import OPAQUE
from ._tree.paths import path_step
from ._tree.registration import unbatchable
from ._tree.registry import REGISTRY
from ._tree.search import NEVER_DATA, SCALARS, contents, holds_data
from ._tree.tensors import plain_data
from .fields import Fields
from .protocols import SupportsCollate

__all__ = ["check_container"]

_META = torch.device("meta")
_MISSING = object()
_Report = Callable[[str], None]


def check_container(
    example: object,
    *,
    host: Collection[str] = (),
    caches: Collection[str] = (),
    workers: bool = True,
    samples: Sequence[object] = (),
    fields: Fields | None = None,
) -> None:
    """Raise `AssertionError`, listing each problem, unless `example`'s type keeps the contract.

    Without a GPU it checks moves to the `meta` device and to the CPU. With one it also checks a
    round trip, pinning and `record_stream`.

    Args:
        example: A typical instance, with its tensors on the CPU.
        host: Keys or attributes whose tensors are meant to stay on the CPU.
        caches: Keys or attributes that a move may drop or change.
        workers: Whether it must be able to leave a DataLoader worker, which takes pickling.
        samples: Some that differ, on which the batch operations must undo each other. The default
            is copies of `example`, for a class that has hooks or registered policies for batching.
        fields: Policies to batch them with.

    Raises:
        AssertionError: The type breaks the contract.
        ValueError: The example holds no tensor, or one that is not on the CPU.

    Examples:
        >>> import dataclasses, torch, pinproto
        >>> @dataclasses.dataclass
        ... class Clip:
        ...     frames: torch.Tensor
        >>> pinproto.testing.check_container(Clip(torch.rand(8, 3)))
    """
    checker = _Checker(example, host, caches)
    checker.check_move(CPU)
    checker.check_move(_META)
    checker.check_cpu_pinning()
    checker.check_non_blocking()
    if workers:
        checker.check_leaving_a_worker()
    if samples or fields or _describes_its_batches(type(example)):
        checker.check_batching(samples or [example] * 3, fields)
    if torch.cuda.is_available():
        checker.check_gpu(torch.device("cuda", torch.cuda.current_device()))
    if checker.problems:
        lines = "".join(f"\n- {problem}" for problem in checker.problems)
        raise AssertionError(f"{type(example).__qualname__} breaks the pinproto contract:{lines}")


def _describes_its_batches(cls: type) -> bool:
    """A library's class is left out, since its `example` is as likely a batch as a sample."""
    entries = [e for e in REGISTRY.registrations if e.rank and any(map(e.matches, cls.__mro__))]
    return issubclass(cls, SupportsCollate) or any(
        entry.hooks.collate not in (None, unbatchable) or entry.hooks.fields.about("batching")
        for entry in entries
    )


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
        with self._step("pin_memory(cpu)") as report, _Watch(block_pinning=True) as watch:
            if REGISTRY.handler(type(self.example), "pin_memory") is OPAQUE:
                report("nothing can pin it: add pin_memory(), inherit Movable, or register it")
            result = pin_memory(self.example, CPU)
            if watch.pins:
                report("it pins memory although the target is not CUDA")
            self._compare(result, report)

    def check_non_blocking(self) -> None:
        """A `to` that drops the flag makes the host wait for the GPU on every batch."""
        device = torch.device("cuda") if torch.cuda.is_available() else _META
        with self._step("to(non_blocking=True)") as report:
            for call in Flat(self.example, "to", warn=False).calls:
                name, method = type(call.obj).__qualname__, call.method
                if "non_blocking" not in method.options:
                    report(f"{name}.to has no non_blocking parameter")
                    continue
                with _Watch(block_pinning=False) as watch:
                    method(private_copy(call.obj), device, non_blocking=True)
                if watch.blocking_copies:
                    report(f"{name}.to ignores non_blocking")

    def check_leaving_a_worker(self) -> None:
        with self._step("leaving a worker") as report:
            sender = _Sender(message := io.BytesIO())
            sender.dump(self.example)
            received = _Receiver(message.getvalue(), sender.kept).load()
            # Many classes leave their bookkeeping out of a pickle, and work it out again.
            self._compare(received, report, may_lose_values=True)

    def check_batching(self, samples: Sequence[object], fields: Fields | None) -> None:
        with self._step("batching") as report:
            for problem in broken_laws(samples, fields, lambda path: _names_any(path, self.caches)):
                report(problem)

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

    def _compare(self, result: Any, report: _Report, may_lose_values: bool = False) -> None:
        after = _flatten(result)
        skipped: tuple[str, ...] = ()
        for path, old in self.before.items():
            if path.startswith(skipped) or _names_any(path, self.caches):
                continue
            new = after.get(path, _MISSING)
            if may_lose_values and new is _MISSING and path not in self.values:
                continue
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
            if old.numel() and _strides(new) != _strides(old):
                return "changes its strides"
            same = _same_data(new, self.values[path])
            return None if same else "changes its dtype, shape or values"
        if issubclass(type(old), dict) and list(new) != list(old) and new.keys() == old.keys():
            return "changes the order of its keys"
        return None if _same_value(old, new) else f"changes from {old!r} to {new!r}"


class _Sender(ForkingPickler):
    """Pickles as a worker does, but leaves tensor data where it is, and not in shared memory."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.kept: list[object] = []

    def persistent_id(self, obj: object) -> int | None:
        # A class is kept too, since a test often defines it inside a function.
        is_data = issubclass(type(obj), torch.UntypedStorage | torch.TypedStorage)
        if is_data or issubclass(type(obj), type) or type(obj) in (Tensor, torch.nn.Parameter):
            self.kept.append(obj)
            return len(self.kept) - 1
        return None


class _Receiver(pickle.Unpickler):
    def __init__(self, message: bytes, kept: list[object]) -> None:
        super().__init__(io.BytesIO(message))
        self._kept = kept

    def persistent_load(self, index: int) -> object:
        return self._kept[index]


class _Watch(TorchFunctionMode):
    """Notes blocking copies and calls to `record_stream`, and can count and block pinning."""

    def __init__(self, block_pinning: bool) -> None:
        super().__init__()
        self.block_pinning, self.pins = block_pinning, 0
        self.blocking_copies = 0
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
        result = func(*args, **kwargs)
        if func in (Tensor.to, Tensor.cuda) and args[0].is_cpu and not result.is_cpu:
            flag = next((a for a in args if isinstance(a, bool)), kwargs.get("non_blocking"))
            # On its way to `meta`, `pinproto.to` passes False whatever it was told.
            self.blocking_copies += flag is None or (result.is_cuda and not flag)
        return result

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
    """Those of a copy, which has no gaps. A dimension of size one has none that matters."""
    data = plain_data(tensor)
    return torch.empty_like(data.squeeze(), device=_META).stride() if is_ordinary(data) else None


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
    if issubclass(cls, Set):  # tensors have no order in it, and no equal on another device
        values = [{v for v in members if type(v) in SCALARS} for members in (old, new)]
        return len(old) == len(new) and values[0] == values[1]
    has_parts = not issubclass(cls, NEVER_DATA) and next(contents(old), None) is not None
    if has_parts or _compares_by_identity(cls) or callable(old) or issubclass(cls, Tensor):
        return not issubclass(cls, Enum) and old is not _MISSING
    if getattr(old, "shape", None) != getattr(new, "shape", None):
        return False
    equal: Any = (old == new) | ((old != old) & (new != new))  # NaN equals NaN
    return bool(equal.all() if hasattr(equal, "all") else equal)


def _compares_by_identity(cls: type) -> bool:
    return not any("__eq__" in vars(base) for base in cls.__mro__[:-1])
