import functools
import types

import pytest
import torch
from torch.nn.attention.flex_attention import and_masks, create_block_mask

import pinproto

from ..support import GPU

IDS = (torch.arange(128) // 32).float() + 1000


def same(ids, b, h, q, k):
    return ids[q] == ids[k]


class Same:
    def __init__(self):
        self.ids = IDS

    def __call__(self, b, h, q, k):
        return self.ids[q] == self.ids[k]


def closure(ids=IDS):
    return lambda b, h, q, k: ids[q] == ids[k]


def through_an_object():
    holder = types.SimpleNamespace(ids=IDS, unrelated=torch.ones(1))
    return lambda b, h, q, k: holder.ids[q] == holder.ids[k]


MODS = {
    "closure": closure(),
    "global": lambda b, h, q, k: IDS[q] == IDS[k],
    "default": lambda b, h, q, k, *, ids=IDS: ids[q] == ids[k],
    "partial": functools.partial(same, IDS),
    "object": Same(),
    "method": Same().__call__,
    "attribute": through_an_object(),
    "combined": and_masks(closure(), lambda b, h, q, k: q >= 0),
}


def mask_with(mask_mod):
    mask = create_block_mask(closure(), 1, 1, 128, 128, device="cpu")
    mask.mask_mod = mask_mod
    return mask


@pytest.mark.parametrize("device", ["meta", GPU])
@pytest.mark.parametrize("mask_mod", MODS.values(), ids=MODS)
def test_the_tensors_of_a_mask_mod_move_and_are_not_cast(mask_mod, device):
    mask = mask_with(mask_mod)
    moved = pinproto.to(mask, device, dtype=torch.bfloat16)
    (ids,) = pinproto.tensors(moved)[8:]
    assert (ids.device.type, ids.dtype, moved.kv_indices.device.type) == (device, IDS.dtype, device)
    position = torch.tensor([0, 40])
    if device == "meta":
        assert moved.mask_mod(*[position.to("meta")] * 4).is_meta
    else:
        back = pinproto.to(moved, "cpu").mask_mod
        assert back(position[0], 0, position, position * 0).tolist() == [True, False]
    assert mask.mask_mod is mask_mod and mask_mod(*[position] * 4).is_cpu


def test_conforms(conforms):
    conforms(mask_with(Same()), floats_stay=True)


def test_a_mask_mod_without_tensors_is_the_same_function():
    def causal(b, h, q, k):
        return q >= k if causal else None

    assert pinproto.to(mask_with(causal), "meta").mask_mod is causal
