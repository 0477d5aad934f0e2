"""With `seed`, an epoch depends on the seed and the epoch alone, and dead workers are replaced."""

import ast
import itertools
import multiprocessing
import os
import random
import signal
import sys
import time
import types
import warnings

import numpy as np
import pytest
import torch
from torch.utils import data

import pinproto

from .seeded import ORDERS, Noisy, NoisyStream, draws, noisy_collate
from .support import GPU, Generated, eventually, is_numbered, numbered, our_warnings, run

LEVEL = multiprocessing.RawArray("i", 1)
settings = types.ModuleType("settings")
settings.level = LEVEL


def loader(order="shuffled", seed=7, dataset=None, **options):
    options = ORDERS[order]() | options
    return pinproto.DataLoader(dataset or Noisy(20), seed=seed, collate_fn=noisy_collate, **options)


def epochs(loader, count=3):
    return [[(batch, draws())[0] for batch in loader] for _ in range(count)]


@pytest.mark.parametrize("order", ORDERS)
def test_the_workers_do_not_matter(order):
    expected = epochs(loader(order))
    assert expected[0] != expected[1] != epochs(loader(order, seed=8))[1]
    assert epochs(loader(order, num_workers=1)) == expected
    assert epochs(loader(order, num_workers=3, persistent_workers=True)) == expected
    later = loader(order)
    later.set_epoch(1)
    assert epochs(later, 2) == expected[1:]


@pytest.mark.parametrize(("method", "workers"), [("fork", 16), ("spawn", 1), ("forkserver", 1)])
def test_nor_does_the_start_method(method, workers):
    options = {"num_workers": workers, "persistent_workers": True}
    assert epochs(loader(multiprocessing_context=method, **options)) == epochs(loader())


def test_no_two_samples_and_no_two_generators_draw_alike():
    def uniform(_):
        return int(torch.randint(1 << 24, ())), int(np.random.randint(1 << 32)) % (1 << 24)

    made = pinproto.DataLoader(Generated(300, uniform), None, seed=0)
    numbers = [number for _ in range(2) for pair in made for number in pair]
    assert len(set(numbers)) == 1200


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("order", ["shuffled", "own batch sampler"])
def test_the_callers_generators_are_left_as_they_were(order, workers):
    def own_draws(steps):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        return [draws() for _ in itertools.islice(steps, 5)]

    assert own_draws(loader(order, num_workers=workers)) == own_draws(range(5))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_is_the_same_for_the_same_number_of_workers(workers):
    options = {"order": "sequential", "dataset": NoisyStream(), "num_workers": workers}
    expected = epochs(loader(**options))
    assert epochs(loader(**options, persistent_workers=bool(workers))) == expected
    assert expected[0] != expected[1]


@pytest.mark.parametrize("on", ["loader", "sampler"])
@pytest.mark.parametrize("order", ["distributed", "own sampler"])
def test_a_late_set_epoch_gives_that_epoch(order, on):
    expected = epochs(loader(order), 6)
    made = loader(order, num_workers=2, persistent_workers=True)
    for epoch in 0, 1, 4, 2, 3, 5:
        (made if on == "loader" else made.sampler).set_epoch(epoch)
        assert list(made) == expected[epoch]


def test_a_sampler_that_changed_since_the_early_start_is_followed():
    indices, reference = list(range(12)), list(range(12))
    made = loader("sequential", sampler=indices, num_workers=2, persistent_workers=True)
    expected = loader("sequential", sampler=reference)
    for change in list.reverse, list.pop, lambda order: order.insert(4, 0), list.clear, len:
        assert list(made) == list(expected)
        change(indices), change(reference)


class Logged(Noisy):
    """Tells of each read through a pipe."""

    def __init__(self, length):
        super().__init__(length)
        self.pipe = os.pipe()
        os.set_blocking(self.pipe[0], False)
        self.reads = 0

    def __getitem__(self, index):
        os.write(self.pipe[1], b".")
        return index

    def count(self):
        try:
            self.reads += len(os.read(self.pipe[0], 1 << 16))
        except BlockingIOError:
            return self.reads
        return self.reads


def test_the_next_epoch_starts_before_it_is_asked_for_and_is_not_made_twice():
    dataset = Logged(4)
    made = pinproto.DataLoader(
        dataset, shuffle=True, seed=0, num_workers=2, persistent_workers=True
    )
    for epoch in 1, 2, 3:
        assert len(list(made)) == 4 and eventually(lambda: dataset.count() > 4 * epoch)  # noqa: B023
        assert dataset.count() <= 4 * (epoch + 1)


@pytest.mark.parametrize("kind", ["tensor", "its array", "value", "raw value", "memmap"])
def test_a_dataset_that_the_user_can_change_in_the_workers_is_not_started_early(kind, tmp_path):
    class Curriculum(Noisy):
        def __getitem__(self, index):
            return int(self.level[0])

    dataset = Curriculum(4)
    shared = {
        "tensor": torch.zeros(1).share_memory_(),
        "its array": torch.zeros(1).share_memory_().numpy(),
        "value": multiprocessing.Array("i", 1),
        "raw value": multiprocessing.RawArray("i", 1),
        "memmap": np.memmap(tmp_path / "level", mode="w+", shape=1),
    }
    dataset.level = shared[kind]
    made = pinproto.DataLoader(dataset, None, seed=0, num_workers=2, persistent_workers=True)
    for level in range(5):
        shared[kind][0] = level
        assert list(made) == [level] * 4
        time.sleep(0.02)  # in which an early start would read


class FromGlobal(Noisy):
    def __getitem__(self, index):
        return LEVEL[0]


class FromBase(FromGlobal):
    def __getitem__(self, index):
        return super().__getitem__(index)


class FromClass(Noisy):
    level = LEVEL

    def __getitem__(self, index):
        return self.level[0]


class FromHelper(Noisy):
    @property
    def level(self):
        return self.read()

    def read(self):
        return max(LEVEL[0] for _ in range(2))

    def __getitem__(self, index):
        return self.level


class FromModule(Noisy):
    def __getitem__(self, index):
        return settings.level[0]


class FromInit(Noisy):
    def __getitem__(self, index):
        return self.level[0]


def attach_level(_):
    data.get_worker_info().dataset.level = LEVEL


@pytest.mark.parametrize("cls", [FromGlobal, FromBase, FromClass, FromHelper, FromModule, FromInit])
def test_shared_memory_is_found_however_the_dataset_comes_by_it(cls):
    options = {"worker_init_fn": attach_level if cls is FromInit else None, "seed": 0}
    made = pinproto.DataLoader(cls(4), None, num_workers=1, persistent_workers=True, **options)
    for LEVEL[0] in range(3):
        assert list(made) == [LEVEL[0]] * 4
        time.sleep(0.02)


def test_an_event_that_is_set_between_epochs_shows_in_the_next():
    event = multiprocessing.Event()
    dataset = Generated(4, lambda _: event.is_set())
    made = pinproto.DataLoader(dataset, None, seed=0, num_workers=1, persistent_workers=True)
    assert not any(made)
    time.sleep(0.05)
    event.set()
    assert all(made)


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize(("factor", "ahead"), [(None, 40), (2, 4)])
def test_the_window_deepens_behind_a_slow_sample_unless_the_user_bounded_it(factor, ahead, seed):
    started = multiprocessing.Value("i", 0)

    def make(index):
        started.value = max(started.value, index)
        if index == 0:  # it waits for the other worker to get far ahead
            eventually(lambda: started.value >= 40, seconds=20 if factor is None else 0.5)
        return started.value

    dataset = Generated(99, make)
    first = next(
        iter(pinproto.DataLoader(dataset, num_workers=2, prefetch_factor=factor, seed=seed))
    )
    assert first >= ahead if factor is None else first < ahead


def die_once(marker):
    with marker.get_lock():
        is_first, marker.value = not marker.value, 1
    if is_first:
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("device", [None, GPU])
def test_a_dead_worker_is_replaced_with_one_warning(device):
    marker = multiprocessing.Value("i", 0)
    dataset = Generated(30, lambda index: (index == 13 and die_once(marker)) or numbered(index))
    made = pinproto.DataLoader(dataset, None, num_workers=2, seed=0, device=device)
    with pytest.warns(UserWarning, match="sample 13.*SIGKILL.*replaced") as caught:
        batches = list(made)
    assert len(batches) == 30 and all(map(is_numbered, batches, range(30)))
    (warning,) = our_warnings(caught)
    assert made.stats().replaced_workers == 1 and warning.filename == __file__


@pytest.mark.parametrize("cls", [pinproto.DataLoader, pinproto.StatefulDataLoader])
def test_a_streams_worker_is_replaced_too(cls):
    options = {"batch_size": 2, "num_workers": 2, "seed": 1, "collate_fn": noisy_collate}
    expected, batches = list(cls(NoisyStream(), **options)), iter(cls(NoisyStream(), **options))
    got = [next(batches) for _ in range(3)]
    batches._workers[1].kill()
    with pytest.warns(UserWarning, match="replaced"):
        assert got + list(batches) == expected


@pytest.mark.filterwarnings("ignore:.*replaced")
def test_work_that_kills_two_workers_is_an_error():
    dataset = Generated(30, lambda index: os._exit(9) if index == 13 else index)
    with pytest.raises(RuntimeError, match=r"sample 13.*exit code 9.*killed two workers"):
        list(pinproto.DataLoader(dataset, 4, num_workers=2, seed=0))
    with pytest.raises(RuntimeError, match="keep dying"):
        list(pinproto.DataLoader([1], num_workers=1, seed=0, worker_init_fn=os._exit))


@pytest.mark.parametrize("number", range(8))
def test_chaos_gives_the_bytes_of_one_undisturbed_pass(number):
    chance, order = random.Random(number), list(ORDERS)[number]
    expected, got, state = epochs(loader(order), 4), [[]], None
    while len(got) <= 4:
        workers = chance.choice([0, 1, 2, 5])
        options = {"num_workers": workers, "persistent_workers": workers > 1} | ORDERS[order]()
        made = pinproto.StatefulDataLoader(Noisy(20), seed=7, collate_fn=noisy_collate, **options)
        made.load_state_dict(state or made.state_dict())
        is_preempted = False
        while not is_preempted and len(got) <= 4:
            batches, killed = iter(made), False
            with warnings.catch_warnings(action="ignore"):
                for batch in batches:
                    got[-1].append(batch)
                    if workers and not killed and (killed := chance.random() < 0.3):
                        chance.choice(batches._workers).kill()
                    if is_preempted := chance.random() < 0.12:
                        break
                else:
                    got.append([])
                    is_preempted = chance.random() < 0.3
        state = made.state_dict()
    assert got[:4] == expected


RANK = """
import os, sys
sys.path.insert(0, os.getcwd())
import torch, pinproto
from tests.seeded import Noisy
torch.distributed.init_process_group("gloo")
runs = []
for workers in 0, 2:
    sampler = torch.utils.data.DistributedSampler(range(12))
    loader = pinproto.DataLoader(
        Noisy(12), None, sampler=sampler, num_workers=workers, seed=3,
        multiprocessing_context="fork" if workers else None,
    )
    runs.append([list(loader) for _ in range(2)])
assert runs[0] == runs[1]
open(f"{sys.argv[1]}/{os.environ['RANK']}", "w").write(repr(runs[0]))
"""


def test_under_torchrun_ranks_split_each_epoch_and_draw_differently(tmp_path):
    (script := tmp_path / "rank.py").write_text(RANK)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    run([*torchrun, script, tmp_path], env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    first, second = (ast.literal_eval((tmp_path / rank).read_text()) for rank in "01")
    orders = [[sample[0] for sample in a + b] for a, b in zip(first, second, strict=True)]
    assert orders[0] != orders[1] and sorted(orders[0]) == sorted(orders[1]) == list(range(12))
    assert len({sample[1] for epoch in first + second for sample in epoch}) == 24


def test_a_datapipe_is_shuffled_alike_in_every_worker():
    def run_once():
        pipe = data.datapipes.iter.IterableWrapper(range(20)).shuffle().sharding_filter()
        return epochs(pinproto.DataLoader(pipe, None, num_workers=2, seed=0), 2)

    first = run_once()
    assert first == run_once() and first[0] != first[1] and sorted(first[1]) == list(range(20))


def test_a_seed_or_epoch_must_be_an_integer():
    with pytest.raises(TypeError, match="seed must be an integer"):
        loader(seed=0.5)
    with pytest.raises(TypeError, match="epoch must be an integer"):
        loader().set_epoch("1")


@pytest.mark.parametrize("order", ["distributed", "own sampler"])
def test_after_a_peek_the_samplers_set_epoch_still_counts_from_0(order):
    expected, made = epochs(loader(order)), loader(order)
    next(iter(made))
    for epoch in range(3):
        made.sampler.set_epoch(epoch)
        assert list(made) == expected[epoch]


def test_ranks_agree_on_an_order_that_they_may_split_and_on_draws_for_the_same_share(monkeypatch):
    def on_rank(rank, **options):
        monkeypatch.setattr("pinproto._loader.loader.ranks", lambda: (rank, 2))
        return [sample for batch, _ in loader(**options) for sample in batch]

    def indices(rank, **options):
        return [sample[0] for sample in on_rank(rank, **options)]

    assert indices(0, order="own batch sampler") == indices(1, order="own batch sampler")
    assert indices(0, order="shuffled") != indices(1, order="shuffled")
    assert on_rank(0, order="distributed") == on_rank(1, order="distributed")


class SharedShuffle(data.IterableDataset):
    """Its workers must draw alike, or their shares overlap."""

    def __init__(self, seeds_itself):
        self.seeds_itself = seeds_itself

    def __iter__(self):
        if self.seeds_itself:
            random.seed(0)
        left, worker = list(range(40)), data.get_worker_info()
        for turn in range(40):
            index = left.pop(random.randrange(len(left)))
            if turn % worker.num_workers == worker.id:
                yield index


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("seeds_itself", [True, False])
def test_a_streams_workers_may_seed_themselves_alike(seeds_itself, seed):
    def make():
        options = {"num_workers": 2, "persistent_workers": True, "seed": seed}
        options["worker_init_fn"] = None if seeds_itself else lambda _: random.seed(0)
        return pinproto.StatefulDataLoader(SharedShuffle(seeds_itself), None, **options)

    made, resumed = make(), make()
    first, batches = list(made), iter(made)
    second = list(itertools.islice(batches, 15))
    resumed.load_state_dict(made.state_dict())
    second += resumed
    assert sorted(first) == sorted(second) == list(range(40)) and second[15:] == list(batches)
    assert seeds_itself or first != second


def test_a_worker_whose_stream_may_remember_earlier_epochs_is_not_replaced():
    class Long(data.IterableDataset):
        def __iter__(self):
            return iter(range(99))

    made = pinproto.DataLoader(Long(), num_workers=1, persistent_workers=True, seed=0)
    list(made)
    (batches := iter(made))._workers[0].kill()
    with pytest.raises(RuntimeError, match="may remember earlier epochs"):
        list(batches)


def test_set_epoch_reaches_the_dataset_in_persistent_workers():
    class Told(Noisy):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __getitem__(self, index):
            return self.epoch

    made = pinproto.DataLoader(Told(2), None, num_workers=2, persistent_workers=True, seed=0)
    assert [made.set_epoch(epoch) or list(made) for epoch in range(3)] == [[0, 0], [1, 1], [2, 2]]


def test_sums_are_rounded_alike_with_and_without_workers():
    dataset = Generated(4, lambda _: torch.rand(300_000).sum())
    threads, alone = torch.get_num_threads(), list(pinproto.DataLoader(dataset, seed=0))
    assert alone == list(pinproto.DataLoader(dataset, seed=0, num_workers=1))
    assert threads == torch.get_num_threads()
