"""A socket between the main process and a worker, which carries pickles and their descriptors."""

from __future__ import annotations

import array
import errno
import io
import os
import pickle
import socket
import struct
import sys
import time
import weakref
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from multiprocessing import context
from multiprocessing.reduction import ForkingPickler
from typing import Any

from .._devices import CPU
from .._pipeline.lane import Lane

CARRIES_DESCRIPTORS = sys.platform != "win32"
_HEADER = struct.Struct("=qi")  # bytes and descriptors; -1 bytes if it only brings descriptors
_DESCRIPTORS_AT_ONCE = 64
_READ_BYTES = 64 << 10
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)
_channels: weakref.WeakSet[Channel] = weakref.WeakSet()


class Message:
    """A pickle, which can be sent any number of times."""

    __slots__ = ("__weakref__", "descriptors", "frame")

    def __init__(self, content: object, *, is_plain: bool = False) -> None:
        """`is_plain` says that `content` holds no tensor, lock, queue or the like."""
        self.descriptors: list[int] = []
        data = pickle.dumps(content, 5) if is_plain else self._pickle(content)
        self.frame = _HEADER.pack(len(data), len(self.descriptors)) + data

    def _pickle(self, content: object) -> bytes:
        # Shared tensors, locks and queues give their descriptors to the process being started.
        # Standing in for that process collects them, so that one pickle serves every worker.
        starting = context.get_spawning_popen()
        context.set_spawning_popen(self if CARRIES_DESCRIPTORS else starting)  # type: ignore[arg-type]
        try:
            return bytes(ForkingPickler.dumps(content))
        finally:
            context.set_spawning_popen(starting)

    def duplicate_for_child(self, descriptor: int) -> int:
        if not self.descriptors:
            weakref.finalize(self, _close_all, self.descriptors).atexit = False
        self.descriptors.append(os.dup(descriptor))
        return len(self.descriptors) - 1

    def DupFd(self, position: int) -> _Handle:
        return _Handle(position)


class _Handle:
    """A descriptor of a message, by position."""

    descriptors: list[int]

    def __init__(self, position: int) -> None:
        self._position = position

    def __reduce__(self) -> tuple[Any, ...]:
        return _Handle, (self._position,)

    def detach(self) -> int:
        descriptor, self.descriptors[self._position] = self.descriptors[self._position], -1
        return descriptor


class _Unpickler(pickle.Unpickler):
    descriptors: list[int]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _Handle.__name__):
            return _HandleMaker(self.descriptors)
        return super().find_class(module, name)


class _HandleMaker:
    def __init__(self, descriptors: list[int]) -> None:
        self._descriptors = descriptors

    def __call__(self, position: int) -> _Handle:
        handle = _Handle(position)
        handle.descriptors = self._descriptors
        return handle


class Channel:
    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        end.setblocking(True)  # whatever `setdefaulttimeout` says
        self.frames: deque[tuple[bytearray, list[int]]] = deque()
        self._buffer = bytearray()
        self._descriptors: list[int] = []
        self._lane: Lane | None = None
        self._backlog: Future[None] | None = None
        _close_in_forked_children()
        _channels.add(self)

    def send(self, message: Message, start: int = 0) -> None:
        """Wait until it is all sent."""
        for at in range(0, len(message.descriptors), _DESCRIPTORS_AT_ONCE):
            self._send_descriptors(message.descriptors[at : at + _DESCRIPTORS_AT_ONCE])
        self.socket.sendall(message.frame[start:], _NO_SIGNAL)

    def post(self, message: Message) -> None:
        """Send without waiting, since the other side may be waiting to send too.

        If that side is gone, reading says so.
        """
        sent = 0
        if CARRIES_DESCRIPTORS and not message.descriptors and self._has_no_backlog():
            try:
                sent = self.socket.send(message.frame, socket.MSG_DONTWAIT | _NO_SIGNAL)
            except BlockingIOError:
                pass
            except ConnectionError:
                return
        if sent < len(message.frame):
            self._lane = self._lane or Lane(CPU)
            self._backlog = self._lane.submit(lambda: self._send_or_hang_up(message, sent))

    def read(self) -> bool:
        """Wait for data, and add the messages that it completes to `frames`. False at the end."""
        try:
            data = self._receive() if CARRIES_DESCRIPTORS else self.socket.recv(_READ_BYTES)
        except ConnectionError:
            return False
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _HEADER.size:
            size, count = _HEADER.unpack_from(buffer)
            if len(buffer) < (end := _HEADER.size + max(size, 0)):
                break
            if size >= 0:
                # In this order, an interrupt cannot leave a descriptor to be closed twice.
                own, self._descriptors = self._descriptors[:count], self._descriptors[count:]
                self.frames.append((buffer[_HEADER.size : end], own))
            del buffer[:end]
        return bool(data)

    def limit_waits(self, seconds: int) -> None:
        """Make `read` raise `BlockingIOError` after so long. Unlike a timeout, this is free."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))

    def take(self) -> Any:
        """The first of `frames`, unpickled."""
        data, descriptors = self.frames.popleft()
        if not descriptors:
            return pickle.loads(data)
        unpickler = _Unpickler(io.BytesIO(data))
        unpickler.descriptors = descriptors
        try:
            return unpickler.load()
        finally:
            _close_all(descriptors)

    def hang_up(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        if self._lane is not None:
            self._lane.close()
        self.socket.close()
        for descriptors in self._descriptors, *(frame[1] for frame in self.frames):
            _close_all(descriptors)

    def _has_no_backlog(self) -> bool:
        if self._backlog is not None and self._backlog.done():
            self._backlog = None
        return self._backlog is None

    def _send_or_hang_up(self, message: Message, start: int) -> None:
        try:
            self.send(message, start)
        except OSError:
            self.hang_up()

    def _send_descriptors(self, descriptors: list[int]) -> None:
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors)
        while True:
            try:
                self.socket.sendmsg([_HEADER.pack(-1, 0)], [rights], _NO_SIGNAL)
                return
            except OSError as error:
                if error.errno != errno.ETOOMANYREFS:
                    raise
            time.sleep(0.001)  # the user has too many in flight, until the other side reads

    def _receive(self) -> bytes:
        data, rights, flags, _ = self.socket.recvmsg(_READ_BYTES, 16 + 4 * _DESCRIPTORS_AT_ONCE)
        for _, _, packed in rights:
            for descriptor in array.array("i", packed):
                os.set_inheritable(descriptor, False)
                self._descriptors.append(descriptor)
        if flags and flags & socket.MSG_CTRUNC:
            raise RuntimeError(
                "Too many open files. A batch holds more tensors that were in shared memory "
                "already than `ulimit -n` allows. Raise that limit, or clone those tensors."
            )
        return data


def _close_all(descriptors: list[int]) -> None:
    while descriptors:
        if (descriptor := descriptors.pop()) >= 0:
            os.close(descriptor)


@cache
def _close_in_forked_children() -> None:
    # A copy of one end in a third process would hide that end's death from the other.
    def close_sockets() -> None:
        for channel in list(_channels):
            channel.socket.close()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=close_sockets)
