"""Each classic transfer bug must show under the simulator, and its fix must not."""

import ctypes
import os

import pytest
import torch
from torch.utils.data import DataLoader

from . import cudasim

pytestmark = pytest.mark.simulator


def fresh():
    return torch.rand(1000).pin_memory()


def read_before_copy_ends(fixed):
    cudasim.set_schedule("lazy")
    side, source = torch.cuda.Stream(), fresh()
    with torch.cuda.stream(side):
        moved = source.to("cuda", non_blocking=True) * 1
    if fixed:
        torch.cuda.current_stream().wait_stream(side)
    return torch.equal(moved.cpu(), source)


def staging_buffer_reused(fixed):
    cudasim.set_schedule("lazy")
    staging = fresh()
    expected = staging.clone()
    moved = staging.to("cuda", non_blocking=True)
    if fixed:
        torch.cuda.current_stream().synchronize()
    staging.zero_()
    return torch.equal(moved.cpu(), expected)


def download_read_early(fixed):
    cudasim.set_schedule("lazy")
    source = fresh()
    back = source.cuda().to("cpu", non_blocking=True)
    if fixed:
        torch.cuda.synchronize()
    return torch.equal(back, source)


def record_stream_missing(fixed):
    cudasim.set_schedule("side-first")
    side, sources, seen = torch.cuda.Stream(), [fresh(), fresh()], []
    for source in sources:
        with torch.cuda.stream(side):
            moved = source.to("cuda", non_blocking=True)
        torch.cuda.current_stream().wait_stream(side)
        if fixed:
            moved.record_stream(torch.cuda.current_stream())
        seen.append(moved.clone())  # a contiguous clone is a queued read
        del moved
    return all(torch.equal(a.cpu(), b) for a, b in zip(seen, sources, strict=True))


@pytest.mark.parametrize(
    "race",
    [read_before_copy_ends, staging_buffer_reused, download_read_early, record_stream_missing],
)
def test_a_race_shows_and_its_fix_does_not(race):
    assert not race(fixed=False)
    assert race(fixed=True)


def test_pinning_fails_after_fork():
    torch.ones(1).cuda()
    if (child := os.fork()) == 0:
        try:
            torch.empty(1 << 27, pin_memory=True)
        except RuntimeError:
            os._exit(0)
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_counts():
    sources = [torch.rand(8) for _ in range(5)]
    with cudasim.counting() as used:
        moved = [t.to("cuda:1") for t in sources]
    assert (used.h2d, used.h2d_pageable, used.h2d_bytes, used.host_waits) == (5, 5, 160, 5), used
    with cudasim.counting() as used:
        copies = [torch.empty_like(t) for t in moved]
        torch._foreach_copy_(copies, moved)
    assert (used.kernels, used.d2d) == (1, 0), used
    assert all(torch.equal(a.cpu(), b) for a, b in zip(copies, sources, strict=True))


def test_layouts():
    x = torch.rand(2, 3, 4, 5)
    for t in (x[:, ::2], x.permute(3, 1, 0, 2), x[:1].expand(3, 3, 4, 5), x[:0], x.cfloat().conj()):
        assert torch.equal(t.cuda().cpu(), t)
        assert torch.equal(t.cuda().contiguous().to("cuda:1").cpu(), t)
    assert torch.equal(x.to("cuda", torch.half).cpu(), x.half())
    assert torch.equal(x.to_sparse().cuda().cpu().to_dense(), x)
    jagged = torch.nested.nested_tensor([x[0, 0], x[1, 0, :2]], layout=torch.jagged)
    assert torch.equal((jagged.cuda() * 2).cpu().values(), jagged.values() * 2)


def test_training():
    data = [(torch.rand(4), torch.rand(1)) for _ in range(8)]
    losses = {}
    for device in ("cpu", "cuda"):
        torch.manual_seed(0)
        model = torch.nn.Sequential(
            torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1)
        ).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for x, y in DataLoader(data, batch_size=2, num_workers=1, pin_memory=True):
            assert x.is_pinned()
            optimizer.zero_grad()
            loss = torch.nn.functional.mse_loss(
                model(x.to(device, non_blocking=True)), y.to(device)
            )
            loss.backward()
            optimizer.step()
        losses[device] = loss.item()
    assert abs(losses["cpu"] - losses["cuda"]) < 1e-6, losses


def test_pinned_limit():
    cudasim.limit_pinned(0)
    with pytest.raises(RuntimeError, match="out of memory"):
        torch.empty(1 << 28, pin_memory=True)


def test_arranged_failures_stay_as_the_last_error():
    runtime, memory = torch.cuda.cudart(), torch.empty(4096)
    last_error = ctypes.CDLL(None).cudaGetLastError
    cudasim.fail_next("cudaHostRegister", 900, times=2)
    cudasim.fail_next("cudaHostUnregister", 1)
    with cudasim.counting() as used:
        codes = [int(runtime.cudaHostRegister(memory.data_ptr(), 4096, 0)) for _ in range(3)]
    assert (codes, used.registrations, last_error(), last_error()) == ([900, 900, 0], 1, 900, 0)
    codes = [int(runtime.cudaHostUnregister(memory.data_ptr())) for _ in range(2)]
    assert (codes, last_error()) == ([1, 0], 1)


def test_a_pageable_upload_may_wait_for_a_busy_stream():
    pinned = fresh()
    torch.cuda.synchronize()
    with cudasim.counting() as used:
        for source in torch.ones(1), pinned, torch.ones(1):
            source.cuda(non_blocking=True)
    assert (used.possible_waits, used.host_waits) == (1, 0)
