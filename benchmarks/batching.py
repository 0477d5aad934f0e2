"""The batch operations beside their peers, and beside code written for that one batch.

Each workload comes in three sizes, the last ten times the second, to show how the cost grows.
"""

import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from accelerate.utils import concatenate, slice_tensors
from monai.data import decollate_batch
from tensordict import TensorDict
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
            if name.startswith("dicts of tensors"):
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
    return torch.stack([TensorDict(sample) for sample in samples])


def _padded(samples):
    return {"x": pad_sequence([sample["x"] for sample in samples], batch_first=True)}


def _nested(samples):
    return {"x": torch.nested.nested_tensor([s["x"] for s in samples], layout=torch.jagged)}


def cutting(seconds: float) -> Iterator[Row]:
    """Code by hand is the floor: it checks nothing, and knows the batch."""
    for size in SIZES:
        batch = pinproto.collate(map(tensors, range(size)))
        collection, step = TensorDict(batch, [size]), size // 8
        index = torch.randperm(size)[: size // 2]
        parts, collections = pinproto.microbatches(batch, 4), collection.split(4)
        races = {
            "uncollate": {
                "pinproto": partial(pinproto.uncollate, batch),
                "MONAI": partial(decollate_batch, batch, detach=False),
                "TensorDict": partial(collection.unbind, 0),
                "floor": partial(_divided, batch, torch.Tensor.unbind),
            },
            "select half": {
                "pinproto": partial(pinproto.select, batch, index),
                "accelerate": partial(slice_tensors, batch, index),
                "TensorDict": partial(collection.__getitem__, index),
                "floor": partial(_selected, batch, index),
            },
            "8 microbatches": {
                "pinproto": partial(pinproto.microbatches, batch, step),
                "accelerate": partial(_sliced, batch, step),
                "TensorDict": partial(collection.split, step),
                "floor": partial(_divided, batch, partial(torch.Tensor.split, split_size=step)),
            },
            f"concat {len(parts)} parts": {
                "pinproto": partial(pinproto.concat, parts),
                "accelerate": partial(concatenate, parts),
                "TensorDict": partial(torch.cat, collections),
                "floor": partial(_joined, parts),
            },
        }
        for name, contenders in races.items():
            yield Row(f"{size} samples, {name}", race(contenders, seconds))


def _divided(batch, divide):
    columns = zip(*map(divide, batch.values()), strict=True)
    return [{"x": x, "ids": ids, "y": y, "weight": weight} for x, ids, y, weight in columns]


def _selected(batch, index):
    return {key: value[index] for key, value in batch.items()}


def _sliced(batch, step):
    return [slice_tensors(batch, slice(i, i + step)) for i in range(0, 8 * step, step)]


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
