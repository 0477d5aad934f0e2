"""Batches for a language model: padded on either side, or packed into one row."""

from typing import Literal

import torch

import pinproto
from pinproto.fields import Fields, Flat, Pad

TEXTS = [[5, 6, 7], [8, 9], [3, 4, 5, 6, 7], [2]]
# The first token of each text is its prompt, which has no loss.
SAMPLES = [
    {"input_ids": ids, "labels": [-100, *ids[1:]], "position_ids": list(range(len(ids)))}
    for ids in TEXTS
]

PACKED: Fields = dict.fromkeys(SAMPLES[0], Flat(offsets="cu_seqlens"))


def padded(side: Literal["left", "right"]) -> Fields:
    return {
        "input_ids": Pad(0, side=side, multiple=4, mask="attention_mask"),
        "labels": Pad(-100, side=side, multiple=4),
        "position_ids": Pad(0, side=side, multiple=4),
    }


def first_batch(fields: Fields) -> dict[str, torch.Tensor]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return next(iter(pinproto.DataLoader(SAMPLES, batch_size=2, fields=fields, device=device)))


if __name__ == "__main__":
    for name, fields in ("right", padded("right")), ("left", padded("left")), ("packed", PACKED):
        print(name, {key: value.tolist() for key, value in first_batch(fields).items()})
