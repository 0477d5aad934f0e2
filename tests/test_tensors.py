"""Tensors that are more than strided bytes: subclasses, parameters, sparse and nested ones."""

import pytest
import torch
from torch.nested import nested_tensor, nested_tensor_from_jagged
from torch.testing._internal.two_tensor import TwoTensor

import pinproto
from pinproto.testing import check_container

from . import cudasim
from .support import GPU, arrived

OFFSETS = torch.tensor([0, 2, 5])


class Labelled(torch.Tensor):
    pass


class Intercepting(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})


def annotated(tensor):
    tensor.unit, tensor.mask = "m", torch.ones(2)
    return tensor


@pytest.mark.parametrize("cls", [torch.Tensor, Labelled, Intercepting])
def test_class_and_attributes_survive(cls):
    tensor = annotated(torch.rand(3).as_subclass(cls))
    check_container([tensor])
    for options in {}, {"dtype": torch.float}:
        assert pinproto.to([tensor], "cpu", **options)[0] is tensor
    first, second = pinproto.to([tensor, tensor], "meta", keep_sharing=True, skip="data")
    assert first is second and first.is_meta
    assert pinproto.to(tensor, "meta")._base is None
    with torch.inference_mode():
        frozen = pinproto.to(tensor, "cpu", dtype=torch.half)
    assert type(pinproto.to(frozen, "meta")) is cls


def test_a_wrapper_subclass():
    check_container([annotated(TwoTensor(torch.rand(2), torch.rand(2)))])


def test_a_tensor_in_an_attribute_of_a_jagged_tensor_moves():
    jagged = annotated(nested_tensor_from_jagged(torch.rand(5), OFFSETS))
    moved = pinproto.to(jagged, "meta")
    assert moved.mask.is_meta and moved.unit == "m" and jagged.mask.is_cpu


@pytest.mark.gpu
def test_gradients_reach_parameters_and_subclasses():
    leaves = [
        torch.nn.Parameter(torch.ones(2)),
        torch.ones(2).as_subclass(Labelled).requires_grad_(),
    ]
    batch = leaves + [torch.ones(2)] * 10
    sum(t.sum() for t in pinproto.to(pinproto.pin_memory(batch), "cuda")).backward()
    assert [leaf.grad.tolist() for leaf in leaves] == [[1, 1]] * 2


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_sparse_tensors_pin_move_and_record(layout):
    dense = torch.rand(3, 3)
    pinned = pinproto.pin_memory([dense.to_sparse(layout=layout), *[dense] * 9])
    assert pinproto.describe(pinned)["batch[0]"].pinned
    moved = pinproto.to(pinned, "cuda", dtype=torch.double)
    pinproto.record_stream(moved, torch.cuda.current_stream())
    assert moved[0].is_cuda and torch.equal(pinproto.to(moved, "cpu")[0].to_dense(), dense.double())


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_strided_nested_tensor():
    rows = [torch.rand(2), torch.rand(3)]
    pinned = pinproto.pin_memory([nested_tensor(rows), *rows * 5])
    moved = pinproto.to(pinned, "cuda")
    pinproto.record_stream(moved, torch.cuda.current_stream())
    assert pinned[0].is_pinned() and moved[0].is_cuda
    assert all(map(torch.equal, pinproto.to(moved, "cpu")[0].unbind(), rows))


JAGGED = {
    "plain": lambda v: nested_tensor_from_jagged(v, OFFSETS, min_seqlen=2, max_seqlen=3),
    "holes": lambda v: nested_tensor_from_jagged(v, OFFSETS, torch.tensor([1, 2])),
    "transposed": lambda v: nested_tensor_from_jagged(v, OFFSETS).transpose(1, 2),
}


@pytest.mark.parametrize("device", ["meta", GPU])
@pytest.mark.parametrize("make", JAGGED.values(), ids=JAGGED)
@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_jagged_tensor_keeps_its_shape(make, device, requires_grad):
    values = torch.rand(5, 4, requires_grad=requires_grad)
    source = make(values)
    pinned = pinproto.pin_memory(source, device)
    moved = pinproto.to(pinned, device, skip=("lengths", "values"))
    assert moved.shape == source.shape and moved._maybe_max_seqlen == source._maybe_max_seqlen
    assert pinproto.to([source], "cpu")[0] is source
    for part in "values", "offsets", "lengths":
        if (old := getattr(source, part)()) is not None:
            arrived(getattr(moved, part)(), old, device)
            assert device == "meta" or getattr(pinned, part)().is_pinned()
    assert moved.requires_grad == requires_grad
    if requires_grad and device == "cuda":
        moved.values().sum().backward()
        assert values.grad.eq(1).all()


@pytest.mark.simulator
def test_tensors_inside_adapted_containers_join_the_copy():
    packed = torch.nn.utils.rnn.pack_sequence([torch.rand(2), torch.rand(3)], enforce_sorted=False)
    batch = [[JAGGED["holes"](torch.rand(5, 4)), packed, torch.rand(3).as_subclass(Labelled)]] * 9
    with cudasim.counting() as used:
        moved = pinproto.to(batch, "cuda", non_blocking=True, dtype=torch.half)
    assert (used.h2d, used.host_waits) == (2, 0)
    assert moved[0][0].dtype == moved[0][1].data.dtype == torch.half


def test_a_packed_sequence():
    packed = torch.nn.utils.rnn.pack_sequence([torch.rand(2), torch.rand(3)], enforce_sorted=False)
    check_container(packed, host="batch_sizes")
    assert pinproto.to(packed, "meta").batch_sizes is packed.batch_sizes


@pytest.mark.gpu
def test_a_wrapper_that_requires_gradients_is_pinned_and_stays_in_the_graph():
    weight = TwoTensor(torch.rand(2), torch.rand(2)).requires_grad_()
    pinned = pinproto.pin_memory(weight)
    assert pinned.a.is_pinned() and pinned.b.is_pinned() and not weight.a.is_pinned()
    (pinned * 3).sum().backward()
    assert weight.grad.a.tolist() == [3, 3]


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*quantize")
def test_a_tensor_that_cannot_be_pinned_is_named():
    quantized = torch.quantize_per_tensor(torch.rand(2), 0.1, 0, torch.qint8)
    with pytest.warns(UserWarning, match=r'batch\["w"\] cannot be pinned'):
        assert pinproto.pin_memory({"w": quantized})["w"] is quantized
