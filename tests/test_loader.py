"""`pinproto.DataLoader` yields what torch's does, wherever it is asked to."""

import copy
import dataclasses
import gc
import inspect
import multiprocessing
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
import time
import types
import weakref

import numpy as np
import psutil
import pytest
import torch
from torch.utils import data

import pinproto

from . import cudasim
from .support import (
    GPU,
    Generated,
    assert_same_batch,
    descriptors,
    eventually,
    is_numbered,
    numbered,
    our_threads,
    python,
    run_python,
    slots,
)


def noisy(index):
    return {"x": torch.rand(40_000), "id": index, "name": f"n{index}", "a": np.full(2, index)}


class Stream(data.IterableDataset):
    def __iter__(self):
        worker = data.get_worker_info()
        return map(noisy, range(7 if worker is None else 3 + 4 * worker.id))


class Episodes:
    """A sampler that draws from the global generator as it goes."""

    def __iter__(self):
        return (torch.randperm(11)[:2].tolist() for _ in range(9))

    def __len__(self):
        return 9


def keep_apart(samples):
    return [(sample["x"], {"id": torch.tensor(sample["id"])}) for sample in samples]


MAP = Generated(11, noisy)
CONFIGURATIONS = {
    "shuffled": (MAP, {"batch_size": 4, "shuffle": True, "num_workers": 2}),
    "no workers": (MAP, {"batch_size": 4, "shuffle": True, "drop_last": True}),
    "no batching": (MAP, {"batch_size": None, "num_workers": 1}),
    "persistent": (
        MAP,
        {"batch_size": 2, "shuffle": True, "num_workers": 2, "persistent_workers": True},
    ),
    "own collate": (
        MAP,
        {"batch_size": 8, "num_workers": 1, "collate_fn": keep_apart, "prefetch_factor": 1},
    ),
    "iterable": (Stream(), {"batch_size": 2, "num_workers": 2}),
    "iterable, no workers": (Stream(), {"batch_size": None}),
}


def two_epochs(loader):
    torch.manual_seed(0)
    # The draw stands for dropout: a loader must not change its place among the dataset's draws.
    return [(batch, torch.rand(1).item()) for _ in range(2) for batch in loader]


@pytest.mark.parametrize("device", [None, "cpu", "meta", GPU])
@pytest.mark.parametrize(("dataset", "options"), CONFIGURATIONS.values(), ids=CONFIGURATIONS)
def test_the_same_batches_as_torch(dataset, options, device):
    ours = pinproto.DataLoader(dataset, device=device, pin_memory=device == "cpu", **options)
    assert_same_batch(
        two_epochs(ours), two_epochs(data.DataLoader(dataset, **options)), device or "cpu"
    )


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"device": "cuda"}, marks=pytest.mark.gpu), {"pin_memory": True}]
)
def test_a_sampler_that_draws_as_it_goes(options):
    ours = pinproto.DataLoader(MAP, batch_sampler=Episodes(), num_workers=2, **options)
    stock = data.DataLoader(MAP, batch_sampler=Episodes(), num_workers=2)
    assert_same_batch(two_epochs(ours), two_epochs(stock), options.get("device", "cpu"))


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_start_methods(method):
    options = {"batch_size": 4, "num_workers": 1, "persistent_workers": True}
    ours = pinproto.DataLoader(MAP, multiprocessing_context=method, **options)
    assert_same_batch(two_epochs(ours), two_epochs(data.DataLoader(MAP, **options)))
    assert slots()


def test_it_takes_every_argument_of_torchs():
    ours, stock = (
        inspect.signature(c).parameters.values() for c in (pinproto.DataLoader, data.DataLoader)
    )
    positional = [
        [(p.name, p.default) for p in ps if p.kind is p.POSITIONAL_OR_KEYWORD]
        for ps in (ours, stock)
    ]
    assert positional[0] == positional[1]
    assert all(p.annotation is not p.empty and p.kind is not p.VAR_KEYWORD for p in ours)
    loader = pinproto.DataLoader(
        MAP, **{p.name: p.default for p in stock if p.kind is p.KEYWORD_ONLY}
    )
    assert isinstance(loader, data.DataLoader) and len(loader) == len(iter(loader)) == 11


@pytest.mark.parametrize("device", [None, GPU])
@pytest.mark.parametrize("seed", [None, 0])
def test_out_of_order_a_late_batch_is_overtaken(device, seed):
    go = multiprocessing.Event()
    dataset = Generated(12, lambda index: (index or go.wait()) and numbered(index))
    order = []
    for batch in pinproto.DataLoader(
        dataset,
        None,
        num_workers=2,
        in_order=False,
        device=device,
        seed=seed,
        timeout=60,
        prefetch_factor=None if seed is None else 2,
    ):
        order.append(int(batch["small"][0]))
        assert is_numbered(batch, order[-1])
        if len(order) == 8:
            go.set()
    assert order.index(0) >= 8 and sorted(order) == list(range(12))


@pytest.mark.parametrize("device", [None, GPU])
def test_a_used_loader_can_be_copied_and_edited(device):
    loader = pinproto.DataLoader(MAP, 4, num_workers=1, device=device, pin_memory=True)
    next(iter(loader))
    for twin in copy.deepcopy(loader), pickle.loads(pickle.dumps(loader)):
        assert twin.pin_memory and len(list(twin)) == 3
    loader.collate_fn = len
    assert list(loader) == [4, 4, 3]


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("device", [None, "cuda"])
def test_it_pins_through_the_map(workers, device):
    calls = []

    def pin(batch, target):
        calls.append((target, threading.current_thread() is threading.main_thread()))
        return pinproto.pin_memory(batch, target) | {"mapped": True}

    loader = pinproto.DataLoader(
        Generated(3, numbered),
        None,
        num_workers=workers,
        pin_memory=True,
        pin_memory_map=pin,
        device=device,
    )
    for index, batch in enumerate(loader):
        assert batch["mapped"] and is_numbered(batch, index)
        assert batch["large"].is_cuda if device else batch["large"].is_pinned()
    assert calls == [(torch.device("cuda:0"), not workers)] * 3


@pytest.mark.gpu
def test_a_pinned_batch_is_safe_to_upload_and_drop(lagging_stream):
    moved = []
    for batch in pinproto.DataLoader(Generated(12, numbered), None, num_workers=1, pin_memory=True):
        lagging_stream()
        moved.append({key: tensor.cuda(non_blocking=True) for key, tensor in batch.items()})
    assert all(map(is_numbered, moved, range(12)))


def test_without_a_gpu_nothing_warns():
    run_python(
        """
        import warnings, pinproto
        warnings.simplefilter("error")
        for options in {}, {"device": "cpu"}:
            assert len(list(pinproto.DataLoader([1, 2], pin_memory=True, **options))) == 2
        """,
        cuda=False,
    )


def mixed(index):
    small = [
        torch.full((2, 3), index, dtype=dtype).t()
        for dtype in (torch.float, torch.int64, torch.uint16) * 20
    ]
    gaps = torch.full((500, 300), index)[:, :200]
    return numbered(index) | {
        "many": small,
        "gaps": gaps,
        "empty": torch.empty(0),
        "row": small[0][:1].expand(4, 2),
    }


@pytest.mark.simulator
@pytest.mark.parametrize("dtype", [None, torch.half])
def test_uploads_come_straight_from_the_slot_and_the_consumer_never_waits(dtype):
    loader = iter(
        pinproto.DataLoader(Generated(40, mixed), None, num_workers=1, device="cuda", dtype=dtype)
    )
    waits = cudasim.thread_waits()
    with cudasim.counting() as used:
        batches = [next(loader) for _ in range(30)]
    assert cudasim.thread_waits() == waits
    assert used.h2d_pageable == 0 and 3 * 30 <= used.h2d <= 3 * 31  # the small ones share one
    for index, batch in enumerate(batches):
        expected = pinproto.to(mixed(index), "cuda", dtype=dtype)
        assert_same_batch(batch, expected, "cuda")
        for pair in (batch["many"][0], expected["many"][0]), (batch["row"], expected["row"]):
            assert len({(t.stride(), t.untyped_storage().nbytes()) for t in pair}) == 1


@pytest.mark.simulator
def test_no_staging_buffer_is_needed_between_slot_and_gpu():
    run_python("""
        import torch, pinproto
        from tests import cudasim
        from tests.support import Generated, eventually, numbered
        dataset = Generated(20, lambda i: [numbered(i) for _ in range(9)])
        assert len(list(pinproto.DataLoader(dataset, None, num_workers=1, device="cuda"))) == 20
        assert cudasim.counts().pinned_allocs
        # Torch would still be caching any buffer that it had pinned.
        assert eventually(lambda: not cudasim.counts().pinned_bytes)
    """)


class Labelled(torch.Tensor):
    pass


class OwnTo:
    def __init__(self, x):
        self.x = x.view(-1)

    def __reduce__(self):
        return OwnTo, (self.x,)

    def to(self, device, non_blocking=False):
        return OwnTo(self.x.to(device, non_blocking=non_blocking))


@pytest.mark.gpu
@pytest.mark.parametrize("with_object", [False, True])
def test_what_stays_on_the_host_does_not_stay_in_the_slot(with_object, lagging_stream):
    def make(index):
        batch = numbered(index)
        stay = [batch["small"], batch["large"].as_subclass(Labelled), np.full(99_000, index)]
        return batch | {"stay": stay, "own": OwnTo(batch["large"]) if with_object else None}

    options = {
        "batch_size": None,
        "collate_fn": dict,
        "num_workers": 1,
        "device": "cuda",
        "skip": "stay",
    }
    kept = []
    for batch in pinproto.DataLoader(Generated(20, make), **options):
        lagging_stream()
        kept.append(batch)
    assert with_object or eventually(lambda: not slots())  # with one, slots are lent as for the CPU
    for index, batch in enumerate(kept):
        assert is_numbered(batch, index) and all((part == index).all() for part in batch["stay"])
        assert not any(t.is_cuda or t.is_pinned() for t in batch["stay"][:2])
        assert not with_object or batch["own"].x.cpu().eq(index).all()


@pytest.mark.parametrize("device", [None, GPU])
@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_arrives_in_order_and_the_epoch_can_go_on(device, workers):
    loader = iter(
        pinproto.DataLoader(
            Generated(6, lambda i: i + 0 // (i - 3)), num_workers=workers, device=device
        )
    )
    assert [next(loader).item() for _ in range(3)] == [0, 1, 2]
    with pytest.raises(ZeroDivisionError):
        next(loader)
    assert [batch.item() for batch in loader] == [4, 5]


@pytest.mark.parametrize("device", [None, GPU])
@pytest.mark.parametrize("persistent", [False, True])
def test_early_breaks_leak_nothing(device, persistent):
    def usage():
        process = psutil.Process()
        gpu = torch.cuda.memory_reserved() if device else 0
        return descriptors(), process.num_threads(), gpu, process.memory_info().rss >> 25

    def epochs(count):
        for epoch in range(count):
            for index, batch in enumerate(loader):
                assert is_numbered(batch, index)
                if index == epoch % 3:
                    break

    loader = pinproto.DataLoader(
        Generated(30, numbered), None, num_workers=1, device=device, persistent_workers=persistent
    )
    epochs(10)
    before = usage()
    epochs(200 if persistent else 60)
    slack = 0, 0, 2 << 20, 1
    assert eventually(
        lambda: all(a <= b + s for a, b, s in zip(usage(), before, slack, strict=True))
    )
    assert len(slots()) <= 16
    loader = None
    assert eventually(lambda: not slots() and not our_threads())


ENDINGS = {
    "exit mid-epoch": ("raise SystemExit(3)", 3, ""),
    "killed worker": (
        "os.kill(int(batch['pid']), signal.SIGKILL); list(batches)",
        1,
        "DataLoader worker",
    ),
    "ctrl-c": ("os.killpg(0, signal.SIGINT); list(batches)", -signal.SIGINT, "KeyboardInterrupt"),
    "killed main process": ("os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL, ""),
}


@pytest.mark.parametrize("device", [None, GPU])
@pytest.mark.parametrize(("ending", "status", "message"), ENDINGS.values(), ids=ENDINGS)
def test_however_it_ends_nothing_is_left_behind(device, ending, status, message, tmp_path):
    code = f"""
        import os, signal, pinproto
        from tests.support import Generated, numbered
        signal.signal(signal.SIGINT, signal.default_int_handler)
        dataset = Generated(10**6, lambda i: numbered(i) | {{"pid": os.getpid()}})
        batches = iter(pinproto.DataLoader(dataset, None, num_workers=2, device={device!r}))
        batch, _ = next(batches), next(batches)  # both workers are up, and watch their parent
        print(open("/proc/self/maps").read(), flush=True)
        {ending}
    """
    options = python(code, env={"TMPDIR": str(tmp_path)})
    # The pipe closes only when the workers have ended too.
    done = subprocess.run(**options, capture_output=True, start_new_session=True, timeout=90)
    assert done.returncode == status and message in done.stderr
    # Only its own files are looked at, since other programs use /dev/shm too.
    shared = [line for line in done.stdout.splitlines() if "/dev/shm" in line or "memfd" in line]
    assert shared and all(line.endswith("(deleted)") for line in shared)
    assert not list(tmp_path.glob("pymp*"))


BACKGROUND = [
    pytest.param(options, marks=pytest.mark.gpu)
    for options in ({"device": "cuda"}, {"pin_memory": True})
]


@pytest.mark.parametrize("options", BACKGROUND)
def test_a_batch_is_not_held_back_for_the_next_one(options):
    requests = multiprocessing.get_context("fork").Queue()

    class Replies(data.IterableDataset):
        def __iter__(self):
            return iter(requests.get, None)

    requests.put(0)
    for batch in pinproto.DataLoader(Replies(), num_workers=1, timeout=20, **options):
        requests.put(batch.item() + 1 if batch.item() < 3 else None)
    assert batch.item() == 3


@pytest.mark.simulator
@pytest.mark.parametrize("in_order", [True, False])
def test_the_next_batch_is_uploaded_early_and_no_more(in_order):
    go = multiprocessing.get_context("fork").Event()
    dataset = Generated(99, lambda index: go.wait() and index)
    loader = pinproto.DataLoader(dataset, num_workers=2, device="cuda", in_order=in_order)
    batches, start = iter(loader), cudasim.counts().h2d
    go.set()
    for delivered in range(1, 6):
        next(batches)
        assert eventually(lambda: cudasim.counts().h2d - start >= delivered + 1)  # noqa: B023
    time.sleep(0.1)
    assert cudasim.counts().h2d - start == 6


@pytest.mark.parametrize("device", [None, GPU])
@pytest.mark.parametrize("how", ["break", "close"])
def test_workers_stop_without_the_collector(device, how):
    before = set(multiprocessing.active_children())
    batches = iter(
        pinproto.DataLoader(Generated(9, lambda i: 1 // (1 - i)), num_workers=1, device=device)
    )
    next(batches)
    if how == "close":
        batches.close()
    else:
        del batches
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.gpu
def test_a_worker_survives_collecting_while_a_batch_is_garbage_in_its_parent():
    run_python("""
        import gc, pinproto
        from tests.support import Generated
        gc.disable()
        loader = pinproto.DataLoader(Generated(2, lambda _: gc.collect()), num_workers=1, device=0)
        for _ in range(2):
            cycle = list(loader)
            cycle.append(cycle)
            del cycle
    """)


@pytest.mark.gpu
@pytest.mark.skipif(
    (3, 12) <= sys.version_info < (3, 12, 3), reason="it cannot start a thread then"
)
def test_training_in_a_thread_that_outlives_the_main_one():
    done = run_python("""
        import threading, pinproto
        batches = iter(pinproto.DataLoader(range(9), num_workers=1, device="cuda"))
        def train():
            threading.main_thread().join()
            print(len(list(batches)))
        threading.Thread(target=train).start()
    """)
    assert done.stdout == "9\n"


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"pin_memory": True}, {"device": "cuda"}])
def test_epochs_are_whole_after_a_peek(options):
    dataset = [torch.ones(8)] * 16
    loader = pinproto.DataLoader(dataset, num_workers=4, persistent_workers=True, **options)
    for _ in range(50):
        batches = iter(loader)
        next(batches)
        batches = iter(loader)
        assert sum(1 for _ in batches) == 16


class Counting(data.Dataset):
    """Notes each time that it is pickled, and holds things that only a new process may be given."""

    pickled = 0

    def __init__(self, context):
        self.seen, self.queue = torch.zeros(8).share_memory_(), context.SimpleQueue()
        self.started = context.Barrier(2)
        self.ballast = bytes(1 << 20)  # more than a pipe holds

    def __getstate__(self):
        Counting.pickled += 1
        return vars(self)

    def __setstate__(self, state):
        vars(self).update(state)
        self.started.wait(60)  # so the second worker must start before the first is ready

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.seen[index] += 1
        self.queue.put(index)
        return index


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_start_together_from_one_pickle(method):
    Counting.pickled, dataset = 0, Counting(multiprocessing.get_context(method))
    loader = pinproto.DataLoader(dataset, 4, num_workers=2, multiprocessing_context=method)
    assert torch.cat(list(loader)).tolist() == sorted(dataset.queue.get() for _ in range(8))
    assert Counting.pickled == 1 and dataset.seen.eq(1).all()


class Batched(data.Dataset):
    def __len__(self):
        return 9

    def __getitems__(self, indices):
        return [(index, len(indices), torch.rand(())) for index in indices]


def describe_worker(_):
    info = data.get_worker_info()
    return info.id, info.num_workers, info.seed, len(info.dataset), os.environ["FROM_INIT"]


def pipe():
    return data.datapipes.iter.IterableWrapper(range(20)).shuffle().sharding_filter()


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (Batched, {"batch_size": 4}),
        (lambda: data.Subset(Batched(), [8, 1, 3]), {"batch_size": 2}),
        (lambda: data.Subset(MAP, [8, 1, 3]), {"batch_size": 2}),
        (pipe, {"batch_size": 3, "shuffle": True}),
        (lambda: data.datapipes.map.SequenceWrapper(range(9)), {"batch_size": 2}),
        (
            lambda: Generated(4, describe_worker),
            {"worker_init_fn": lambda worker: os.environ.update(FROM_INIT=str(worker))},
        ),
        (lambda: torch.arange(20), {"batch_size": None, "sampler": torch.arange(6).split(2)}),
        (lambda: range(300_000), {"batch_size": 100_000}),  # tasks that a socket cannot hold
    ],
    ids=["getitems", "its subset", "subset", "pipe", "map pipe", "info", "tensor indices", "huge"],
)
def test_every_kind_of_dataset_is_read_as_torch_reads_it(make, options, persistent):
    options = options | {"num_workers": 2, "persistent_workers": persistent}
    ours, stock = pinproto.DataLoader(make(), **options), data.DataLoader(make(), **options)
    assert_same_batch(two_epochs(ours), two_epochs(stock))


def test_a_subclass_that_keeps_an_endless_iterator():
    class Repeating:
        def __init__(self, sampler):
            self.sampler = sampler

        def __iter__(self):
            while True:
                yield from self.sampler

    class Endless(pinproto.DataLoader):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            object.__setattr__(self, "batch_sampler", Repeating(self.batch_sampler))
            self.iterator = super().__iter__()

        def __iter__(self):
            return (next(self.iterator) for _ in self.batch_sampler.sampler)

    loader = Endless(range(5), 2, num_workers=2)
    assert [torch.cat(list(loader)).tolist() for _ in range(3)] == [[0, 1, 2, 3, 4]] * 3
    for worker in loader.iterator._workers:
        worker.terminate()
        worker.join()
    assert len(loader.iterator._workers) == 2
    with pytest.raises(RuntimeError, match="SIGTERM"):
        [list(loader) for _ in range(99)]


def test_a_subclass_is_not_copied_and_an_iterator_keeps_its_length():
    ended = []

    class Closing(pinproto.DataLoader):
        def __del__(self):
            ended.append(True)

    batches = iter(loader := Closing(range(6), 2, num_workers=1))
    assert len(list(batches)) == len(batches) == len(loader) == 3 and not ended


def test_collate_fn_passes_for_the_users_own():
    class Collate:
        """Pads."""

        _length = 1

        def __call__(self, samples):
            return self._length

    loader = pinproto.DataLoader([0], num_workers=1, collate_fn=(own := Collate()))
    loader.collate_fn._length = 5
    assert isinstance(loader.collate_fn, Collate) and loader.collate_fn.__doc__ == "Pads."
    assert loader.collate_fn == own and list(loader) == [5] == [own._length]


@pytest.mark.simulator
def test_pinning_gives_no_other_gpu_a_context():
    run_python("""
        import torch, pinproto
        from tests import cudasim
        torch.ones(1, device="cuda:1")
        for workers in 0, 1:
            for x in pinproto.DataLoader([1, 2, 3], num_workers=workers, pin_memory=True):
                assert x.is_pinned() and x.to("cuda:1", non_blocking=True).is_cuda
        assert cudasim.counts().contexts == 2
    """)


@pytest.mark.gpu
def test_it_pins_beside_a_cycle_that_holds_no_tensor():
    cycle = types.SimpleNamespace()
    cycle.parent = cycle
    (batch,) = pinproto.DataLoader([{"x": torch.ones(2), "tree": cycle}], None, pin_memory=True)
    assert batch["x"].is_pinned()


def test_a_workers_garbage_is_collected():
    class Cyclic:
        def __init__(self):
            self.me = self

    class Cycles(data.IterableDataset):
        def __iter__(self):
            for _ in range(3):
                alive = weakref.ref(cyclic := Cyclic())
                yield 0
                del cyclic
                gc.collect()
                yield int(alive() is not None)

    assert list(pinproto.DataLoader(Cycles(), None, num_workers=1)) == [0] * 6


def page_faults_for_a_buffer(_):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    [torch.ones(1 << 20) for _ in range(8)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before


@pytest.mark.parametrize("has_own_setting", [False, True])
def test_a_worker_reuses_its_memory_unless_the_user_tuned_the_allocator(has_own_setting):
    code = """
        import pinproto
        from tests.test_loader import Generated, page_faults_for_a_buffer
        dataset = Generated(9, page_faults_for_a_buffer)
        print(list(pinproto.DataLoader(dataset, None, num_workers=1))[-1])
    """
    env = {"MALLOC_MMAP_THRESHOLD_": "65536"} if has_own_setting else {}
    assert (int(run_python(code, cuda=False, env=env).stdout) > 4000) == has_own_setting


@dataclasses.dataclass
class Utterance:
    wave: torch.Tensor
    speaker: torch.Tensor
    text: str


@pytest.mark.parametrize("device", [None, GPU])
@pytest.mark.parametrize("workers", [0, 1])
def test_the_default_collate_takes_the_loaders_fields(workers, device):
    rows = [Utterance(torch.rand(30_000 + n), torch.tensor(n), str(n)) for n in range(8)]
    fields = {"wave": pinproto.fields.Pad(-1), "speaker": pinproto.fields.Host()}
    loader = pinproto.DataLoader(rows, 4, num_workers=workers, fields=fields, device=device)
    for batch, start in zip(loader, (0, 4), strict=True):
        assert batch.wave.device.type == (device or "cpu") and batch.speaker.is_cpu
        expected = pinproto.collate(rows[start : start + 4], fields)
        assert_same_batch(pinproto.to(batch, "cpu"), expected)


def test_waking_the_background_thread_never_blocks():
    batches = iter(pinproto.DataLoader(range(4), num_workers=1))
    for _ in range(5000):  # as when a deep window drains, and neither thread has to wait
        batches._runner._pool.wake()
    assert len(list(batches)) == 4


def test_batches_of_long_strings_are_made_ahead():
    made = multiprocessing.Value("i", 0)
    dataset = Generated(9, lambda index: setattr(made, "value", index) or bytes(1 << 20))
    batches = iter(pinproto.DataLoader(dataset, num_workers=1, prefetch_factor=6))
    assert eventually(lambda: made.value == 5) and len(list(batches)) == 9


def test_what_torch_carries_does_not_pile_up_behind_a_slow_sample():
    started = multiprocessing.Value("i", 0)

    def make(index):
        started.value = max(started.value, index)
        time.sleep(0.5 * (index == 0))
        return torch.tensor(started.value).share_memory_()

    assert next(iter(pinproto.DataLoader(Generated(99, make), None, num_workers=2))) < 4


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"pin_memory": True}, {"device": "cuda"}])
def test_a_pass_under_inference_mode_does_not_mark_later_ones(options):
    dataset = Generated(4, numbered)
    loader = pinproto.DataLoader(dataset, num_workers=1, persistent_workers=True, **options)
    with torch.inference_mode():
        next(iter(loader))
    assert not any(tensor.is_inference() for batch in loader for tensor in batch.values())


@pytest.mark.parametrize("device", [None, GPU])
@pytest.mark.parametrize("seed", [None, 0])
def test_a_loader_that_the_collector_frees_leaves_nothing(device, seed):
    dataset, before = Generated(9, numbered), (slots(), set(our_threads()))
    dataset.loader = pinproto.DataLoader(
        dataset, num_workers=1, persistent_workers=True, device=device, seed=seed
    )
    (worker,) = iter(dataset.loader)._workers
    assert len(list(dataset.loader)) == 9
    del dataset
    assert eventually(lambda: slots() <= before[0] and set(our_threads()) <= before[1])
    assert not worker.is_alive()
