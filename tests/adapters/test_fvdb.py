"""Runs only where fVDB is installed. CONTRIBUTING.md says how."""

import fvdb
import pytest
import torch

import pinproto

from ..support import GPU, arrived

EXAMPLES = {
    "one element": lambda: torch.rand(3, 2),
    "list": lambda: [torch.rand(2, 2), torch.rand(3, 2)],
    "list of lists": lambda: [[torch.rand(2, 2), torch.rand(1, 2)], [torch.rand(4, 2)]],
}
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(params=EXAMPLES.values(), ids=EXAMPLES)
def jagged(request):
    example = fvdb.JaggedTensor(request.param())
    example.scene = "kitchen"
    return example


@pytest.mark.parametrize("device", ["cpu", "meta", GPU])
def test_a_jagged_tensor_moves_and_casts(jagged, device):
    shape = jagged.lshape
    (moved,) = pinproto.to([jagged], device, dtype=torch.double, non_blocking=True)
    assert type(moved) is fvdb.JaggedTensor and (moved.scene, moved.ldim) == (
        "kitchen",
        jagged.ldim,
    )
    arrived(moved.jdata, jagged.jdata.double(), device)
    arrived(moved.joffsets, jagged.joffsets, device)
    assert jagged.jdata.dtype == torch.float and jagged.is_cpu and jagged.lshape == shape


def test_integers_are_not_cast(jagged):
    assert pinproto.to(jagged.int(), "cpu", dtype=torch.half).dtype == torch.int32


def test_the_data_is_mapped_and_what_needs_the_indices_is_refused(jagged):
    zeros = pinproto.map_tensors(torch.zeros_like, jagged)
    assert zeros.lshape == jagged.lshape and not zeros.jdata.any() and jagged.jdata.any()
    with pytest.raises(ValueError, match="copy_into cannot write"):
        pinproto.copy_into(zeros, jagged)
    assert not zeros.jdata.any()
    for operation in pinproto.collate, pinproto.concat, pinproto.uncollate:
        with pytest.raises(TypeError, match="is a JaggedTensor"):
            operation([jagged, jagged])


def test_a_cpu_target_pins_nothing(jagged):
    result = pinproto.pin_memory(jagged, "cpu")
    assert result.lshape == jagged.lshape and not result.jdata.is_pinned()


@pytest.mark.gpu
def test_pinning_reaches_the_data(jagged):
    pinned = pinproto.pin_memory(jagged)
    assert pinned.jdata.is_pinned() and not jagged.jdata.is_pinned()
    assert (pinned.lshape, pinned.scene) == (jagged.lshape, "kitchen")


@pytest.mark.gpu
def test_prefetch_and_record_stream(jagged):
    (moved,) = pinproto.prefetch([jagged], "cuda")
    pinproto.record_stream(moved, torch.cuda.Stream())
    arrived(moved.jdata, jagged.jdata)


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_a_grid_batch_is_handled_whole(device):
    grid = fvdb.GridBatch.from_ijk(
        fvdb.JaggedTensor([torch.arange(6, dtype=torch.int32).view(2, 3)])
    )
    assert pinproto.pin_memory([grid], device)[0] is grid
    assert pinproto.describe(grid).root.rule == "GridBatch.to()"
    assert pinproto.to({"grid": grid}, "cpu")["grid"].total_voxels == 2
