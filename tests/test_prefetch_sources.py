"""`prefetch` delivers what the plain loop would, whatever kind of source it is given."""

import array
import itertools
import random
import threading
import time
import weakref
from contextvars import ContextVar
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils import data
from torchdata.nodes import IterableWrapper

import pinproto
from pinproto import prefetch
from pinproto._pipeline.draws import note_draw
from pinproto._pipeline.sources import Kind, kind_of

from .support import eventually, our_threads

pytestmark = pytest.mark.gpu


def take(batches, count=3):
    """The first batches, with time after each for a thread to read ahead."""
    return [(time.sleep(0.003), int(batch))[1] for batch in itertools.islice(batches, count)]


def numbers():
    return (torch.tensor(n) for n in itertools.count())


class GoesOn:
    def __init__(self):
        self.numbers = numbers()

    def __iter__(self):
        return (n for n in self.numbers)


class Stream(GoesOn, data.IterableDataset):
    pass


class Popping(GoesOn):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return next(self.numbers)


class EndlessSampler(data.Sampler):
    def __init__(self):
        self.indexes = itertools.cycle(range(50))

    def __iter__(self):
        return self.indexes


class Rewinds:
    def __iter__(self):
        self.numbers = numbers()
        return self

    def __next__(self):
        return next(self.numbers)


class Cycling(data.DataLoader):
    def __iter__(self):
        if not hasattr(self, "going"):
            self.going = super().__iter__()
        return self.going


SOURCES = {
    "list": lambda: list(torch.arange(20)),
    "generator": numbers,
    "map": lambda: map(torch.tensor, itertools.count()),
    "goes on": GoesOn,
    "rewinds in __iter__": Rewinds,
    "node": lambda: IterableWrapper(torch.arange(20)),
    "loader": lambda: data.DataLoader(range(20), shuffle=True),
    "loader with workers": lambda: data.DataLoader(range(20), shuffle=True, num_workers=1),
    "loader's iterator": lambda: iter(data.DataLoader(range(20))),
    "workers' iterator": lambda: iter(data.DataLoader(range(20), num_workers=1)),
    "loader of a dataset with state": lambda: data.DataLoader(Popping()),
    "loader with a generator": lambda: data.DataLoader(
        range(4), shuffle=True, generator=torch.Generator().manual_seed(0)
    ),
    "loader of a stream": lambda: data.DataLoader(Stream()),
    "loader with an endless sampler": lambda: data.DataLoader(range(50), sampler=EndlessSampler()),
    "loader subclass": lambda: Cycling(range(20)),
    "our loader": lambda: pinproto.DataLoader(range(20), shuffle=True),
    "our loader of a stream": lambda: pinproto.DataLoader(Stream()),
}


@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
@pytest.mark.parametrize("one_prefetcher", [False, True])
def test_loops_with_breaks_equal_the_plain_ones(make, one_prefetcher):
    counts = 3, 1, 0, 3, 2
    torch.manual_seed(0)
    source = make()
    expected = [take(source, count) for count in counts]
    torch.manual_seed(0)
    source = make()
    shared = prefetch(source, "cuda")
    loops = (shared if one_prefetcher else prefetch(source, "cuda") for _ in counts)
    assert list(map(take, loops, counts)) == expected


def test_which_sources_are_read_ahead():
    kinds = {name: kind_of(make()) for name, make in SOURCES.items() if "our" not in name}
    assert [name for name in kinds if kinds[name] in (Kind.RESTARTS, Kind.ITERATOR)] == [
        "list",
        "generator",
        "loader with workers",
        "workers' iterator",
    ]


def test_a_source_speaks_only_for_its_own_iter():
    class Declares(GoesOn):
        __iter__ = GoesOn.__iter__

        def _may_read_ahead(self):
            return True

    class Overrides(Declares):
        __iter__ = GoesOn.__iter__

    assert (kind_of(Declares()), kind_of(Overrides())) == (Kind.RESTARTS, Kind.UNKNOWN)


def test_an_iterator_is_read_ahead_by_default():
    read = []
    batches = iter(prefetch((read.append(n) or n for n in numbers()), "cuda"))
    next(batches)
    assert eventually(lambda: len(read) == 3)


def test_an_iterator_that_is_rewound_between_loops():
    node = IterableWrapper(torch.arange(9))
    loader = data.DataLoader(range(9), num_workers=1, persistent_workers=True)
    for _ in range(2):
        node.reset()
        assert take(prefetch(node, "cuda")) == take(prefetch(iter(loader), "cuda")) == [0, 1, 2]


def test_an_iterator_may_be_rewound_by_a_method_of_any_name():
    class Tape(GoesOn):
        start_over = GoesOn.__init__

        def __iter__(self):
            return self

        def __next__(self):
            return next(self.numbers)

    batches = prefetch(tape := Tape(), "cuda")
    for _ in range(2):
        tape.start_over()
        assert take(batches) == [0, 1, 2]


@pytest.mark.parametrize(
    "wrap", [partial(map, abs), itertools.chain, partial(filter, torch.is_tensor)]
)
def test_a_new_wrapper_over_one_stream_loses_nothing(wrap):
    stream = numbers()
    assert [n for _ in range(2) for n in take(prefetch(wrap(stream), "cuda"))] == list(range(6))


@pytest.mark.parametrize("wrap", [lambda queue: queue, iter])
def test_a_list_may_grow_during_the_loop(wrap):
    queue = [torch.tensor(0)]
    for batch in prefetch(wrap(queue), "cuda"):
        time.sleep(0.003)
        queue += [batch.cpu() + 1] * (len(queue) < 5)
    assert queue == list(range(5))


def test_a_source_sees_the_loops_context_variables_and_default_device():
    stage = ContextVar("stage", default="unset")
    stage.set("training")
    source = ((stage.get(), torch.ones(1).device.type) for _ in range(2))
    torch.set_default_device("meta")
    try:
        assert list(prefetch(source, "cuda")) == [("training", "meta")] * 2
    finally:
        torch.set_default_device(None)


def test_with_a_depth_of_zero_a_source_sees_what_the_loop_did():
    scores = [0]
    for batch in prefetch((torch.tensor(scores[-1]) for _ in range(5)), "cuda", depth=0):
        time.sleep(0.003)
        scores.append(int(batch) + 1)
    assert scores == list(range(6))


class Note:
    pass


@pytest.mark.parametrize("first", [0, 4])
@pytest.mark.parametrize("kind", ["object", "memoryview", "array", "object array"])
def test_a_source_may_refill_what_cannot_be_opened(kind, first):
    note, buffer = Note(), array.array("b", [0])
    shared, read = {
        "object": (note, lambda value: value.number),
        "memoryview": (memoryview(buffer), lambda value: value[0]),
        "array": (buffer, lambda value: value[0]),
        "object array": (np.array([note]), lambda value: value[0].number),
    }[kind]

    def source():
        for n in range(8):
            note.number = buffer[0] = n
            yield torch.tensor(n), shared if n >= first else None

    seen = [
        (time.sleep(0.003), v is None or read(v) == int(n))[1]
        for n, v in prefetch(source(), "cuda")
    ]
    assert seen == [True] * 8


def test_a_stateful_iterator_with_a_depth_keeps_its_place():
    class Counter:
        n = 0

        def __iter__(self):
            return self

        def __next__(self):
            self.n += 1
            return torch.tensor(self.n - 1)

        def state_dict(self):
            return self.n

        def load_state_dict(self, n):
            self.n = n

    batches = prefetch(Counter(), "cuda", depth=3)
    assert (take(batches), take(batches, 0), batches.state_dict()) == ([0, 1, 2], [], 3)
    assert (take(batches), batches.state_dict()) == ([3, 4, 5], 6)
    batches.load_state_dict(1)
    assert take(batches) == [1, 2, 3]


@pytest.mark.parametrize("count", [1, 12])
@pytest.mark.parametrize("options", [{"device": "cpu"}, {"device": "cuda", "skip": "kept"}])
def test_unread_batches_follow_the_next_prefetchs_arguments(count, options):
    source = (
        {"x": [torch.tensor([2049.0 + n]) for _ in range(count)], "kept": torch.tensor(n)}
        for n in itertools.count()
    )
    first = iter(prefetch(source, "cuda", dtype=torch.bfloat16))
    next(first)
    time.sleep(0.05)
    del first
    for n, batch in zip(range(1, 5), prefetch(source, **options), strict=False):
        assert {(x.item(), x.device.type) for x in batch["x"]} == {(2049 + n, options["device"])}
        assert batch["kept"].is_cpu and batch["kept"] == n


@pytest.mark.parametrize("wrap", [lambda source: source, lambda source: map(abs, source)])
def test_an_abandoned_iterator_is_let_go(wrap):
    source = numbers()
    alive = weakref.ref(source)
    take(prefetch(wrap(source), "cuda", depth=2))
    del source
    assert eventually(lambda: alive() is None and not our_threads())


@pytest.mark.parametrize("make", [numbers, SOURCES["map"]])
def test_many_short_loops_under_load_lose_nothing(make):
    source, seen, rng = make(), [], random.Random(0)
    held = iter(prefetch(source, "cuda"))
    for _ in range(150):
        batches = rng.choice([held, prefetch(source, "cuda", depth=rng.choice([None, 1, 4]))])
        seen += map(int, itertools.islice(batches, rng.randrange(4)))
    assert seen == list(range(len(seen)))


@pytest.mark.parametrize(
    "draw",
    [random.random, np.random.rand, lambda: torch.rand(()).item()],
    ids=["py", "np", "torch"],
)
def test_a_seeded_run_draws_what_the_plain_loop_does(draw):
    def run(wrap):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        source = (torch.tensor(draw()) for _ in range(8))
        return [(time.sleep(0.003), batch.item(), draw())[1:] for batch in wrap(source)]

    assert run(lambda source: prefetch(source, "cuda")) == run(iter)


def test_a_generator_that_shuffles_each_epoch_draws_what_the_plain_loop_does():
    def cycle(loader):
        while True:
            yield from loader

    def run(wrap):
        torch.manual_seed(0)
        source = cycle(data.DataLoader(range(6), shuffle=True))
        loops = (itertools.islice(wrap(source), count) for count in (3, 20))
        return [(time.sleep(0.002), int(n), torch.rand(()))[1:] for loop in loops for n in loop]

    assert run(lambda source: prefetch(source, "cuda")) == run(iter)


def test_a_source_that_borrows_the_generators_is_not_read_ahead():
    read = []
    source = (note_draw() or read.append(n) or n for n in numbers())
    batches = iter(prefetch(source, "cuda"))
    assert take(batches, 5) == read


def test_it_shows_and_sets_its_sources_attributes():
    sampler = data.DistributedSampler(range(6), 1, 0)
    loader = data.DataLoader(range(6), 2, sampler=sampler)
    loader.set_epoch = sampler.set_epoch
    batches = prefetch(loader, "cuda")
    batches.set_epoch(3)
    batches.collate_fn = len
    assert batches.sampler is sampler and batches.dataset is loader.dataset and sampler.epoch == 3
    assert list(batches) == [2, 2, 2] and not hasattr(batches, "missing")


def test_accelerate_sees_the_epoch_end_on_time():
    accelerator = pytest.importorskip("accelerate").Accelerator()
    loader = accelerator.prepare_data_loader(data.DataLoader(range(8), 2), device_placement=False)
    state = accelerator.gradient_state
    ends = [(time.sleep(0.01), state.end_of_dataloader)[1] for _ in prefetch(loader, "cuda")]
    assert ends == [False, False, False, True]


def test_closing_from_another_thread_ends_the_loop_and_loses_nothing():
    gate = threading.Event()
    source = (n if n == 0 or gate.wait() else None for n in numbers())
    batches = prefetch(source, "cuda")
    threading.Timer(0.05, batches.close).start()
    assert take(batches, 9) == [0]
    gate.set()
    assert take(batches) == [1, 2, 3]


def test_only_pinning_is_held_to_one_thread():
    def later_threads_count():
        counts = []
        thread = threading.Thread(target=lambda: counts.append(torch.get_num_threads()))
        thread.start(), thread.join()
        return counts[0]

    before, threads = later_threads_count(), torch.get_num_threads()
    source = IterableWrapper(torch.get_num_threads() for _ in range(2))
    node = pinproto.nodes.PinMemory(
        source, pin_memory_map=lambda n, _: (n, torch.get_num_threads())
    )
    assert list(node) == [(threads, 1)] * 2 and later_threads_count() == before
