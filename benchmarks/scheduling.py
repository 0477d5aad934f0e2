"""Slow samples, short epochs, seeds and resumes. Samples that sleep stand for storage."""

import itertools
import random
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

from torch.utils.data import DataLoader, default_collate

import pinproto

from .timing import Row, race, race_streams
from .workloads import WORKLOADS

BATCH = 8


class Storage:
    def __init__(self, seconds: list[float]) -> None:
        self.seconds = seconds

    def __len__(self) -> int:
        return len(self.seconds)

    def __getitem__(self, index: int) -> int:
        time.sleep(self.seconds[index])
        return index


def slow_samples(seconds: float) -> Iterator[Row]:
    chance, batches, workers = random.Random(1), 400, 8
    dataset = Storage([0.3 if chance.random() < 0.01 else 0.001 for _ in range(batches * BATCH)])
    times = {}
    for name, loader in _loaders(dataset, workers).items():
        start = time.perf_counter()
        order = [int(index) for batch in loader for index in batch]
        times[name] = (time.perf_counter() - start) / batches
        assert order == list(range(len(dataset))), name
    times["floor"] = sum(dataset.seconds) / workers / batches
    yield Row("1 ms a sample, 300 ms for one in a hundred", times, {"workers": str(workers)})


def short_epochs(seconds: float) -> Iterator[Row]:
    batches, workers, step = 12, 8, 0.01
    dataset, times = Storage([0.008] * batches * BATCH), {}
    for name, loader in _loaders(dataset, workers, persistent_workers=True).items():
        epochs = []
        for _ in range(8):
            start = time.perf_counter()
            for _batch in loader:
                time.sleep(step)
            epochs.append(time.perf_counter() - start)
        times[name] = statistics.median(epochs) / batches
    times |= race({"floor": partial(time.sleep, step)}, seconds)
    yield Row("12 batches of 64 ms, and a step of 10 ms", times, {"workers": str(workers)})


def exactness(seconds: float) -> Iterator[Row]:
    yield _resume()
    numbers = range(10**9)
    for workers, size in (1, 256), (0, 256), (0, 1):
        plain = partial(pinproto.DataLoader, numbers, size, num_workers=workers, collate_fn=len)
        contenders = {"pinproto": _endless(plain, seed=0), "floor": _endless(plain)}
        times = race_streams(contenders, 3 * seconds, rounds=7)
        cost = f"{(times['pinproto'] - times['floor']) / size * 1e6:.1f} µs a sample"
        yield Row(f"seed: batches of {size}, {workers} workers", times, {"cost": cost})
    next(iter(loader := pinproto.StatefulDataLoader(range(10**6), 32, shuffle=True, seed=0)))
    states = {"pinproto": loader.state_dict}
    if find_spec("torchdata"):
        next(iter(peer := _torchdata()(range(10**6), 32, shuffle=True)))
        states["torchdata"] = peer.state_dict
    yield Row("state_dict()", race(states, seconds))
    # Statistics cannot be turned off. All that the loader adds to a bare loop is an upper bound.
    tokens = replace(WORKLOADS["tokens"], batches=10**7, collate_fn=default_collate)
    loading = partial(pinproto.DataLoader, tokens, tokens.batch_size, collate_fn=default_collate)
    bare = partial(map, tokens.batch, itertools.count())
    times = race_streams({"pinproto": _endless(loading), "floor": bare}, 12 * seconds, rounds=41)
    cost = f"{times['pinproto'] / times['floor'] - 1:.1%}"
    yield Row("statistics and all else: tokens, no workers", times, {"cost": cost})


def _resume() -> Row:
    """The time to the first batch. The floor is a fresh start, which shuffles too."""
    options = {"dataset": range(10**6), "batch_size": 100, "shuffle": True, "num_workers": 1}
    makers = {"pinproto": partial(pinproto.StatefulDataLoader, **options, seed=0)}
    if find_spec("torchdata"):
        makers["torchdata"] = partial(_torchdata(), **options)
    contenders = {}
    for name, make in makers.items():
        next(itertools.islice(loader := make(collate_fn=len), 9000, None))
        contenders[name] = partial(_first_batch, make, loader.state_dict())
    contenders["floor"] = partial(_first_batch, makers["pinproto"], {})
    return Row("resume at 90% of a million samples", race(contenders, 1.0))


def _first_batch(make: Callable[[], Any], state: dict[str, Any]) -> None:
    (loader := make()).load_state_dict(state)
    next(iter(loader))


def _endless(make: Callable[..., Iterable[Any]], **options: Any) -> Callable[[], Iterator[Any]]:
    return lambda: iter(make(**options))


def _torchdata() -> Any:
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader


def _loaders(dataset: Storage, workers: int, **options: Any) -> dict[str, Iterable[Any]]:
    """Each installed loader, delivering in order with `workers` samples being read at a time."""
    options |= {"batch_size": BATCH, "num_workers": workers}
    loaders: dict[str, Iterable[Any]] = {
        "pinproto": pinproto.DataLoader(dataset, seed=0, **options),
        "pinproto, no seed": pinproto.DataLoader(dataset, **options),
        "torch": DataLoader(dataset, **options),
    }
    if find_spec("torchdata"):
        loaders["torchdata"] = _torchdata()(dataset, **options)
    if find_spec("spdl"):
        loaders["SPDL"] = _Spdl(dataset, workers)
    if find_spec("grain"):
        import grain

        reading = grain.ReadOptions(num_threads=workers)
        loaders["Grain"] = grain.MapDataset.source(dataset).to_iter_dataset(reading).batch(BATCH)
    return loaders


class _Spdl:
    def __init__(self, dataset: Storage, workers: int) -> None:
        self._dataset, self._workers = dataset, workers

    def __iter__(self) -> Iterator[Any]:
        from spdl.pipeline import PipelineBuilder

        builder = PipelineBuilder().add_source(range(len(self._dataset))).aggregate(BATCH)
        builder = builder.pipe(self._read, concurrency=self._workers, output_order="input")
        pipeline = builder.add_sink(2 * self._workers).build(num_threads=self._workers)
        with pipeline.auto_stop():
            yield from pipeline

    def _read(self, indices: list[int]) -> list[int]:
        return [self._dataset[index] for index in indices]
