"""Implement the two protocols. Your library then needs no import of pinproto."""

from dataclasses import dataclass, replace
from typing import Self

import torch


@dataclass
class Padded:
    tokens: torch.Tensor
    lengths: torch.Tensor  # stays on the CPU, for pack_padded_sequence

    def to(self, device: torch.device, /, *, non_blocking: bool = False) -> Self:
        return replace(self, tokens=self.tokens.to(device, non_blocking=non_blocking))

    def pin_memory(self, device: torch.device | None = None) -> Self:
        return replace(self, tokens=self.tokens.pin_memory())


if __name__ == "__main__":
    import pinproto

    example = Padded(torch.ones(2, 5), torch.tensor([5, 3]))
    pinproto.testing.check_container(example, host=["lengths"])
    print(pinproto.describe(pinproto.to(example, "meta")))
