"""Rule 4: memory is pinned only for CUDA. Fresh processes prove what is never touched."""

import pytest
import torch

import pinproto
from pinproto._transfer import pinning

from .support import arrived, run_python

PRELUDE = """
import os, warnings, torch, pinproto
from tests import cudasim
from tests.support import Generated, is_numbered, numbered
warnings.filterwarnings("error", ".*pin")
batch = {"x": [torch.rand(3) for _ in range(20)], "big": torch.rand(1 << 18)}
"""


@pytest.mark.gpu
def test_what_is_pinned_and_what_is_left():
    base = torch.rand(50, 50)
    fresh = [base, base.t(), base[:, 0], base[0].expand(4, 50)]
    left = [base.pin_memory(), base.cuda(), base.to("meta")]
    pinned = pinproto.pin_memory(fresh + left)
    for new, old in zip(pinned, fresh, strict=False):
        arrived(new, old, "cpu")
        assert new.is_pinned() and new.untyped_storage().nbytes() == old.nbytes
        assert new.stride() == old.cuda().stride()
    assert all(a is b for a, b in zip(pinned[4:], left, strict=True))


@pytest.mark.simulator
def test_cpu_paths_make_no_cuda_call():
    run_python(
        PRELUDE
        + """
from torchdata.nodes import IterableWrapper
batch["jagged"] = torch.nested.nested_tensor_from_jagged(torch.rand(3), torch.tensor([0, 3]))
for device in "cpu", "meta":
    pinproto.to(batch, device, non_blocking=True, dtype=torch.half, keep_sharing=True)
    pinproto.pin_memory(batch, device)
    list(pinproto.prefetch([batch], device))
    list(pinproto.nodes.PinMemory(IterableWrapper([batch]), device))
    list(pinproto.nodes.ToDevice(IterableWrapper([batch]), device))
    for workers in 0, 1:
        options = {"num_workers": workers, "pin_memory": True, "device": device}
        list(pinproto.DataLoader(Generated(3, numbered), **options))
repr(pinproto.describe(batch))
assert cudasim.counts().calls == 0, cudasim.counts()
"""
    )


@pytest.mark.simulator
@pytest.mark.parametrize("started", [False, True])
def test_workers_make_no_cuda_call(started):
    run_python(
        PRELUDE
        + f"""
if {started}:
    torch.ones(1).cuda()
def sample(index):
    before = cudasim.counts().calls
    same = all(pinproto.pin_memory(batch, device) is batch for device in (None, "cuda"))
    pinproto.to(batch, "cpu"), pinproto.describe(batch)
    return same and cudasim.counts().calls == before
assert list(pinproto.DataLoader(Generated(2, sample), batch_size=None, num_workers=1)) == [True] * 2
"""
    )


@pytest.mark.gpu
def test_a_child_forked_after_cuda_started():
    run_python(
        PRELUDE
        + """
import multiprocessing, pytest
torch.ones(1).cuda()
def child():
    assert pinproto.pin_memory(batch, "cuda") is batch
    with pytest.raises(RuntimeError, match="forked after CUDA started"):
        pinproto.to(batch, "cuda")
process = multiprocessing.get_context("fork").Process(target=child)
process.start(), process.join()
assert process.exitcode == 0
"""
    )


@pytest.mark.simulator
def test_only_the_target_gpu_gets_a_context():
    run_python(
        PRELUDE
        + """
from torchdata.nodes import IterableWrapper
pinproto.to(pinproto.to(pinproto.pin_memory(batch, "cuda:1"), "cuda:1"), "cpu")
list(pinproto.prefetch([batch] * 3, "cuda:1"))
list(pinproto.nodes.PinMemory(IterableWrapper([batch]), "cuda:1"))
for workers in 0, 1:
    list(pinproto.DataLoader(Generated(3, numbered), num_workers=workers, device="cuda:1"))
assert cudasim.counts().contexts == 0b10
"""
    )


@pytest.mark.simulator
def test_when_page_locking_fails_one_warning_and_the_same_results():
    run_python(
        PRELUDE
        + """
cudasim.limit_pinned(0)
with warnings.catch_warnings(record=True, action="always") as caught:
    for options in {"device": "cuda"}, {"pin_memory": True}:
        loader = pinproto.DataLoader(Generated(9, numbered), None, num_workers=1, **options)
        assert [is_numbered(b, i) for i, b in enumerate(loader)] == [True] * 9
    assert not pinproto.pin_memory(batch)["big"].is_pinned()
    for moved in pinproto.to(batch, "cuda"), *pinproto.prefetch([batch], "cuda"):
        assert moved["x"][0].is_cuda
        assert all(map(torch.equal, pinproto.to(moved, "cpu")["x"], batch["x"]))
assert sum("could not page-lock" in str(w.message) for w in caught) == 1
"""
    )


@pytest.mark.filterwarnings("ignore:pinproto could not page-lock")
@pytest.mark.parametrize(
    ("message", "refused"),
    [
        ("CUDA error: out of memory", True),
        ("HIP error: out of memory", True),
        ("HIP error: an illegal memory access was encountered", False),
        ("DefaultCPUAllocator: out of memory", False),
    ],
)
def test_which_errors_are_refusals_to_page_lock(message, refused):
    assert pinning.is_pinning_failure(RuntimeError(message)) == refused
    pinning.warn_pinning_failed.cache_clear()
