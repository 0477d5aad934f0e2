"""The transfer of a flat list: partial casts, memory formats and copies into existing tensors."""

import pytest
import torch

from pinproto._devices import resolve
from pinproto._transfer.copying import copy_into
from pinproto._transfer.move import move

from . import cudasim
from .support import same_bytes

ROUTES = [
    ("cpu", "cpu"),
    pytest.param("cpu", "cuda", marks=pytest.mark.gpu),
    pytest.param("cuda", "cpu", marks=pytest.mark.gpu),
    pytest.param("cuda", "cuda", marks=pytest.mark.gpu),
    pytest.param("cuda:0", "cuda:1", marks=pytest.mark.simulator),
]


def blame(error, tensor):
    error.add_note(str(tuple(tensor.shape)))


@pytest.mark.parametrize(("source", "target"), ROUTES)
@pytest.mark.parametrize("count", [1, 3, 20])
@pytest.mark.parametrize("keep_sharing", [False, True])
def test_some_tensors_keep_their_dtype(source, target, count, keep_sharing):
    tensors = list((torch.rand(count, 4) * 1000).to(source))
    tensors += tensors[: count // 2]
    uncast = set(range(0, len(tensors), 3))
    options = {"uncast": uncast, "keep_sharing": keep_sharing}
    moved = move(tensors, resolve(target), torch.bfloat16, False, blame, **options)
    for index, (new, old) in enumerate(zip(moved, tensors, strict=True)):
        expected = old.to(target, None if index in uncast else torch.bfloat16)
        assert (new.dtype, new.device) == (expected.dtype, expected.device)
        assert same_bytes(new, expected)


@pytest.mark.parametrize(("source", "target"), ROUTES)
@pytest.mark.parametrize(
    ("memory_format", "ranks"),
    [
        (torch.channels_last, {4}),
        (torch.channels_last_3d, {5}),
        (torch.contiguous_format, {2, 4, 5}),
    ],
)
def test_a_memory_format_applies_where_it_fits(source, target, memory_format, ranks):
    shapes = (2, 3), (2, 3, 4, 5), (2, 2, 3, 4, 5)
    tensors = [torch.rand(shape).to(source).transpose(0, 1) for shape in shapes * 3]
    moved = move(tensors, resolve(target), None, False, blame, memory_format=memory_format)
    for new, old in zip(moved, tensors, strict=True):
        wanted = memory_format if old.dim() in ranks else torch.preserve_format
        assert new.stride() == old.clone(memory_format=wanted).stride() and same_bytes(new, old)


@pytest.mark.parametrize(("source", "target"), ROUTES)
@pytest.mark.parametrize("non_blocking", [False, True])
def test_copy_into_equals_copy(source, target, non_blocking):
    dtypes = torch.float, torch.int64, torch.uint16
    sources = [(torch.rand(2, 1 + i) * 99).to(dtypes[i % 3]).to(source).t() for i in range(18)]
    sources += [torch.rand(n).to(source) for n in (0, 100_000)]
    targets = [torch.zeros(t.shape, dtype=t.dtype).to(target) for t in sources]
    targets[0] = targets[0].double().requires_grad_()
    versions = [t._version for t in targets]
    copy_into(targets, sources, non_blocking, blame)
    assert all(same_bytes(t, s.cpu().to(t.dtype)) for t, s in zip(targets, sources, strict=True))
    assert all(t._version > version for t, version in zip(targets, versions, strict=True))


@pytest.mark.simulator
def test_copy_into_is_one_copy_per_dtype():
    sources = [torch.rand(2, 3) for _ in range(50)]
    targets = [torch.zeros(2, 3).cuda() for _ in sources]
    with cudasim.counting() as used:
        copy_into(targets, sources, True, blame)
    assert (used.h2d, used.kernels, used.d2d, used.host_waits) == (1, 1, 0, 0)


def test_copy_into_reads_before_it_writes():
    a, b = torch.zeros(2), torch.ones(2)
    copy_into([a, b], [b, a], False, blame)
    assert (a.tolist(), b.tolist()) == ([1, 1], [0, 0])


def test_copy_into_blames_the_source():
    targets = [torch.zeros(2), torch.zeros(1).expand(3)]
    with pytest.raises(RuntimeError) as caught:
        copy_into(targets, [torch.ones(2), torch.ones(3)], False, blame)
    assert caught.value.__notes__ == ["(3,)"]
