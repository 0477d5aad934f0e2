"""Rule 5 on side streams, for `prefetch`, `nodes.ToDevice` and the loader alike."""

import itertools
import threading
import time
import weakref

import pytest
import torch
from torchdata.nodes import IterableWrapper
from torchdata.stateful_dataloader import StatefulDataLoader

import pinproto
from pinproto import prefetch

from . import cudasim
from .support import GPU, Generated, eventually, is_numbered, numbered, our_threads, run_python

INTERFACES = {
    "prefetch": lambda dataset: prefetch((dataset.make(i) for i in range(len(dataset))), "cuda"),
    "node": lambda dataset: pinproto.nodes.ToDevice(
        IterableWrapper(map(dataset.make, range(len(dataset)))), "cuda"
    ),
    "loader": lambda dataset: pinproto.DataLoader(dataset, None, num_workers=1, device="cuda"),
    "loader without workers": lambda dataset: pinproto.DataLoader(dataset, None, device="cuda"),
}


class OwnTo:
    def __init__(self, x):
        self.x = x

    def to(self, device, non_blocking=False):
        moved = type(self)(self.x.to(device, non_blocking=non_blocking))
        moved.stream = torch.cuda.current_stream()
        return moved


class Recordable(OwnTo):
    def record_stream(self, stream):
        self.x.record_stream(stream)


class Joined(OwnTo):
    pass


pinproto.register(Joined, split=vars, join=lambda obj, parts: Joined(parts["x"].clone()))


@pytest.mark.gpu
@pytest.mark.parametrize("interface", INTERFACES.values(), ids=INTERFACES)
@pytest.mark.parametrize("slow", ["producer", "consumer"])
@pytest.mark.parametrize("kind", [None, OwnTo, Recordable, Joined])
def test_no_race(interface, slow, kind, lagging_stream):
    def make(index):
        time.sleep(0.003 * (slow == "producer"))
        tensors = [*numbered(index).values(), *[torch.full((5,), index)] * 9]
        return {"tensors": tensors, "object": kind and kind(tensors[0] + 0)}

    reads = []
    for batch in interface(Generated(12, make)):
        time.sleep(0.003 * (slow == "consumer"))
        lagging_stream()
        reads.append([t.clone() for t in batch["tensors"] + ([batch["object"].x] if kind else [])])
    assert len(reads) == 12
    assert all(t.is_cuda and t.cpu().eq(index).all() for index, ts in enumerate(reads) for t in ts)


@pytest.mark.gpu
def test_only_an_object_that_can_record_is_moved_on_the_side_stream():
    x = torch.ones(2)
    ((late, early),) = prefetch([[OwnTo(x), Recordable(x)]], "cuda")
    assert late.stream == torch.cuda.current_stream() != early.stream


@pytest.mark.gpu
def test_a_batch_is_safe_on_the_stream_that_takes_it(lagging_stream):
    batches = iter(prefetch(map(numbered, range(6)), "cuda", depth=2))
    for index in range(6):
        with torch.cuda.stream(torch.cuda.Stream()):
            assert is_numbered(next(batches), index)


@pytest.mark.gpu
@pytest.mark.parametrize("pinned", [False, True])
def test_a_source_may_refill_its_buffer(pinned, lagging_stream):
    buffer = torch.zeros(100_000).pin_memory() if pinned else torch.zeros(100_000)
    batches = list(prefetch((buffer.fill_(index) for index in range(6)), "cuda"))
    assert [batch.cpu().unique().tolist() for batch in batches] == [[i] for i in range(6)]


@pytest.mark.gpu
def test_a_source_may_work_on_the_gpu(lagging_stream):
    streams = []

    def source():
        for index in range(6):
            streams.append(torch.cuda.current_stream())
            lagging_stream()
            yield torch.full((9,), float(index)).pin_memory().cuda(non_blocking=True)

    with torch.cuda.stream(own := torch.cuda.Stream()):
        seen = [batch.cpu()[0].item() for batch in prefetch(source(), "cuda", dtype=torch.half)]
    assert seen == list(range(6)) and set(streams) == {own}


@pytest.mark.simulator
@pytest.mark.parametrize("interface", INTERFACES.values(), ids=INTERFACES)
def test_every_upload_is_pinned_and_the_consumer_never_waits(interface):
    waits = cudasim.thread_waits()
    with cudasim.counting() as used:
        batches = list(interface(Generated(9, numbered)))
    assert (used.h2d, used.h2d_pageable, cudasim.thread_waits()) == (18, 0, waits) and len(
        batches
    ) == 9


class Source:
    def __init__(self, length):
        self.length, self.fetched, self.passes = length, 0, 0

    def __len__(self):
        return self.length

    def __iter__(self):
        self.passes += 1
        for index in range(self.length):
            self.fetched += 1
            yield {"x": torch.tensor([index + 0.0]), "id": torch.tensor(index)}


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_length_repetition_dtype_and_skip(device):
    batches = prefetch(source := Source(3), device, dtype=torch.half, skip="id")
    assert source.passes == 0 and len(batches) == 3
    for _ in range(2):
        got = [(b["x"].item(), b["x"].device.type, b["x"].dtype, b["id"].is_cpu) for b in batches]
        assert got == [(i, device, torch.half, True) for i in range(3)]
    with pytest.raises(TypeError, match="no len"):
        len(prefetch(iter([]), device))


@pytest.mark.gpu
@pytest.mark.parametrize("depth", [1, 3])
def test_it_holds_depth_batches_and_lets_go_of_those_delivered(depth):
    batches = iter(prefetch(source := Source(99), "cuda", depth=depth))
    first = weakref.ref(next(batches)["x"])
    assert eventually(lambda: source.fetched == 1 + depth)
    time.sleep(0.05)
    assert source.fetched == 1 + depth and first() is None


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_a_break_loses_nothing_of_a_one_pass_source(device):
    batches = prefetch(iter(range(9)), device)
    assert [*itertools.islice(batches, 2), *batches] == list(range(9))


def slow(index):
    time.sleep(0.02)
    return index


@pytest.mark.gpu
@pytest.mark.parametrize("depth", [None, 2])
def test_a_new_pass_over_persistent_workers_starts_clean(depth):
    loader = torch.utils.data.DataLoader(Generated(6, slow), num_workers=1, persistent_workers=True)
    batches, abandoned = prefetch(loader, "cuda", depth=depth), []
    for _ in range(3):
        abandoned.append(iter(batches))
        assert next(abandoned[-1]).item() == 0
    assert [batch.item() for batch in prefetch(loader, "cuda", depth=depth)] == list(range(6))


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_errors_arrive_in_order_as_they_were_raised(device):
    def source():
        yield from (torch.ones(1), {"bad": torch.empty(1, device="meta")}, torch.ones(1))
        raise error

    error, batches = KeyError("source"), iter(prefetch(source(), device))
    next(batches)
    with pytest.raises(NotImplementedError) as caught:
        next(batches)
    assert caught.value.__notes__ == ['at batch["bad"]']
    next(batches)
    with pytest.raises(KeyError) as caught:
        next(batches)
    assert caught.value is error and list(batches) == []


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["close", "drop"])
def test_it_stops_and_closes_the_source(how):
    closed = threading.Event()

    class Endless:
        def __iter__(self):
            try:
                yield from map(numbered, itertools.count())
            finally:
                closed.set()

    prefetcher = prefetch(Endless(), "cuda", depth=2)
    batches = iter(prefetcher)
    next(batches)
    if how == "close":
        prefetcher.close()
        assert list(batches) == []
    else:
        del batches
    assert closed.wait(20) and eventually(lambda: not our_threads())


@pytest.mark.gpu
def test_a_stuck_source_holds_up_neither_close_nor_exit():
    done = run_python("""
        import threading, torch, pinproto
        def stuck():
            yield torch.ones(1)
            threading.Event().wait()
        closed = pinproto.prefetch(stuck(), "cuda")
        left_open = iter(pinproto.prefetch(stuck(), "cuda"))
        next(iter(closed)), next(left_open)
        closed.close()
        print("closed")
    """)
    assert done.stdout == "closed\n"


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("delivered", [0, 3, 9])
@pytest.mark.parametrize("depth", [None, 2])
def test_saved_state_is_that_of_the_last_batch_delivered(device, delivered, depth):
    first, second = (prefetch(StatefulDataLoader(range(8)), device, depth=depth) for _ in range(2))
    assert len(list(itertools.islice(first, delivered))) == min(delivered, 8)
    second.load_state_dict(first.state_dict())
    assert [batch.item() for batch in second] == list(range(delivered % 9, 8))
    assert not hasattr(prefetch([], device), "state_dict")
