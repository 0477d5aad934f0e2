"""The batch operations beside their peers, and beside code written for that one batch.

Each workload comes in three sizes, the last ten times the second, to show how the cost grows.
"""

import itertools
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

import pinproto
from pinproto.fields import Flat, Jagged, Pad

from .timing import Row, race, race_streams
from .workloads import graph

SIZES = 16, 256, 2560


def tensors(i):
    return {"x": torch.rand(32), "ids": torch.arange(16) + i, "y": i, "weight": i / 2}


def arrays(i):
    return {"x": np.random.rand(32).astype("f4"), "ids": np.arange(16) + i, "y": np.int64(i)}


def collating(seconds: float) -> Iterator[Row]:
    for size in SIZES:
        workloads = {
            "dicts of tensors and numbers": list(map(tensors, range(size))),
            "dicts of NumPy values": list(map(arrays, range(size))),
            "bare tensors": [torch.rand(8, 8) for _ in range(size)],
            "3x64x64 images and labels": [(torch.rand(3, 64, 64), i) for i in range(size)],
        }
        for name, samples in workloads.items():
            contenders = {
                "pinproto": partial(pinproto.collate, samples),
                "torch": partial(default_collate, samples),
            }
            if name.startswith("dicts of tensors") and find_spec("tensordict"):
                contenders["TensorDict"] = partial(_stack_tensordicts, samples)
            yield Row(f"{size} {name}", race(contenders, seconds))
        for name, shape in ("token rows", ()), ("rows of 80 features", (80,)):
            rows = [torch.rand(5 + i * 37 % 120, *shape) for i in range(size)]
            samples = [{"x": row} for row in rows]
            for policy, peer in (Pad(), _padded), (Jagged(), _nested):
                contenders = {
                    "pinproto": partial(pinproto.collate, samples, {"x": policy}),
                    "torch": partial(peer, samples),
                }
                yield Row(f"{size} {name}, {type(policy).__name__}", race(contenders, seconds))


def _stack_tensordicts(samples):
    from tensordict import TensorDict

    return torch.stack([TensorDict(sample) for sample in samples])


def _padded(samples):
    return {"x": pad_sequence([sample["x"] for sample in samples], batch_first=True)}


def _nested(samples):
    return {"x": torch.nested.nested_tensor([s["x"] for s in samples], layout=torch.jagged)}


def cutting(seconds: float) -> Iterator[Row]:
    """Code by hand is the floor: it checks nothing, and knows the batch."""
    for size in SIZES:
        batch = pinproto.collate(map(tensors, range(size)))
        index, step = torch.randperm(size)[: size // 2], size // 8
        parts = pinproto.microbatches(batch, 4)
        names = "uncollate", "select half", "8 microbatches", f"concat {len(parts)} parts"
        operations = {
            "pinproto": (
                partial(pinproto.uncollate, batch),
                partial(pinproto.select, batch, index),
                partial(pinproto.microbatches, batch, step),
                partial(pinproto.concat, parts),
            ),
            **dict(_peers(batch, index, step, parts)),
            "floor": (
                partial(_divided, batch, torch.Tensor.unbind),
                partial(_selected, batch, index),
                partial(_divided, batch, partial(torch.Tensor.split, split_size=step)),
                partial(_joined, parts),
            ),
        }
        for at, name in enumerate(names):
            contenders = {who: calls[at] for who, calls in operations.items() if calls[at]}
            yield Row(f"{size} samples, {name}", race(contenders, seconds))


def _peers(batch, index, step, parts):
    """Each installed peer's four operations, with None for one that it lacks."""
    if find_spec("monai"):
        from monai.data import decollate_batch

        yield "MONAI", (partial(decollate_batch, batch, detach=False), None, None, None)
    if find_spec("accelerate"):
        from accelerate.utils import concatenate, slice_tensors

        def sliced():
            return [slice_tensors(batch, slice(i, i + step)) for i in range(0, 8 * step, step)]

        selected = partial(slice_tensors, batch, index)
        yield "accelerate", (None, selected, sliced, partial(concatenate, parts))
    if find_spec("tensordict"):
        from tensordict import TensorDict

        whole = TensorDict(batch, [8 * step])
        cuts = partial(whole.unbind, 0), lambda: whole[index], partial(whole.split, step)
        yield "TensorDict", (*cuts, partial(torch.cat, whole.split(4)))


def _divided(batch, divide):
    columns = zip(*map(divide, batch.values()), strict=True)
    return [{"x": x, "ids": ids, "y": y, "weight": weight} for x, ids, y, weight in columns]


def _selected(batch, index):
    return {key: value[index] for key, value in batch.items()}


def _joined(parts):
    return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}


class _Graphs(torch.utils.data.Dataset):
    def __len__(self):
        return 1 << 30

    def __getitem__(self, index):
        return graph(index)


def flat_graphs(seconds: float) -> Iterator[Row]:
    """With one worker. The floor makes the samples and does nothing with them."""
    fields = {"x": Flat(offsets="nodes"), "position": Flat(offsets="nodes"), "edges": Flat(1)}
    for size in 128, 1280:
        loader = pinproto.DataLoader(_Graphs(), size, num_workers=1, fields=fields)
        contenders = {"pinproto": loader.__iter__, "floor": partial(_made, size)}
        yield Row(f"{size} graphs", race_streams(contenders, seconds * 10))


def _made(size):
    return ([graph(i) for i in range(at, at + size)] for at in itertools.count(0, size))
