"""Accumulates gradients over microbatches, though `pixel_values` has a row for each patch."""

import torch
from torch import Tensor, nn

import pinproto
from pinproto.fields import Fields, Flat, Pad

IMAGE_TOKEN = 1


def patches_per_sample(batch: dict[str, Tensor]) -> Tensor:
    return (batch["input_ids"] == IMAGE_TOKEN).sum(1)


FIELDS: Fields = {
    "input_ids": Pad(0),
    "labels": Pad(-100),
    "pixel_values": Flat(counts=patches_per_sample),
}


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.see, self.head = nn.Embedding(20, 8), nn.Linear(12, 8), nn.Linear(8, 20)

    def forward(self, input_ids: Tensor, labels: Tensor, pixel_values: Tensor) -> Tensor:
        """The summed loss. Each patch takes the place of one image token."""
        is_patch = (input_ids == IMAGE_TOKEN).unsqueeze(-1)
        states = self.embed(input_ids).masked_scatter(is_patch, self.see(pixel_values))
        logits = self.head(states.cumsum(1).tanh())
        return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")


def sample(patches: int, words: int) -> dict[str, Tensor]:
    text = torch.randint(2, 20, (words + 1,))
    return {
        "input_ids": torch.cat([torch.full((patches,), IMAGE_TOKEN), text[:-1]]),
        "labels": torch.cat([torch.full((patches,), -100), text[1:]]),
        "pixel_values": torch.rand(patches, 12),
    }


def gradients(model: Model, batch: dict[str, Tensor], size: int) -> Tensor:
    model.zero_grad()
    tokens = (batch["labels"] != -100).sum()  # of the whole batch, so that each weighs the same
    for part in pinproto.microbatches(batch, size, FIELDS):
        (model(**part) / tokens).backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


if __name__ == "__main__":
    torch.manual_seed(0)
    samples = [sample(*sizes) for sizes in [(4, 3), (0, 5), (9, 2), (1, 1), (6, 4)]]
    model, batch = Model(), pinproto.collate(samples, FIELDS)
    gap = (gradients(model, batch, 2) - gradients(model, batch, len(samples))).abs().max()
    print(f"largest difference from the whole batch's gradients: {gap:.1e}")
