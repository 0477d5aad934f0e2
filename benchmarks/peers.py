"""The movers that users reach for today. Those that are not installed are left out."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

import pinproto
from pinproto._tree.search import find_tensors


def by_hand(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, Tensor):
        return batch.to(device)
    if isinstance(batch, dict):
        return {key: by_hand(value, device) for key, value in batch.items()}
    if isinstance(batch, (list, tuple)):
        return type(batch)([by_hand(value, device) for value in batch])
    if hasattr(batch, "__dataclass_fields__"):
        return type(batch)(**by_hand(vars(batch), device))
    return batch


def tensors_of(batch: Any) -> list[Tensor]:
    return [tensor for _, tensor in find_tensors([batch])]


def movers(batch: Any, device: torch.device) -> dict[str, Callable[[], Any]]:
    """Each installed mover that gets all of this batch's tensors to a device, ready to call."""
    found: dict[str, Callable[[Any, torch.device], Any]] = {
        "pinproto": pinproto.to,
        "by hand": by_hand,
        "pytree": lambda b, d: tree_map_only(Tensor, lambda t: t.to(d), b),
    }
    if find_spec("optree"):
        from optree import tree_map

        found["optree"] = lambda b, d: tree_map(
            lambda x: x.to(d) if isinstance(x, Tensor) else x, b
        )
    if find_spec("lightning"):
        from lightning.fabric.utilities import move_data_to_device

        found["Lightning"] = move_data_to_device
    if find_spec("accelerate"):
        from accelerate.utils import send_to_device

        found["accelerate"] = send_to_device
    meta = torch.device("meta")
    ready = {
        name: partial(move, batch, device)
        for name, move in found.items()
        if all(t.is_meta for t in tensors_of(move(batch, meta)))
    }
    if find_spec("tensordict") and _is_dict_of_tensors(batch):
        from tensordict import TensorDict

        built = TensorDict(batch)  # its construction is not timed
        ready["TensorDict"] = lambda: built.to(device)
        ready["consolidated"] = lambda: built.consolidate().to(device)
    return ready


def _is_dict_of_tensors(batch: Any) -> bool:
    return isinstance(batch, dict) and all(
        isinstance(key, str) and (isinstance(value, Tensor) or _is_dict_of_tensors(value))
        for key, value in batch.items()
    )
