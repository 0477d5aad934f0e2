"""A batch's way over the side stream: what it takes from its source, and what it never touches."""

import ctypes
import time

import numpy as np
import pytest
import torch
from torchdata.nodes import IterableWrapper

import pinproto
from pinproto import prefetch
from pinproto._pipeline.destination import Destination
from pinproto._pipeline.uploader import side_stream
from pinproto.fields import Host, KeepDtype

from . import cudasim
from .support import GPU, arrived, run_python

pytestmark = pytest.mark.gpu


class OnDemand:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


INTERFACES = {
    "ahead": lambda batches, *args, **options: prefetch(iter(batches), *args, **options),
    "on demand": lambda batches, *args, **options: prefetch(OnDemand(batches), *args, **options),
    "node": lambda batches, *args, **options: pinproto.nodes.ToDevice(
        IterableWrapper(batches), *args, **options
    ),
}
each_interface = pytest.mark.parametrize("interface", INTERFACES.values(), ids=INTERFACES)
MEMORIES = {
    "pageable": lambda t: t,
    "pinned": torch.Tensor.pin_memory,
    "gpu": torch.Tensor.cuda,
}


class Inner:
    def __init__(self, x):
        self.x = x


class InPlace:
    def __init__(self, x):
        self.inner, self.ids = Inner(x), [0]

    def to(self, device, dtype=None, non_blocking=False):
        self.inner.x = self.inner.x.to(device, dtype, non_blocking)
        return self


class Recordable(InPlace):
    def record_stream(self, stream):
        self.inner.x.record_stream(stream)


@each_interface
@pytest.mark.parametrize("memory", MEMORIES.values(), ids=MEMORIES)
def test_a_source_may_refill_everything(interface, memory, lagging_stream):
    def source():
        buffers = [memory(torch.zeros(size)) for size in [100_000] + [3] * 13]
        batch = {
            "x": buffers[:10],
            "skipped": buffers[10],
            "host": buffers[11],
            "objects": [InPlace(buffers[12]), Recordable(buffers[13])],
            "ids": [0],
            "array": np.zeros(1),
        }
        for index in range(5):
            for buffer in buffers:
                buffer.fill_(index)
            batch["ids"][0] = batch["array"][0] = batch["objects"][0].ids[0] = index
            yield batch

    reads = []
    for batch in interface(source(), "cuda", skip="skipped", fields={"host": Host()}):
        time.sleep(0.01)
        lagging_stream()
        tensors = [*batch["x"], batch["skipped"], batch["host"]]
        tensors += [obj.inner.x for obj in batch["objects"]]
        plain = batch["ids"][0], batch["array"][0], batch["objects"][0].ids[0]
        reads.append((plain, [tensor.clone() for tensor in tensors]))
    seen = [{*plain, *(t.cpu()[-1].item() for t in tensors)} for plain, tensors in reads]
    assert seen == [{index} for index in range(5)]


@each_interface
@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("kind", [InPlace, Recordable])
def test_an_in_place_to_never_alters_the_source(interface, device, kind):
    row = kind(x := torch.tensor([2049.0]))
    (batch,) = interface([row], device, dtype=torch.half)
    assert (batch.inner.x.device.type, batch.inner.x.dtype) == (device, torch.half)
    assert row.inner.x is x and x.is_cpu and x.item() == 2049


@each_interface
@pytest.mark.parametrize("count", [1, 12])
def test_a_download_is_never_read_early(interface, count, lagging_stream):
    def source():
        for index in range(3):
            pinned = [torch.zeros(4).pin_memory() for _ in range(count + 1)]
            values = torch.full((4,), index + 1.0).cuda()
            lagging_stream()
            for target in pinned * 3:
                target.data.copy_(values, non_blocking=True)
            yield pinned[1:], InPlace(pinned[0])

    batches = interface(source(), "cuda")
    seen = [{t.cpu()[0].item() for t in (*tensors, obj.inner.x)} for tensors, obj in batches]
    assert seen == [{1}, {2}, {3}]


@each_interface
@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("count", [1, 6])
def test_fields(interface, device, count):
    row = {"x": torch.ones(2), "boxes": torch.tensor([1001.0]), "sizes": torch.ones(1)}
    fields = {"boxes": KeepDtype(), "sizes": Host()}
    (rows,) = interface([[row] * count], device, dtype=torch.bfloat16, fields=fields)
    for moved in rows:
        arrived(moved["x"], row["x"].bfloat16(), device)
        arrived(moved["boxes"], row["boxes"], device)
        arrived(moved["sizes"], row["sizes"], "cpu")


@each_interface
def test_tensors_of_every_layout(interface):
    base = torch.rand(4, 6)
    jagged = torch.nested.nested_tensor([base, base[:2]], layout=torch.jagged)
    dense = [base.t(), base[:, ::2], base[0].expand(3, 6), base[:0], base.cfloat().conj()] * 2
    leaf = torch.ones(2, requires_grad=True)
    (moved,) = interface([[dense, jagged, base.to_sparse(), leaf]], "cuda")
    for new, old in zip(moved[0], dense, strict=True):
        arrived(new, old)
        assert new.stride() == old.cuda().stride()
    arrived(moved[1].values(), jagged.values())
    assert moved[2].is_cuda and torch.equal(moved[2].cpu().to_dense(), base)
    moved[3].sum().backward()
    assert leaf.grad.tolist() == [1, 1]


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")]
)
def test_the_source_runs_in_the_consumers_modes(mode):
    def traits(wrap):
        weights = torch.ones(2, 2, requires_grad=True)
        with mode():
            batches = wrap(weights @ weights for _ in range(2))
            return [(b.dtype, b.requires_grad, b.is_inference()) for b in batches]

    assert traits(lambda source: prefetch(source, "cuda")) == traits(iter)


@pytest.mark.simulator
@each_interface
@pytest.mark.parametrize("kind", [InPlace, Recordable, torch.clone])
def test_nothing_waits_for_the_training_step(interface, kind):
    ones, step = torch.ones(100, device="cuda"), torch.zeros(100).pin_memory()
    batches = iter(interface([kind(torch.ones(9)) for _ in range(6)], "cuda"))
    next(batches)
    with cudasim.counting() as used:
        step.copy_(ones, non_blocking=True)
        next(batches), next(batches), next(batches)
    assert not step[0] and used.possible_waits == 0


@pytest.mark.parametrize("dtype", [None, torch.half])
def test_an_upload_in_place_with_overlapping_views(dtype):
    memory = torch.arange(100_000.0).pin_memory()
    small = memory[:64]
    batch = [
        small[:40],
        small[8:48].view(5, 8).t(),
        small[::3],
        small.view(torch.int32),
        memory[64:99],
    ]
    uploader = Destination("cuda", dtype, ()).uploader()
    assert uploader.start_in_place([InPlace(small)], small.view(torch.uint8)) is None
    upload = uploader.start_in_place(batch, small.view(torch.uint8))
    expected = [t.to(dtype if t.is_floating_point() else None, copy=True) for t in batch]
    upload.event.synchronize()
    memory.zero_()
    for new, old in zip(upload.finish(), expected, strict=True):
        arrived(new, old)
        assert new.stride() == old.stride() and new.untyped_storage().nbytes() == old.nbytes


@pytest.mark.simulator
def test_the_inner_tensors_of_a_subclass_are_recorded():
    from torch.testing._internal.two_tensor import TwoTensor

    def make(index):
        jagged = torch.nested.nested_tensor_from_jagged(torch.ones(9), torch.tensor([0, index, 9]))
        return jagged, TwoTensor(torch.tensor([index]), torch.tensor([index]))

    cudasim.set_schedule("side-first")
    batches = prefetch(OnDemand(map(make, range(8))), "cuda")
    reads = [(jagged.offsets().clone(), two.b.clone()) for jagged, two in batches]
    assert [(a.cpu()[1].item(), b.item()) for a, b in reads] == [(n, n) for n in range(8)]


def test_the_side_stream_is_nobody_elses():
    side = side_stream(torch.device("cuda", 0)).cuda_stream
    pooled = {torch.cuda.Stream(0, priority).cuda_stream for priority in (0, -1) * 33}
    flags = ctypes.c_uint()
    ctypes.CDLL(None).cudaStreamGetFlags(ctypes.c_void_p(side), ctypes.byref(flags))
    assert side not in pooled and flags.value == 1  # it does not wait for the default stream


def test_a_fork_may_collect_garbage_that_holds_batches():
    run_python("""
        import gc, os, weakref, torch, pinproto
        class Cycle:
            def __init__(self, *held):
                self.me, self.held = self, held
        gc.disable()
        batches = iter(pinproto.prefetch([[torch.ones(n) for n in [10**5] + [1] * 9]] * 9, "cuda"))
        garbage = weakref.ref(Cycle(batches, next(batches), next(batches)[0][:5]))
        del batches
        pinned = [torch.ones(9).pin_memory()]
        Cycle(pinned, list(pinproto.prefetch(pinned, "cuda")))
        del pinned
        frozen = gc.get_freeze_count()
        if (child := os.fork()) == 0:
            gc.collect()
            os._exit(garbage() is not None or gc.get_freeze_count() != frozen)
        assert os.waitpid(child, 0)[1] == 0
        gc.collect()
        assert torch.cuda.memory_allocated() == 0
    """)
