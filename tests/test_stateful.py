"""`StatefulDataLoader` goes on from any batch as if it had never stopped."""

import io
import itertools
import json
import multiprocessing
import random

import numpy as np
import pytest
import torch
from torch.utils import data

import pinproto
from pinproto import StatefulDataLoader

from .seeded import ORDERS, Noisy, NoisyStream, draws, noisy_collate
from .support import GPU, ROOT, Generated


def stored(state):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


def assert_resumes_everywhere(
    make, passes=3, step=1, before_pass=lambda loader, epoch: None, again=False
):
    """Take a state at each point of an undisturbed run, and go on from it with a new loader."""
    loader, events, states = make(), [], []
    states.append((stored(loader.state_dict()), 0, 0))
    for epoch in range(passes):
        before_pass(loader, epoch)
        batches = iter(loader)
        states.append((stored(loader.state_dict()), epoch, len(events)))
        for batch in batches:
            events.append(batch)
            states.append((stored(loader.state_dict()), epoch, len(events)))
        events.append("end")
        states.append((stored(loader.state_dict()), epoch + 1, len(events)))
    for number, (state, first, done) in enumerate(states):
        if number % step and events[done - 1] != "end":
            continue
        (resumed := make()).load_state_dict(state)
        if again:  # stopped once more, before its first batch
            iter(resumed)
            state = stored(resumed.state_dict())
            (resumed := make()).load_state_dict(state)
        rest = []
        for epoch in range(first, passes):
            before_pass(resumed, epoch)
            rest += [*resumed, "end"]
        assert rest == events[done:], f"resumed in epoch {first}, after {done} events"
    return events


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("order", ORDERS)
def test_a_map_style_dataset(order, seed):
    assert_resumes_everywhere(
        lambda: StatefulDataLoader(
            Noisy(20), seed=seed, collate_fn=noisy_collate, **ORDERS[order]()
        )
    )


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("on", ["loader", "sampler"])
@pytest.mark.parametrize("order", ["distributed", "own sampler"])
def test_with_the_usual_call_of_set_epoch(order, on, seed):
    assert_resumes_everywhere(
        lambda: StatefulDataLoader(Noisy(20), seed=seed, collate_fn=list, **ORDERS[order]()),
        before_pass=lambda loader, n: (loader if on == "loader" else loader.sampler).set_epoch(n),
    )


class Resuming:
    """A generator with a state, which counts its own epochs."""

    def __init__(self):
        self.at, self.epoch, self.start = 0, 0, 0

    def __iter__(self):
        worker = data.get_worker_info()
        length = 7 + 3 * (worker.id if worker else 0)
        order = random.Random(self.epoch).sample(range(20), length)
        self.at, self.start = self.start, 0
        while self.at < length:
            self.at += 1
            yield order[self.at - 1]
        self.at, self.epoch = 0, self.epoch + 1

    def state_dict(self):
        return {"at": self.at, "epoch": self.epoch}

    def load_state_dict(self, state):
        self.start, self.epoch = state["at"], state["epoch"]


class ResumingStream(Resuming, data.IterableDataset):
    pass


class Cursor:
    at = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.at += 1
        if self.at > 9:
            raise StopIteration
        return self.at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class WithCursor(data.IterableDataset):
    def __iter__(self):
        return Cursor()


class OwnsAGenerator:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(5)

    def __iter__(self):
        return iter(torch.randperm(9, generator=self.generator).tolist())


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("sampler", [Resuming, WithCursor, OwnsAGenerator])
def test_a_sampler_with_a_state(sampler, workers):
    options = {"collate_fn": list, "num_workers": workers}
    assert_resumes_everywhere(
        lambda: StatefulDataLoader(range(20), 2, sampler=sampler(), **options), step=1 + 2 * workers
    )


@pytest.mark.parametrize("again", [False, True])
@pytest.mark.parametrize("length", [8, 9])
def test_torchdatas_distributed_sampler_whose_state_lags_until_its_first_index(length, again):
    samplers = pytest.importorskip("torchdata.stateful_dataloader.sampler")

    def make():
        sampler = samplers.StatefulDistributedSampler(range(length), 2, 1)
        return StatefulDataLoader(range(length), 2, sampler=sampler, collate_fn=list, seed=0)

    assert_resumes_everywhere(make, again=again)


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
@pytest.mark.parametrize(
    ("dataset", "every"),
    [(NoisyStream, 1), (WithCursor, 1), (ResumingStream, 1), (ResumingStream, 3)],
)
def test_an_iterable_dataset(dataset, every, workers, persistent):
    options = {"num_workers": workers, "persistent_workers": persistent, "collate_fn": list}
    assert_resumes_everywhere(
        lambda: StatefulDataLoader(dataset(), 2, snapshot_every_n_steps=every, **options),
        passes=2 if workers else 3,
        step=1 + 2 * workers,
    )


def test_a_stream_with_a_state_is_not_read_again():
    class Counted(ResumingStream):
        def __iter__(self):
            return (reads.append(item) or item for item in super().__iter__())

    reads, first, second = [], *(StatefulDataLoader(Counted(), None) for _ in range(2))
    list(itertools.islice(first, 5))
    second.load_state_dict(first.state_dict())
    assert len(list(second)) == 2 and len(reads) == 7


@pytest.mark.parametrize("device", [None, GPU])
def test_no_earlier_sample_is_read_again_and_the_workers_may_change(device):
    def make(workers):
        dataset = Generated(40, lambda index: reads.__setitem__(index, reads[index] + 1) or index)
        return StatefulDataLoader(dataset, 4, True, num_workers=workers, seed=0, device=device)

    reads = multiprocessing.Array("i", 40)
    done = torch.cat(list(itertools.islice(first := make(2), 6))).tolist()
    (second := make(1)).load_state_dict(first.state_dict())
    rest = torch.cat(list(second)).tolist()
    assert sorted(done + rest) == list(range(40)) and all(reads[index] == 1 for index in done)


def test_out_of_order_the_batch_that_was_overtaken_is_still_to_come():
    go = multiprocessing.Event()
    dataset = Generated(12, lambda index: (index != 1 or go.wait()) * index)
    first, second = (StatefulDataLoader(dataset, num_workers=2, in_order=False) for _ in range(2))
    batches = iter(first)
    done = [int(next(batches)) for _ in range(5)]
    second.load_state_dict(state := stored(batches.state_dict()))
    go.set()
    assert state["also"] and sorted(done + list(map(int, second))) == list(range(12))


def test_a_batch_that_raised_is_not_delivered_again():
    first, second = (StatefulDataLoader(Generated(3, lambda n: 6 // (n - 1))) for _ in range(2))
    with pytest.raises(ZeroDivisionError):
        list(first)
    second.load_state_dict(first.state_dict())
    assert list(second) == [6]


def test_another_epoch_after_a_load_starts_at_its_beginning():
    first, second = (StatefulDataLoader(range(9), None, True, seed=0) for _ in range(2))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    second.set_epoch(1)
    assert list(second) == list(first)


def test_the_state_is_small_and_plain():
    loader = StatefulDataLoader(range(10**5), 64, shuffle=True, num_workers=1)
    next(iter(loader))
    assert len(json.dumps(loader.state_dict())) < 600


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dataset": range(21)}, "dataset length is 20, and the loader's is 21"),
        ({"batch_size": 4}, "batch size is 2, and the loader's is 4"),
        ({"seed": 2}, "seed is 1, and the loader's is 2"),
        ({"sampler": range(10)}, "sampler length is 20"),
        ({"edit": {"version": 2}}, "format version 2"),
        ({"edit": {"version": None}}, "not the state of a pinproto.StatefulDataLoader"),
        ({"edit": {"sampler": {}}}, "damaged"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(change, message):
    options, change = {"dataset": range(20), "batch_size": 2, "seed": 1}, dict(change)
    state = StatefulDataLoader(**options).state_dict() | change.pop("edit", {})
    loader = StatefulDataLoader(**options | change, num_workers=1, persistent_workers=True)
    next(batches := iter(loader))
    before = loader.state_dict()
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(state)
    assert loader.state_dict() == before and len(list(batches)) == len(loader) - 1


def test_a_streams_workers_may_not_change():
    next(iter(first := StatefulDataLoader(NoisyStream(), num_workers=2)))
    with pytest.raises(ValueError, match="2 copies of the dataset"):
        StatefulDataLoader(NoisyStream(), num_workers=1).load_state_dict(first.state_dict())


def test_a_sampler_or_stream_that_does_not_repeat_itself_is_an_error():
    class Changing(data.IterableDataset):
        def __iter__(self):
            return iter(range(next(starts), 9))

    for options in {"dataset": range(9), "sampler": Changing()}, {"dataset": Changing()}:
        starts, loader = iter([0, 7, 7]), StatefulDataLoader(**options)
        list(itertools.islice(loader, 4))
        loader.load_state_dict(loader.state_dict())
        for _ in range(2):
            with pytest.raises(ValueError, match="cannot resume"):
                next(iter(loader))


def test_prefetch_passes_the_state_through():
    first, second = (pinproto.prefetch(StatefulDataLoader(range(5)), "cpu") for _ in range(2))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert list(second) == [1, 2, 3, 4]


def test_states_of_format_version_1_still_open():
    saved = json.loads((ROOT / "tests/fixtures/loader_state_v1.json").read_text())
    options = {"batch_size": 3, "collate_fn": list}
    loaders = {
        "map": StatefulDataLoader(Noisy(20), shuffle=True, seed=11, **options),
        "stream": StatefulDataLoader(ResumingStream(), num_workers=2, **options),
    }
    for name, loader in loaders.items():
        loader.load_state_dict(saved[name]["state"])
        assert json.loads(json.dumps([list(loader), list(loader)])) == saved[name]["rest"]


@pytest.mark.parametrize("kind", [np.array, torch.tensor, lambda order: [(n, "a") for n in order]])
def test_a_changed_order_is_noticed_whatever_the_type_of_its_indices(kind):
    class Unseeded:
        def __iter__(self):
            return iter(kind(next(orders)))

    orders = iter([[0, 1, 2], [2, 1, 0]])
    next(iter(loader := StatefulDataLoader(Generated(3, str), sampler=Unseeded())))
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="cannot resume"):
        iter(loader)


def test_a_batch_sampler_may_refill_its_list():
    class Refilling:
        def __iter__(self):
            batch = [0]
            for batch[0] in range(9):
                yield batch

    options = {"batch_sampler": Refilling(), "num_workers": 1}
    first, second = (StatefulDataLoader(range(9), **options) for _ in range(2))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert torch.cat(list(second)).tolist() == list(range(1, 9))


def test_a_streams_state_stays_small_after_one_worker_has_ended():
    class Uneven(data.IterableDataset):
        def __iter__(self):
            return iter(range(1 + 999 * data.get_worker_info().id))

    assert len(list(itertools.islice(loader := StatefulDataLoader(Uneven(), num_workers=2), 900)))
    assert len(json.dumps(loader.state_dict())) < 800


class NoisyAndResuming(ResumingStream):
    def __iter__(self):
        return ((index, *draws()) for index in super().__iter__())


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("dataset", "seed"), [(NoisyAndResuming, 0), (NoisyStream, None)])
def test_a_streams_draws_and_its_collate_functions_go_on_too(dataset, seed, workers):
    options = {"num_workers": workers, "collate_fn": noisy_collate, "snapshot_every_n_steps": 2}
    assert_resumes_everywhere(
        lambda: StatefulDataLoader(dataset(), 2, seed=seed, **options), 2, step=1 + 2 * workers
    )


def test_the_state_before_the_first_batch_rewinds_a_dataset_that_is_its_own_iterator():
    class Own(Cursor, data.IterableDataset):
        pass

    batches = iter(loader := StatefulDataLoader(Own(), None))
    state, expected = loader.state_dict(), list(batches)
    loader.load_state_dict(state)
    assert list(loader) == expected and len(expected) == 9


def test_ranks_with_different_shares_draw_differently_from_one_drawn_seed():
    def draws_of(rank):
        torch.manual_seed(0)
        sampler = data.DistributedSampler(range(8), 2, rank)
        return {sample[1] for sample in StatefulDataLoader(Noisy(8), None, sampler=sampler)}

    assert len(draws_of(0) | draws_of(1)) == 8


@pytest.mark.parametrize("workers", [0, 1])
def test_the_epoch_that_the_dataset_was_told_is_resumed(workers):
    class Told(data.IterableDataset):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return iter(range(10 * self.epoch, 10 * self.epoch + 3))

    first, second = (StatefulDataLoader(Told(), None, num_workers=workers) for _ in range(2))
    first.set_epoch(2)
    second.load_state_dict(stored(first.state_dict()))
    assert next(iter(second)) == 20
    (third := StatefulDataLoader(Told(), None, num_workers=workers)).load_state_dict(
        stored(second.state_dict())
    )
    assert list(third) == [21, 22]


@pytest.mark.parametrize("taken", [0, 1])
def test_a_stream_that_was_broken_off_resumes_in_the_next_pass(taken):
    first, second = (
        StatefulDataLoader(ResumingStream(), None, snapshot_every_n_steps=2) for _ in range(2)
    )
    list(itertools.islice(first, 4))
    list(itertools.islice(batches := iter(first), taken))
    second.load_state_dict(stored(first.state_dict()))
    assert list(second) == list(batches)


def test_the_state_follows_the_loop_and_not_a_peek_inside_it():
    first, second = (StatefulDataLoader(range(9), None, True, seed=0) for _ in range(2))
    list(spent := iter(first))
    batches = iter(first)
    next(batches), next(iter(first)), next(batches), next(spent, None)
    second.load_state_dict(first.state_dict())
    assert list(second) == list(batches)


def test_an_iterator_that_outlives_its_persistent_loader_says_why_it_has_no_state():
    batches = iter(StatefulDataLoader(range(4), 2, num_workers=1, persistent_workers=True))
    assert next(batches).tolist() == [0, 1]
    with pytest.raises(RuntimeError, match="Keep the loader"):
        batches.state_dict()
