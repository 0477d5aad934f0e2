"""A background thread that runs tasks in order."""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack, suppress
from contextvars import copy_context
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar
from weakref import WeakSet

import torch

from .._compat.cuda import set_own_thread_count

T = TypeVar("T")

_CLOSE_SECONDS = 0.2
_EXIT_SECONDS = 2.0
_lanes: WeakSet[Lane] = WeakSet()


class _Task(NamedTuple):
    run: Callable[[], Any]
    future: Future[Any]


class _Modes(NamedTuple):
    """The settings of a thread that change what torch computes."""

    grad: bool
    inference: bool
    autocasts: dict[str, torch.dtype]

    @classmethod
    def current(cls) -> _Modes:
        kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
        autocasts = {kind: torch.get_autocast_dtype(kind) for kind in kinds}
        return cls(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocasts)

    def enter(self, stack: ExitStack) -> None:
        if self.inference:
            stack.enter_context(torch.inference_mode())
        torch.set_grad_enabled(self.grad)
        for kind, dtype in self.autocasts.items():
            # The cache of cast weights would go stale, as this block never ends.
            stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))


class Lane:
    """Unlike an executor's, its thread does not keep the process alive when a task is stuck.

    It takes over the context variables and the grad, inference and autocast modes of the thread
    that made it, and that thread's stream on `device`. Like torch's pin thread, it runs each
    operation on one core.
    """

    def __init__(self, device: torch.device, at_end: Callable[[], None] | None = None) -> None:
        self._tasks: SimpleQueue[_Task | Callable[[], None] | None] = SimpleQueue()
        self._closed = self._nudged = False
        self._process = os.getpid()
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._thread = threading.Thread(
            target=copy_context().run,
            args=(self._run, _Modes.current(), at_end),
            name="pinproto-prefetch",
            daemon=True,
        )
        _lanes.add(self)
        self._thread.start()

    @property
    def closed(self) -> bool:
        return self._closed

    def submit(self, task: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._tasks.put(_Task(task, future))
        return future

    def nudge(self, task: Callable[[], None]) -> None:
        """Queue a task that never raises, unless it is queued already. Cheaper than `submit`."""
        if not self._nudged:
            self._nudged = True  # CPython raises no KeyboardInterrupt before the next call ends
            self._tasks.put(task)

    def close(self, timeout: float = _CLOSE_SECONDS) -> None:
        """Drop the tasks that have not started. The one that has may end after this returns."""
        self._closed = True
        self._tasks.put(None)
        # The collector runs on any thread, and in forked workers.
        if self._thread is not threading.current_thread() and self._process == os.getpid():
            self._thread.join(timeout)

    def wait_until_idle(self) -> None:
        if not self._closed:
            with suppress(CancelledError):
                self.submit(int).result()
        else:
            self._thread.join()

    def _run(self, modes: _Modes, at_end: Callable[[], None] | None) -> None:
        set_own_thread_count(1)
        with ExitStack() as stack:
            modes.enter(stack)
            self._serve()
        if at_end is not None:
            at_end()

    def _serve(self) -> None:
        while (task := self._tasks.get()) is not None:
            if isinstance(task, _Task):
                self._settle(task.future, task.run)
            else:
                self._nudged = False
                task()
            del task  # or its batch would live until the next task

    def _settle(self, future: Future[T], task: Callable[[], T]) -> None:
        if self._closed:
            future.cancel()
        if future.set_running_or_notify_cancel():
            try:
                if self._stream is not None:  # here, so that a failure reaches the consumer
                    torch.cuda.set_device(self._stream.device)
                    torch.cuda.set_stream(self._stream)
                    self._stream = None
                future.set_result(task())
            except BaseException as error:
                future.set_exception(error)
                del future, task  # the error's traceback holds this frame


@atexit.register
def _close_all() -> None:
    # A daemon thread that is inside torch when the interpreter shuts down aborts the process.
    deadline = time.monotonic() + _EXIT_SECONDS
    for lane in list(_lanes):
        lane.close(max(0.0, deadline - time.monotonic()))
