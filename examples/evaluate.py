"""Gathers named, ragged detections from ranks that have different numbers of images.

torchrun --nproc-per-node 2 examples/evaluate.py
"""

import os
import sys
import time
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

import pinproto
from pinproto.fields import Fields, PerSample

FIELDS: Fields = {"boxes": PerSample()}


@dataclass
class Detections:
    name: Any
    boxes: Any


def detect(batch: dict[str, Any]) -> Detections:
    """Stands in for a detector: a box around each lit pixel."""
    corners = [image.nonzero() for image in batch["image"]]
    return Detections(batch["name"], [torch.cat([c, c + 1], 1) for c in corners])


def main(count: int) -> None:
    local_rank, has_gpus = int(os.environ["LOCAL_RANK"]), dist.is_nccl_available()
    has_gpus &= torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", local_rank) if has_gpus else torch.device("cpu")
    if has_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if has_gpus else "gloo")

    images = [{"name": f"{i}.png", "image": torch.arange(64).view(8, 8) < i} for i in range(count)]
    share = images[dist.get_rank() :: dist.get_world_size()]  # no image is repeated to even it out
    outputs = [detect(batch) for batch in pinproto.DataLoader(share, 2, device=device)]
    everything = pinproto.all_gather(pinproto.concat(outputs, FIELDS) if outputs else None, FIELDS)

    if dist.get_rank() == 0:
        for result in pinproto.uncollate(everything, FIELDS):
            print(f"{result.name}: {len(result.boxes)} boxes")
    time.sleep(0.2)  # on torch 2.6, Gloo can hang if it is destroyed straight after a gather
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 5)
