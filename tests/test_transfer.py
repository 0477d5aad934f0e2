"""Rules 1 and 5: a moved tensor is what `Tensor.to` gives, for fewer copies and waits."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_flatten

import pinproto
from pinproto._transfer import limits

from . import cudasim
from .strategies import batches
from .support import GPU, arrived, run_python, same_bytes

SECOND_GPU = pytest.param("cuda:0", "cuda:1", marks=pytest.mark.simulator)


def many(count=300, device="cpu"):
    dtypes = torch.float, torch.int64, torch.bool
    return [(torch.rand(1 + i % 7, 3) * 9).to(device, dtypes[i % 3]) for i in range(count)]


def download_into_data(tensor):
    """A download that leaves no mark on its target."""
    target = torch.zeros(tensor.shape, dtype=tensor.dtype).pin_memory()
    target.data.copy_(tensor, non_blocking=True)
    return target


def all_arrived(moved, sources, device="cuda"):
    for pair in zip(moved, sources, strict=True):
        arrived(*pair, device)


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("cpu", "cpu"),
        ("cpu", "meta"),
        pytest.param("cpu", "cuda", marks=pytest.mark.gpu),
        pytest.param("cuda", "cpu", marks=pytest.mark.gpu),
        SECOND_GPU,
    ],
)
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(data=st.data(), dtype=st.sampled_from([None, None, torch.half]), non_blocking=st.booleans())
def test_any_batch_equals_tensor_to(source, target, data, dtype, non_blocking):
    batch = data.draw(batches(source))
    leaves, structure = tree_flatten(batch)
    moved, moved_structure = tree_flatten(
        pinproto.to(batch, target, dtype=dtype, non_blocking=non_blocking)
    )
    assert moved_structure == structure
    for new, old in zip(moved, leaves, strict=True):
        if not isinstance(old, torch.Tensor):
            assert new is old
            continue
        expected = old.to(target, dtype if old.is_floating_point() else None)
        assert (new is old) == (expected is old)
        assert (new.device, new.dtype, new.shape) == (
            expected.device,
            expected.dtype,
            expected.shape,
        )
        assert new.stride() == expected.stride() and new.is_conj() == expected.is_conj()
        assert new.untyped_storage().nbytes() == expected.untyped_storage().nbytes()
        assert new.is_meta or (same_bytes(new, expected) and not new.is_pinned())


@pytest.mark.simulator
@pytest.mark.parametrize("non_blocking", [False, True])
@pytest.mark.parametrize(
    "prepare", [list, pinproto.pin_memory, lambda ts: [t.t().pin_memory() for t in ts]]
)
def test_an_upload_is_one_copy_per_dtype(non_blocking, prepare):
    batch = prepare(many())
    torch.cuda.synchronize()
    with cudasim.counting() as used:
        moved = pinproto.to(batch, "cuda", non_blocking=non_blocking)
    assert (used.h2d, used.h2d_pageable, used.d2d) == (3, 0, 0)
    assert used.kernels <= 6 and used.host_waits == (not non_blocking)
    all_arrived(moved, batch)


@pytest.mark.simulator
def test_a_download_is_one_copy_per_dtype():
    batch = many(device="cuda")
    with cudasim.counting() as used:
        moved = pinproto.to(batch, "cpu", non_blocking=True)
    assert (used.d2h, used.host_waits) == (3, 1)
    all_arrived(moved, batch, "cpu")


@pytest.mark.simulator
def test_between_gpus_is_one_copy_per_dtype():
    batch = many(device="cuda:0")
    with cudasim.counting() as used:
        moved = pinproto.to(batch, "cuda:1")
    assert (used.d2d, used.h2d, used.d2h) == (3, 0, 0) and {t.get_device() for t in moved} == {1}


@pytest.mark.simulator
@pytest.mark.parametrize("sizes", [[5, 9], [1 << 20, 5, 0], [1 << 20] * 3 + [5] * 20])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_blocking_move_waits_once(sizes, requires_grad):
    batch = [torch.rand(size, requires_grad=requires_grad) for size in sizes]
    for device in "cuda", "cpu":
        with cudasim.counting() as used:
            moved = pinproto.to(batch, device)
        assert used.host_waits == 1
        all_arrived(moved, batch, device)
        assert all(t.requires_grad == requires_grad and not t.is_pinned() for t in moved)
        batch = moved


@pytest.mark.simulator
@pytest.mark.parametrize(("source", "target"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_lone_tensor_costs_what_tensor_to_does(source, target):
    tensor, costs = torch.ones(5).to(source), []
    for move in torch.Tensor.to, pinproto.to:
        with cudasim.counting() as used:
            move(tensor, target)
        costs.append((used.h2d, used.d2h, used.host_waits))
    assert costs[0] == costs[1]


@pytest.mark.simulator
@pytest.mark.parametrize(("non_blocking", "copies", "waits"), [(True, 30, 0), (False, 3, 2)])
def test_pinned_sources_behind_a_busy_stream(non_blocking, copies, waits):
    batch = pinproto.pin_memory(many(30))
    for _ in range(5):
        batch[0].cuda(non_blocking=True)
    with cudasim.counting() as used:
        pinproto.to(batch, "cuda", non_blocking=non_blocking)
    assert (used.h2d, used.host_waits) == (copies, waits)


@pytest.mark.simulator
def test_a_batch_that_is_there_costs_nothing():
    batch = many(30, "cuda")
    with cudasim.counting() as used:
        moved = pinproto.to(batch, "cuda")
    assert all(a is b for a, b in zip(moved, batch, strict=True))
    assert used.host_waits == used.kernels == used.d2d == 0


@pytest.mark.simulator
def test_staging_is_bounded_however_large_the_batch():
    output = run_python(
        """
        import torch, pinproto
        from tests import cudasim
        batch = [torch.full((15_000,), i, dtype=torch.int32) for i in range(3000)]  # 180 MB
        batch += [torch.ones(10_000_000)] * 2
        moved = pinproto.to(batch, "cuda", non_blocking=True)
        print(cudasim.counts().pinned_bytes, cudasim.counts().host_waits)
        back = pinproto.to(moved, "cpu")
        assert all(map(torch.equal, back, batch))
        print(cudasim.counts().pinned_bytes)
        """
    )
    up, waits, down = map(int, output.stdout.split())
    assert waits == 0 and 0 < up <= 2 * limits.STAGING_BYTES and down <= 2 * limits.STAGING_BYTES


@pytest.mark.gpu
def test_a_pageable_source_may_be_edited_at_once(lagging_stream):
    batch = [*many(30), torch.rand(1 << 18)]
    expected = [t.clone() for t in batch]
    lagging_stream()
    moved = [pinproto.to(batch, "cuda", non_blocking=True)]
    for tensor in batch:
        tensor.zero_()
    moved.append(pinproto.to(batch, "cuda", non_blocking=True))
    all_arrived(moved[0], expected)
    all_arrived(moved[1], batch)


@pytest.mark.gpu
def test_a_pinned_source_may_be_edited_after_a_blocking_move(lagging_stream):
    batch = [torch.ones(1 << 18).pin_memory(), torch.ones(0)]
    lagging_stream()
    moved = pinproto.to(batch, "cuda")
    batch[0].zero_()
    assert moved[0].cpu().all()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "offload",
    [
        lambda t: t.to("cpu", non_blocking=True),
        lambda t: torch.zeros(t.shape, dtype=t.dtype).pin_memory().copy_(t, non_blocking=True),
        download_into_data,
    ],
)
@pytest.mark.parametrize("non_blocking", [False, True])
def test_a_source_that_is_still_downloading_is_not_read_early(
    offload, non_blocking, lagging_stream
):
    batch = many(30, "cuda")
    lagging_stream()
    all_arrived(pinproto.to([offload(t) for t in batch], "cuda", non_blocking=non_blocking), batch)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "mode",
    [
        torch.inference_mode,
        torch.no_grad,
        lambda: torch.device("cuda"),
        lambda: torch.device("meta"),
        lambda: torch.autocast("cpu"),
        lambda: torch.cuda.stream(torch.cuda.Stream()),
    ],
)
def test_under_global_modes(mode):
    batch = [*many(30), *[torch.rand(2, 2).half()] * 3]
    with mode():
        moved = pinproto.to(pinproto.pin_memory(batch), "cuda")
        back = pinproto.to(moved, "cpu")
        assert {t.is_inference() for t in moved + back} == {torch.is_inference_mode_enabled()}
    all_arrived(moved, batch)
    all_arrived(back, batch, "cpu")


@pytest.mark.gpu
def test_results_count_their_edits_and_can_train():
    first, second, *_ = pinproto.to([torch.rand(3) for _ in range(20)], "cuda")
    before = first._version, second._version
    first.add_(1)
    assert (first._version, second._version) == (before[0] + 1, before[1])
    second.requires_grad_().sum().backward()
    assert second.grad is not None and second._base is None


@pytest.mark.gpu
def test_transforms_see_each_tensor():
    def total(x):
        return sum(pinproto.to([x * i for i in range(10)], "cuda"))

    x = torch.ones(2, 3)
    arrived(torch.vmap(total)(x), x * 45)
    with torch.autograd.forward_ad.dual_level():
        dual = total(torch.autograd.forward_ad.make_dual(x, x))
        arrived(torch.autograd.forward_ad.unpack_dual(dual).tangent, x * 45)


@pytest.mark.simulator
def test_bare_cuda_is_each_threads_own_device():
    def work(index):
        batch = many(40)
        with torch.cuda.device(index % 2):
            moved = pinproto.to(batch, "cuda", non_blocking=True)
        all_arrived(moved, batch)
        return {t.get_device() for t in moved}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(8))) == [{0}, {1}] * 4


@pytest.mark.simulator
def test_a_batch_spread_over_devices():
    batch = many(20) + many(20, "cuda:0") + many(20, "cuda:1")
    for device in "cpu", "cuda:0":
        moved = pinproto.to(batch, device)
        assert {t.device for t in moved} == {torch.device(device)}
        assert all(map(same_bytes, moved, batch))


@pytest.mark.parametrize("device", ["meta", GPU])
def test_keep_sharing(device):
    base, wide, tied = torch.rand(4, 6), torch.rand(100, 100), torch.nn.Parameter(torch.rand(2))
    line = torch.rand(10_000)
    batch = {
        "tied": [tied, tied],
        "columns": base.split(2, dim=1),
        "thin": [wide[:, 0], wide[:, 1]],
        "apart": [line[50:60], line[55:70], line[9000:9010]],
    }
    moved = pinproto.to(batch, device, keep_sharing=True)

    def storages(key):
        return [t.untyped_storage().nbytes() // 4 for t in moved[key]]

    assert moved["tied"][0] is moved["tied"][1] and moved["tied"][0].requires_grad
    assert (storages("columns"), storages("thin"), storages("apart")) == (
        [24] * 3,
        [100] * 2,
        [20, 20, 10],
    )
    for key in batch:
        all_arrived(moved[key], batch[key], device)
    assert (
        pinproto.to(batch, "cpu", keep_sharing=True, dtype=torch.float)["columns"][1]
        is batch["columns"][1]
    )


@pytest.mark.simulator
def test_shared_views_cost_one_copy_and_see_each_others_edits():
    tokens = torch.arange(100_000)
    with cudasim.counting() as used:
        x, y = pinproto.to([tokens[:-1], tokens[1:]], "cuda", keep_sharing=True)
    assert (used.h2d, used.h2d_bytes) == (1, tokens.nbytes)
    y[0] = -1
    assert x[1].item() == -1


@pytest.mark.gpu
def test_keep_sharing_keeps_gradients():
    base = torch.ones(6, requires_grad=True)
    left, right = pinproto.to(base.split(3), "cuda", keep_sharing=True)
    (left + 2 * right).sum().backward()
    assert base.grad.tolist() == [1, 1, 1, 2, 2, 2]


@pytest.mark.gpu
@pytest.mark.parametrize("recorded", [True, False])
def test_record_stream_protects_every_tensor(recorded):
    class Hiding:
        pass

    def addresses():
        with torch.cuda.stream(side):
            hiding = Hiding()
            hiding.x = torch.ones(999).cuda()
            batch = {"a": [torch.ones(999).cuda(), torch.ones(1)], "hidden": hiding}
        found = {batch["a"][0].data_ptr(), hiding.x.data_ptr()}
        torch.cuda._sleep(10**8)  # keeps a real GPU's stream busy, as the copy does the simulator's
        busy.cuda(non_blocking=True)
        if recorded:
            pinproto.record_stream(batch, torch.cuda.current_stream())
        return found

    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    side, busy = torch.cuda.Stream(), torch.ones(1).pin_memory()
    first = addresses()
    with torch.cuda.stream(side):
        reused = torch.empty(999, device="cuda").data_ptr() in first
    assert reused != recorded
