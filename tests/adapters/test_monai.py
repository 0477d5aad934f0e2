import pytest
import torch

import pinproto

from ..support import Generated, assert_same_batch

data = pytest.importorskip("monai.data")


def volume(index=0):
    return data.MetaTensor(
        torch.full((1, 50, 50, 50), float(index)), meta={"spacing": torch.ones(3)}
    )


def test_metadata_stays_on_the_host(conforms):
    conforms(data.MetaTensor(torch.rand(1, 2, 2)), host="_meta")
    source = volume()
    moved = pinproto.to(source, "meta")
    assert moved.is_meta and moved.affine.is_cpu and moved.meta["spacing"].is_cpu
    moved.meta["new"] = 1
    moved.push_applied_operation({})
    assert "new" not in source.meta and not source.applied_operations


@pytest.mark.parametrize("collate", [torch.utils.data.default_collate, data.list_data_collate])
def test_it_crosses_from_a_worker_as_with_torch(collate):
    options = {"batch_size": 2, "num_workers": 1, "collate_fn": collate}
    (ours,) = pinproto.DataLoader(Generated(2, volume), **options)
    (stock,) = torch.utils.data.DataLoader(Generated(2, volume), **options)
    assert_same_batch(ours, stock)
