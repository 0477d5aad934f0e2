import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

import pinproto

from ..support import GPU


@pytest.fixture
def sharded():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield DTensor.from_local(torch.rand(4, 2), init_device_mesh("cpu", (1,)), [Shard(0)])
    dist.destroy_process_group()


def test_conforms(sharded, conforms):
    conforms(sharded, host="mesh")


@pytest.mark.parametrize("device", ["meta", GPU])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_it_equals_its_own_to(sharded, device, requires_grad):
    sharded.requires_grad_(requires_grad)
    pinned = pinproto.pin_memory(sharded, device)
    assert device == "meta" or pinned.to_local().is_pinned()
    ours = pinproto.to(pinned, device, dtype=torch.half)
    own = sharded.to(device, torch.half)
    assert (ours._spec, ours.device, ours.dtype) == (own._spec, own.device, own.dtype)
    assert (ours.grad_fn is not None) == requires_grad
