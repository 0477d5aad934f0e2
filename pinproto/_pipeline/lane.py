"""A background thread that runs tasks in order."""

from __future__ import annotations

import atexit
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar
from weakref import WeakSet

import torch

from .._compat.cuda import set_own_thread_count

T = TypeVar("T")

_CLOSE_SECONDS = 0.2
_EXIT_SECONDS = 2.0
_lanes: WeakSet[Lane] = WeakSet()


class Lane:
    """Unlike an executor's, its thread does not keep the process alive when a task is stuck.

    It takes over the grad mode of the thread that made it, and that thread's stream on `device`.
    """

    def __init__(self, device: torch.device, at_end: Callable[[], None] | None = None) -> None:
        self._tasks: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._closed = False
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._thread = threading.Thread(
            target=self._run,
            args=(stream, torch.is_grad_enabled(), at_end),
            name="pinproto-prefetch",
            daemon=True,
        )
        _lanes.add(self)
        self._thread.start()

    def submit(self, task: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._tasks.put((future, task))
        return future

    def close(self, timeout: float = _CLOSE_SECONDS) -> None:
        """Drop the tasks that have not started. The one that has may end after this returns."""
        self._closed = True
        self._tasks.put(None)
        if self._thread is not threading.current_thread():  # the collector runs on any thread
            self._thread.join(timeout)

    def wait_until_idle(self) -> None:
        if not self._closed:
            with suppress(CancelledError):
                self.submit(int).result()
        else:
            self._thread.join()

    def _run(
        self, stream: torch.cuda.Stream | None, grad: bool, at_end: Callable[[], None] | None
    ) -> None:
        torch.set_grad_enabled(grad)
        set_own_thread_count(1)
        while (entry := self._tasks.get()) is not None:
            try:
                if stream is not None:  # here, so that a failure reaches the consumer
                    torch.cuda.set_device(stream.device)
                    torch.cuda.set_stream(stream)
                    stream = None
                if self._closed:
                    entry[0].cancel()  # a result of None would pass for the end of the data
                else:
                    entry[0].set_result(entry[1]())
            except BaseException as error:
                entry[0].set_exception(error)
            del entry  # or the batch would live until the next task
        if at_end is not None:
            at_end()


@atexit.register
def _close_all() -> None:
    # A daemon thread that is inside torch when the interpreter shuts down aborts the process.
    deadline = time.monotonic() + _EXIT_SECONDS
    for lane in list(_lanes):
        lane.close(max(0.0, deadline - time.monotonic()))
