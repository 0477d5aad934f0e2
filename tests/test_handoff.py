"""Rule 6: batches cross in reused memory, and nothing that the user holds is overwritten."""

import ctypes
import functools
import multiprocessing
import os
import pickle
import socket
import sys
import time
import warnings

import numpy as np
import psutil
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, default_collate
from torch.utils.data._utils.collate import default_collate_fn_map
from torchdata.stateful_dataloader import StatefulDataLoader

import pinproto
from pinproto import shared_collate
from pinproto._loader.channel import Channel, Message
from pinproto._transport import leases, memory
from pinproto._transport.collating import collating_into
from pinproto._transport.leases import Sender
from pinproto._transport.reader import Parcel
from pinproto._transport.slots import ON_DEMAND
from pinproto._transport.writer import Writer

from .strategies import batches
from .support import (
    Generated,
    assert_same_batch,
    descriptors,
    eventually,
    is_numbered,
    numbered,
    our_warnings,
    run_python,
    slots,
)

MIB = 1 << 20


def identity(sample):
    return sample


@pytest.fixture(params=["our loader", "torch's loader"])
def crossing(request):
    """Makes a loader whose batch number `i` is `make(i)`."""

    def loader(length, make, **options):
        cls = pinproto.DataLoader if request.param == "our loader" else DataLoader
        options = {"collate_fn": shared_collate(identity), "prefetch_factor": 2} | options
        return cls(Generated(length, make), batch_size=None, num_workers=1, **options)

    return loader


@pytest.fixture
def cross(crossing):
    return lambda batch: next(iter(crossing(1, lambda _: batch)))


def resident_slot_bytes():
    return sum(m.rss for m in psutil.Process().memory_maps() if "memfd:pinproto" in m.path)


def worker_slot_bytes():
    maps = (m for child in psutil.Process().children() for m in child.memory_maps())
    return sum(m.rss for m in maps if "memfd:pinproto" in m.path)


@pytest.fixture(autouse=True)
def _nothing_is_left():
    before = slots()
    yield
    assert eventually(lambda: slots() <= before)


@settings(
    max_examples=15,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(sent=st.lists(batches("cpu"), min_size=1, max_size=6))
def test_any_batch_arrives_whole(sent, crossing):
    assert_same_batch(list(crossing(len(sent), sent.__getitem__)), sent)


class Opaque:
    def __init__(self, x):
        self.x = x


class Labelled(torch.Tensor):
    pass


@pytest.mark.filterwarnings("ignore:Sparse", "ignore:TypedStorage")
@pytest.mark.parametrize("size", [4, 200_000])
def test_tensors_of_every_kind(size, cross):
    x = torch.rand(size)
    labelled = x.as_subclass(Labelled)
    labelled.scores = torch.rand(2)
    jagged = torch.nested.nested_tensor_from_jagged(x, torch.tensor([0, 1, size]))
    simple = [labelled, torch.nn.Parameter(x), x.clone().requires_grad_(), x.expand(1000, size)[:3]]
    out, again, hidden, sparse, nested, meta = cross(
        [[*simple, x], x, Opaque(x), x.to_sparse(), jagged, x.to("meta")]
    )
    assert_same_batch(out, [*simple, x])
    assert [t.requires_grad for t in out] == [False, True, True, False, False]
    assert out[4] is again is hidden.x and out[3].stride() == (0, 1)
    assert not any(t.is_shared() for t in out)
    assert torch.equal(sparse.to_dense(), x) and torch.equal(nested.values(), x) and meta.is_meta


@pytest.mark.parametrize("size", [6, 600_000])
def test_numpy_arrays(size, cross):
    grid = np.arange(size, dtype=np.float32).reshape(2, -1)
    frozen = np.frombuffer(grid.tobytes(), np.uint8)
    sent = [
        grid,
        grid.T,
        grid[:, ::2],
        frozen,
        np.array(["a", None]),
        np.zeros(size, "i4,f8"),
        np.float32(1),
    ]
    sent.append(np.arange(size).astype("datetime64[s]"))
    for got, expected in zip(cross(sent), sent, strict=True):
        assert got.dtype == expected.dtype and np.array_equal(got, expected)
        assert np.isscalar(got) or got.flags.writeable


@pytest.mark.parametrize(
    "batch",
    [None, [], {}, torch.empty(0, 4), ["text"] * 2, ["text"] * 999],
    ids=lambda batch: repr(batch)[:20],
)
def test_a_batch_without_data(batch, cross):
    assert_same_batch(cross(batch), batch)


@pytest.mark.parametrize("width", [8, MIB])
def test_a_write_reaches_a_dataset_in_shared_memory(width, crossing):
    table = torch.zeros(4, width).share_memory_()
    for row in crossing(4, table.__getitem__):
        row += 1
    assert table.eq(1).all()


@pytest.mark.parametrize("size", [100, 100_000])
def test_views_of_one_storage_stay_views(size, cross):
    x = torch.arange(4.0 * size).view(4, size)
    labelled = x[1].as_subclass(Labelled)
    sent = [x[:, 1:], x[1:3, : size // 2].t(), x[1, 3:].view(torch.uint8), labelled, x[0, :0]]
    got = cross(sent)
    assert_same_batch(got, sent)
    assert [t.stride() for t in got] == [t.stride() for t in sent]
    got[0].zero_()
    assert not (got[1][1:].any() or got[2].any() or got[3][1:].any())


def storage_bytes(tensors):
    return sum({(s := t.untyped_storage()).data_ptr(): s.nbytes() for t in tensors}.values())


def test_overlapping_views_are_sent_once_and_their_base_is_not_dragged_along(cross):
    video = torch.rand(400, 4096)
    sent = [video[t : t + 64] for t in range(64)], [video[0], video[399], video[399, 5:]]
    clips, rows = cross(sent[0]), cross(sent[1])
    assert_same_batch((clips, rows), sent)
    assert (storage_bytes(clips), storage_bytes(rows)) == (127 * 16384, 2 * 16384)


def test_thin_views_of_a_large_base_stay_views_too(cross):
    table = torch.rand(2000, 2000)
    columns, column = cross([table[:, :2], table[:, 1]])
    assert torch.equal(columns, table[:, :2]) and not (columns.zero_().any() or column.any())


@pytest.mark.parametrize("size", [1000, 100_000])
def test_an_array_outlives_share_memory(size, crossing):
    kept = []
    for tensor in crossing(24, lambda index: torch.full((size,), 1.0 * index)):
        kept.append(tensor.numpy())
        tensor.share_memory_()
    assert [array.mean() for array in kept] == list(range(24))


def test_no_python_runs_when_a_batch_is_dropped(crossing):
    """An interrupt that arrived there would be discarded."""
    calls, loader = [], iter(crossing(9, numbered))
    batch = next(loader)
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    del batch
    sys.setprofile(None)
    assert not calls


def test_a_batch_of_more_large_tensors_than_descriptors(crossing):
    def make(index):
        return [torch.full((65_536,), 1.0 * index + n) for n in range(150)]

    before = descriptors()
    for index, batch in enumerate(crossing(6, make)):
        assert [int(t[-1]) for t in batch] == list(range(index, index + 150))
        assert descriptors() < before + 20


def test_past_the_most_mappings_tensors_are_copied_out(crossing, monkeypatch):
    monkeypatch.setattr(leases, "_MOST_KEPT", 10)
    kept = list(crossing(200, numbered))
    assert len(slots()) < 100 and all(map(is_numbered, kept, range(200)))


@pytest.mark.parametrize(
    "keep",
    [
        lambda b: b["large"],
        lambda b: b["large"][5:9],
        lambda b: b["large"].numpy(),
        lambda b: b["array"][::9],
    ],
    ids=["tensor", "view", "numpy of a tensor", "view of an array"],
)
def test_what_the_user_keeps_is_never_overwritten(keep, crossing):
    def make(index):
        return numbered(index) | {"array": np.full(100_000, index)}

    before, kept = descriptors(), []
    for batch in crossing(150, make):
        kept.append(keep(batch))
        assert descriptors() < before + 20
    assert all((part == index).all() for index, part in enumerate(kept))


def test_keeping_a_small_tensor_of_5_000_batches_costs_nothing(crossing):
    kept, usage = [], []
    for index, batch in enumerate(crossing(5_000, numbered)):
        kept.append(batch["small"])
        if index in (500, 4_900):
            usage.append((descriptors(), psutil.Process().memory_info().rss))
            assert len(slots()) <= 4
    del batch
    assert usage[0][0] == usage[1][0] and usage[1][1] - usage[0][1] < 16 * MIB
    assert torch.stack(kept)[:, 0].tolist() == list(range(5_000))
    assert eventually(lambda: not slots())


def test_a_tensor_that_outlives_its_worker_holds_only_its_own_pages(crossing):
    (batch,) = crossing(1, lambda _: [torch.full((MIB,), i, dtype=torch.uint8) for i in range(20)])
    assert sum(t.sum() for t in batch) == 190 * MIB
    kept = batch[7]
    del batch
    assert eventually(lambda: resident_slot_bytes() <= MIB + 8192) and kept.eq(7).all()


def test_editing_and_pickling_a_batch(crossing):
    saved = []
    for index, batch in enumerate(crossing(12, numbered)):
        assert is_numbered(batch, index)
        batch["large"].neg_(), batch["small"].neg_()
        saved.append(pickle.dumps(batch))
    assert all(is_numbered(pickle.loads(data), -index) for index, data in enumerate(saved))
    assert len(saved[0]) < 410_000


def check_when_told(inbox, batch):
    torch.set_num_threads(1)  # OpenMP hangs in a forked child
    batch = batch or inbox.get()
    inbox.get()
    assert is_numbered(batch, 0)


@pytest.mark.parametrize("route", ["inherited", "queue"])
def test_a_batch_in_another_process_outlives_ours(route, crossing):
    context = multiprocessing.get_context("fork")
    loader, inbox = iter(crossing(20, numbered)), context.SimpleQueue()
    first = next(loader)
    child = context.Process(
        target=check_when_told, args=(inbox, first if route == "inherited" else None)
    )
    child.start()
    if route == "queue":
        inbox.put(first)
    del first
    assert all(is_numbered(batch, index) for index, batch in enumerate(loader, 1))
    inbox.put("now")
    child.join()
    assert child.exitcode == 0


def test_a_child_that_drops_its_copy_does_not_free_the_slot(crossing):
    loader = iter(crossing(20, numbered))
    first = next(loader)
    if (child := os.fork()) == 0:
        del first
        os._exit(0)
    os.waitpid(child, 0)
    assert sum(1 for _ in loader) == 19 and is_numbered(first, 0)


def test_a_collate_function_may_keep_what_it_stacked():
    history = []

    def with_first(samples):
        history.append(default_collate(samples)["large"])
        return history[-1], [int(t.max()) for t in history]

    loader = pinproto.DataLoader(Generated(12, numbered), num_workers=1, collate_fn=with_first)
    assert [seen for _, seen in loader][-1] == list(range(12))


def test_torchs_table_of_collate_functions_is_left_alone():
    table = dict(default_collate_fn_map)

    def check(samples):
        return default_collate(samples), default_collate_fn_map == table

    for cls, collate in (pinproto.DataLoader, check), (DataLoader, shared_collate(check)):
        loader = cls(Generated(12, numbered), num_workers=1, collate_fn=collate)
        assert all(same and is_numbered(b, i) for i, (b, same) in enumerate(list(loader)))


def test_slots_follow_batches_that_grow_and_shrink(crossing):
    def make(index):
        return torch.full((MIB * (100 if index == 10 else 1),), index, dtype=torch.uint8)

    for index, batch in enumerate(crossing(100, make)):
        assert batch[0] == batch[-1] == index
        if index in (5, 90):  # two are being made, and one is ours
            assert worker_slot_bytes() <= 2 * 3 * MIB and resident_slot_bytes() <= 2 * 3 * MIB


def test_slots_that_a_burst_needed_are_given_back(crossing):
    loader = iter(crossing(200, numbered))
    held = [next(loader) for _ in range(6)]
    assert len(slots()) >= 6
    del held
    for _ in range(100):
        next(loader)
    assert len(slots()) <= 5


def test_slots_go_when_the_worker_ends_though_the_iterator_lives(crossing):
    loader = iter(crossing(5, numbered))
    assert sum(bool(slots()) for _ in loader) == 5
    assert eventually(lambda: not slots())


def test_torchdatas_loader_resumes():
    def loader():
        options = {"num_workers": 1, "collate_fn": shared_collate()}
        return StatefulDataLoader(Generated(9, numbered), None, **options)

    first, resumed = loader(), loader()
    assert is_numbered(next(iter(first)), 0) and slots()
    resumed.load_state_dict(first.state_dict())
    assert [int(batch["small"][0]) for batch in resumed] == list(range(1, 9))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("cls", [pinproto.DataLoader, DataLoader])
def test_a_ready_made_batch_is_not_stacked(cls, workers):
    ready = [[np.zeros(3), np.ones(3)]]
    loader = cls(ready, None, num_workers=workers, collate_fn=shared_collate())
    assert_same_batch(list(loader), list(DataLoader(ready, None)))


@pytest.mark.filterwarnings("default")
def test_called_by_another_function_it_gives_the_batch_and_says_so_once():
    def outer(samples):
        with warnings.catch_warnings(record=True) as caught:
            return shared_collate()(samples) + 1, [str(each.message) for each in caught]

    (first, said), (second, again) = DataLoader([1, 2], num_workers=1, collate_fn=outer)
    assert (first, second, again) == (2, 3, []) and "another function calls it" in said[0]


def test_the_wrapper_shows_the_functions_attributes():
    def collate(samples):
        return collate.length

    collate.length = 1
    wrapped = shared_collate(shared_collate(collate))
    wrapped.length += 1
    assert wrapped([]) == 2 and pickle.loads(pickle.dumps(shared_collate()))([1]).tolist() == [1]


def test_it_needs_no_os_memfd_create_and_no_proc(monkeypatch, crossing):
    def hide(_):
        assert not ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # PR_SET_DUMPABLE, as a change of group

    monkeypatch.delattr(os, "memfd_create", raising=False)
    (batch,) = crossing(1, numbered, worker_init_fn=hide)
    assert is_numbered(batch, 0) and not batch["large"].is_shared() and slots()


def test_where_the_system_refuses_slots_torch_carries_the_batch_and_it_says_so_once(monkeypatch):
    def refuse(capacity):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(memory, "new_file", refuse)
    loader = pinproto.DataLoader(Generated(2, numbered), num_workers=1)
    with pytest.warns(UserWarning, match="refuses memfd_create") as caught:
        got = [*loader, *loader]
    assert len(our_warnings(caught)) == 1 and all(map(is_numbered, got, [0, 1, 0, 1]))
    assert got[0]["large"].is_shared() and loader.stats().fast_path is False


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lambda: 0, "local object"),
        (lambda: torch.ones(1, requires_grad=True) * 2, "non-leaf"),
    ],
)
def test_what_cannot_be_pickled_is_an_error_not_a_hang(make, message, crossing):
    loader = iter(crossing(2, lambda index: numbered(1) if index else make()))
    with pytest.raises(Exception, match=message):
        next(loader)
    assert is_numbered(next(loader), 1) and not list(loader)


def test_256_descriptors_and_1000_tensors_a_batch():
    run_python(
        """
        import resource, torch, pinproto
        from tests.support import Generated
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        dataset = Generated(20_000, lambda i: torch.full((4,), i))
        kept = list(pinproto.DataLoader(dataset, 1000, num_workers=2, collate_fn=list))
        assert [int(t[0]) for batch in kept for t in batch] == list(range(20_000))
        """,
        cuda=False,
    )


def test_dev_shm_is_not_used():
    def mapped_from_dev_shm():
        processes = psutil.Process(), *psutil.Process().children()
        return sum(m.size for p in processes for m in p.memory_maps() if "/dev/shm" in m.path)

    before, dataset = mapped_from_dev_shm(), Generated(12, lambda _: torch.ones(4 * MIB))
    for batch in pinproto.DataLoader(dataset, 2, num_workers=1):
        assert batch.nbytes == 32 * MIB and not batch.is_shared()
        assert mapped_from_dev_shm() < 2 * before + MIB


@pytest.mark.parametrize("cause", ["a limit on files", "more than there is"])
def test_running_out_of_memory_says_how_much_was_needed(cause):
    def limit(_):
        import resource

        if cause == "a limit on files":
            resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB))

    size = 4 * MIB if cause == "a limit on files" else 1 << 42
    dataset = Generated(2, lambda i: torch.ones(1, dtype=torch.uint8).expand(1 if i else size))
    loader = iter(pinproto.DataLoader(dataset, num_workers=1, worker_init_fn=limit))
    with pytest.raises(MemoryError, match=f"needs {size // MIB:,}.0 MiB"):
        next(loader)
    assert next(loader).tolist() == [[1]]


def test_a_slow_consumer_does_not_make_slots_pile_up(crossing):
    for index, batch in enumerate(crossing(15, numbered)):
        time.sleep(0.01)
        assert is_numbered(batch, index) and len(slots()) <= 4


@pytest.mark.parametrize(
    "collate_fn",
    [
        default_collate,
        pinproto.collate,
        functools.partial(pinproto.collate, fields={"x": pinproto.fields.Pad()}),
    ],
)
def test_a_large_result_is_made_in_its_slot(collate_fn):
    writer = Writer(ON_DEMAND)
    writer.start()
    batch = collating_into(writer, collate_fn)([{"x": torch.ones(99_000)}] * 2)
    channels = [Channel(end) for end in socket.socketpair()]
    channels[0].send(writer.write(batch, Message))
    while not channels[1].frames:
        channels[1].read()
    received = Parcel(Sender(), channels[1].take()).open()
    channels[0].close(), channels[1].close()
    batch["x"].neg_()
    assert received["x"].shape == (2, 99_000) and received["x"].eq(-1).all()


def test_an_idle_worker_gives_back_what_a_burst_needed():
    dataset = Generated(40, lambda _: torch.ones(MIB, dtype=torch.uint8))
    loader = pinproto.DataLoader(dataset, num_workers=1, persistent_workers=True)
    list(loader)
    assert eventually(lambda: worker_slot_bytes() < 6 * MIB)
    assert all(batch.all() for batch in loader)
