"""A batch as two rows of bytes, for another rank: what is on the host, and what is on a device."""

from __future__ import annotations

import io
import pickle
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat.batching import make_jagged
from ..._compat.tensors import is_wrapper_subclass, make_subclass
from ..._tree.attributes import state_of
from ..._tree.tensors import plain_data
from .ragged import offsets_of
from .spans import is_jagged, jagged_spans

_ALIGNMENT = 16  # the widest dtype


class _Stored(NamedTuple):
    """Where a tensor's bytes are."""

    on_host: bool
    start: int
    dtype: torch.dtype
    shape: tuple[int, ...]


def aligned_size(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class Section:
    """Tensors that lie one after another in a row of bytes."""

    def __init__(self) -> None:
        self.size = 0
        self.tensors: list[tuple[int, Tensor]] = []

    def add(self, tensor: Tensor) -> int:
        start, self.size = self.size, self.size + aligned_size(tensor.nbytes)
        self.tensors.append((start, tensor))
        return start

    def packed(self) -> Tensor | None:
        """On the device of the first tensor. None if there is no tensor."""
        if not self.tensors:
            return None
        row = torch.zeros(self.size, dtype=torch.uint8, device=self.tensors[0][1].device)
        for start, tensor in self.tensors:
            _view(row, start, tensor.dtype, tensor.shape).copy_(tensor)
        return row


def _view(row: Tensor, start: int, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return row[start : start + torch.Size(shape).numel() * dtype.itemsize].view(dtype).view(shape)


class Message(pickle.Pickler):
    """The pickle goes last in the host section, from `structure_start` for `structure_size`."""

    def __init__(self, value: Any) -> None:
        super().__init__(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        self.host, self.device = Section(), Section()
        self.dump(value)
        structure = torch.frombuffer(bytearray(file.getbuffer()), dtype=torch.uint8)
        self.structure_start, self.structure_size = self.host.add(structure), len(structure)
        # Now, and not between collectives, where a failure would leave the other ranks waiting.
        self.host_row, self.device_row = self.host.packed(), self.device.packed()

    def persistent_id(self, obj: Any) -> Any:
        if type(obj) is torch.device and obj.type not in ("cpu", "meta"):
            return obj.type  # such as a TensorDict's record of where it is
        if type(obj) is not Tensor or obj.__dict__ or not _is_plain_memory(obj):
            return None
        section = self.host if obj.is_cpu else self.device
        return obj.is_cpu, section.add(obj.detach()), obj.dtype, tuple(obj.shape)

    def reducer_override(self, obj: Any) -> Any:
        if not isinstance(obj, Tensor):
            return NotImplemented
        if is_jagged(obj):
            spans = jagged_spans(obj)
            values = spans.rows(range(len(spans.lengths)))
            return _jagged, (values, spans.lengths, spans.dim, obj.offsets().dtype)  # type: ignore[attr-defined]
        if is_wrapper_subclass(type(obj)) or not _is_plain_memory(obj):
            return NotImplemented
        return _labelled, (type(obj), plain_data(obj).detach(), state_of(type(obj)).read(obj))


def _is_plain_memory(tensor: Tensor) -> bool:
    is_special = tensor.is_nested or tensor.is_quantized or tensor.is_meta
    return tensor.layout is torch.strided and not is_special


def _jagged(values: Tensor, lengths: list[int], dim: int, dtype: torch.dtype) -> Tensor:
    return make_jagged(values, offsets_of(lengths, dtype, values.device), lengths, dim)


def _labelled(cls: type[Tensor], data: Tensor, attributes: dict[str, Any]) -> Any:
    return state_of(cls).write(make_subclass(cls, data, False), attributes)


class Reader(pickle.Unpickler):
    """Each tensor gets memory of its own, so that keeping one does not keep every rank's bytes."""

    def __init__(self, structure: Tensor, host: Tensor, device: Tensor) -> None:
        data = bytearray(len(structure))
        torch.frombuffer(data, dtype=torch.uint8).copy_(structure)
        super().__init__(io.BytesIO(data))
        self.host, self.device = host, device

    def persistent_load(self, key: Any) -> Any:
        if isinstance(key, str):
            return self.device.device if self.device.device.type == key else torch.device(key)
        on_host, start, dtype, shape = _Stored(*key)
        return _view(self.host if on_host else self.device, start, dtype, shape).clone()
