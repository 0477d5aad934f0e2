"""`shared_collate`: the hand-off, for the loaders of other libraries."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import threading
import uuid
import warnings
from collections.abc import Callable
from functools import cache
from multiprocessing import reduction
from typing import Any, TypeVar, overload

from torch.utils.data import default_collate, default_convert, get_worker_info

from .._compat.loading import Caller, caller_of_collate
from .collating import collating_into
from .leases import Sender
from .memory import why_no_slots
from .package import Handle, Package
from .reader import Parcel
from .slots import ON_DEMAND
from .writer import Writer, is_a_few_plain_values

S = TypeVar("S")
B = TypeVar("B")

_senders: dict[bytes, Sender] = {}
# The processes that need no envelope, because a worker loop of ours sends their batches.
own_workers: set[int] = set()


@overload
def shared_collate(collate_fn: None = None) -> Callable[[Any], Any]: ...
@overload
def shared_collate(collate_fn: Callable[[S], B]) -> Callable[[S], B]: ...
def shared_collate(collate_fn: Callable[[Any], Any] | None = None) -> Callable[[Any], Any]:
    """Give another library's loader the fast hand-off from its workers.

    Pass the result directly as the loader's `collate_fn`. Outside a worker it only calls
    `collate_fn`. `pinproto.DataLoader` does not need it.

    Args:
        collate_fn: By default, what torch's loader would use: `default_collate`, or
            `default_convert` if `batch_size` is None.

    Returns:
        A collate function that passes for `collate_fn`: it shows its class and attributes.

    Raises:
        TypeError: If `collate_fn` is not callable.

    Examples:
        >>> import torch, pinproto
        >>> loader = torch.utils.data.DataLoader(range(4), 2, collate_fn=pinproto.shared_collate())
        >>> list(loader)
        [tensor([0, 1]), tensor([2, 3])]
    """
    if collate_fn is not None and not callable(collate_fn):
        raise TypeError(f"collate_fn must be callable, not {collate_fn!r}")
    return SharedCollate(_by_default if collate_fn is None else collate_fn)


def unwrapped(collate_fn: Callable[[Any], Any], batches: bool) -> Callable[[Any], Any]:
    """The function that does the collating, for a loader that makes `batches` or does not."""
    if type(collate_fn) is SharedCollate:
        collate_fn = collate_fn.__wrapped__
    if collate_fn is _by_default:
        return default_collate if batches else default_convert
    return collate_fn


def _by_default(samples: Any) -> Any:
    """Torch's `default_collate`, or its `default_convert` if `batch_size` is None."""
    return default_collate(samples)


class SharedCollate:
    # Passes for the function that it wraps, down to its class and docstring, because libraries
    # look at those. In a worker, its result crosses to the main process in slots.

    __slots__ = ("__weakref__", "__wrapped__")
    __wrapped__: Callable[[Any], Any]

    def __init__(self, collate_fn: Callable[[Any], Any]) -> None:
        is_ours = type(collate_fn) is SharedCollate
        inner = collate_fn.__wrapped__ if is_ours else collate_fn  # type: ignore[attr-defined]
        object.__setattr__(self, "__wrapped__", inner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        caller, batches = caller_of_collate()
        collate_fn = unwrapped(self, batches)
        outbox = _outbox(os.getpid()) if _is_a_worker_process() else None
        if outbox is not None and caller is Caller.WORKER_LOOP:
            return outbox.send(collate_fn, *args)
        if outbox is not None and caller is Caller.OTHER:
            outbox.warn_of_indirect_call()
        return collate_fn(*args, **kwargs)

    def __getattribute__(self, name: str) -> Any:
        if name in ("__wrapped__", "__call__", "__reduce_ex__", "__reduce__"):
            return object.__getattribute__(self, name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return self.__wrapped__ == (other.__wrapped__ if type(other) is SharedCollate else other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return shared_collate, (self.__wrapped__,)

    def __repr__(self) -> str:
        return f"shared_collate({self.__wrapped__!r})"


def _is_a_worker_process() -> bool:
    # MONAI runs torch's worker loop on threads, whose queue would not unpickle an envelope.
    return (
        get_worker_info() is not None
        and multiprocessing.parent_process() is not None
        and threading.current_thread() is threading.main_thread()
        and os.getpid() not in own_workers
    )


class _Outbox:
    """A worker's writer, and a pipe that closes when the worker ends, however it does."""

    def __init__(self) -> None:
        self._writer, self._name = Writer(ON_DEMAND), uuid.uuid4().bytes
        self._lifeline: int | None = os.pipe()[0]
        self._has_warned = False

    def send(self, collate_fn: Callable[[Any], Any], samples: Any) -> Any:
        self._writer.start()
        batch = collating_into(self._writer, collate_fn)(samples)
        if is_a_few_plain_values(batch):
            return batch
        package = self._writer.write(batch, _seal)
        lifeline, self._lifeline = self._lifeline, None
        return _Envelope(
            self._name, None if lifeline is None else reduction.DupFd(lifeline), package
        )

    def warn_of_indirect_call(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            _warn_once_per_loader("another function calls it, and not the loader's worker itself")


@cache
def _outbox(pid: int) -> _Outbox | None:
    if cause := why_no_slots():
        _warn_once_per_loader(cause)
        return None
    return _Outbox()


def _warn_once_per_loader(cause: str) -> None:
    if (worker := get_worker_info()) is not None and worker.id == 0:
        warnings.warn(
            f"pinproto.shared_collate cannot use its fast hand-off, because {cause}. "
            "Torch's own transport carries the batches, which is slower.",
            stacklevel=1,
        )


def _seal(package: Package) -> bytes:
    # Here, since the queue would pickle it on a thread that only prints errors.
    return bytes(reduction.ForkingPickler.dumps(tuple(package)))


class _Envelope:
    """Unpickles as the batch that it stands for."""

    def __init__(self, *contents: object) -> None:
        self._contents = contents

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, self._contents


def _receive(name: bytes, lifeline: Handle | None, package: bytes) -> Any:
    if lifeline is not None:
        _senders[name] = Sender()
        arguments = name, lifeline.detach()
        threading.Thread(target=_watch, args=arguments, name="pinproto-watch", daemon=True).start()
    try:
        parcel = Parcel(_senders[name], Package._make(pickle.loads(package)))
    except KeyError:
        raise RuntimeError("a DataLoader worker ended before its batch was read") from None
    return parcel.open()


def _watch(name: bytes, lifeline: int) -> None:
    os.read(lifeline, 1)
    os.close(lifeline)
    _senders.pop(name).close()
