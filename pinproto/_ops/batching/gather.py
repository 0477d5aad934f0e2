"""Joins the batches of all ranks, in at most three collectives."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ..._devices import CPU
from ...fields import Fields
from .concat import Concat
from .dense import Assembler
from .errors import Noun
from .walk import scope_of
from .wire import Message, Reader

T = TypeVar("T")


class _Header(NamedTuple):
    """What every rank must know of this one before the bytes can move."""

    structure_start: int
    structure_size: int
    host_size: int
    device_size: int
    device_tensors: int


class _Failure(NamedTuple):
    """Sent in place of a batch, so that every rank raises and none waits."""

    description: str


def all_gather(
    batch: T | None, fields: Fields | None = None, group: dist.ProcessGroup | None = None
) -> T:
    """Give every rank the `concat` of all ranks' batches, in the order of the ranks.

    Ranks may differ in size. It takes at most three collectives, whatever the batch holds. If the
    batches do not join, every rank raises, and the group can still be used. Everything but tensor
    data travels as a pickle, as with torch's `all_gather_object`, so trust the other ranks.

    Args:
        batch: This rank's batch. `None`, or an empty list or dict, if it has nothing to give.
        fields: Policies for the fields that are not simply stacked.
        group: The process group. The default is the world.

    Returns:
        The joined batch, detached, or `batch` itself if no rank has anything. What was on the CPU
        is on the CPU, and the rest is on this rank's GPU.

    Raises:
        RuntimeError: Some rank's batch cannot be pickled or copied.
        TypeError: As for `concat`.
        ValueError: As for `concat`, or this process is not in the group.

    Examples:
        >>> import torch, pinproto
        >>> torch.distributed.init_process_group(
        ...     "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
        ... )
        >>> pinproto.all_gather({"y": torch.tensor([7]), "name": ["a"]})
        {'y': tensor([7]), 'name': ['a']}
        >>> torch.distributed.destroy_process_group()
    """
    if dist.get_rank(group) < 0:
        raise ValueError("all_gather was called by a process that is not in the group")
    is_nothing = type(batch) in (list, tuple, dict) and not batch
    cause = None
    try:
        message = Message(None if is_nothing else batch)
    except Exception as error:
        cause, message = error, Message(_Failure(f"{type(error).__name__}: {error}"))
    batches = _Exchange(message, group).run()
    for rank, received in enumerate(batches):
        if type(received) is _Failure:
            raise RuntimeError(f"rank {rank} cannot send its batch: {received[0]}") from cause
    scope = scope_of(fields)  # only now, so that a mistake on one rank leaves no other waiting
    ranks = [rank for rank, received in enumerate(batches) if received is not None]
    if not ranks:
        return batch  # type: ignore[return-value]
    joined: T = Concat(scope, [batches[r] for r in ranks], Assembler(Noun("rank", ranks))).run()
    return joined


def _widened(row: Tensor | None, size: int, device: torch.device) -> Tensor:
    """Every rank must send the same number of bytes."""
    if row is not None and len(row) == size:
        return row.to(device)
    wide = torch.zeros(size, dtype=torch.uint8, device=device)
    if row is not None:
        wide[: len(row)] = row
    return wide


class _Exchange:
    """Which collectives run depends only on the group and on the headers, which all ranks share."""

    def __init__(self, message: Message, group: dist.ProcessGroup | None) -> None:
        self.message, self.group = message, group
        # Such as "cuda:nccl", or "cpu:gloo,cuda:nccl".
        entries = (entry.split(":") for entry in dist.get_backend_config(group).split(","))
        self.backends = dict(entries)

    def run(self) -> list[Any]:
        message = self.message
        # NCCL carries only what is on a GPU.
        carrier = CPU if "cpu" in self.backends else self._accelerator()
        own = _Header(
            message.structure_start,
            message.structure_size,
            message.host.size,
            message.device.size,
            len(message.device.tensors),
        )
        rows = self._gathered(torch.tensor(own, device=carrier)).tolist()
        headers = [_Header(*row) for row in rows]

        row = _widened(message.host_row, max(h.host_size for h in headers), carrier)
        on_host = on_device = self._gathered(row).cpu()
        if any(header.device_tensors for header in headers):
            device, size = self._accelerator(), max(16, *(h.device_size for h in headers))
            is_direct = self.backends.get(device.type, "gloo") != "gloo"
            row = _widened(message.device_row, size, device if is_direct else CPU)
            on_device = self._gathered(row).to(device)
        return [
            Reader(host[header.structure_start :][: header.structure_size], host, there).load()
            for header, host, there in zip(headers, on_host, on_device, strict=True)
        ]

    def _gathered(self, row: Tensor) -> Tensor:
        # Gloo writes from a thread of its own, which is never in inference mode.
        with torch.inference_mode(False):
            rows = row.new_empty((dist.get_world_size(self.group), len(row)))
            dist.all_gather(list(rows.unbind()), row, self.group)
        return rows

    def _accelerator(self) -> torch.device:
        """The device that the group is bound to, or that of the batch, or the current one."""
        if (bound := getattr(self.group or dist.group.WORLD, "bound_device_id", None)) is not None:
            return torch.device(bound)
        if self.message.device.tensors:
            return self.message.device.tensors[0][1].device
        device_type = next((name for name in self.backends if name != "cpu"), "cuda")
        module = torch.get_device_module(device_type)
        return torch.device(device_type, module.current_device()) if module.is_available() else CPU
