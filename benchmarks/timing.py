"""Times contenders in turn, so that a noisy moment costs each of them alike."""

import random
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field


@dataclass
class Row:
    """One workload under several contenders. Times are seconds per batch."""

    workload: str
    seconds: dict[str, float]
    notes: dict[str, str] = field(default_factory=dict)


def race(
    contenders: dict[str, Callable[[], object]], seconds: float, rounds: int = 15
) -> dict[str, float]:
    """The median time of one call of each, spending about `seconds` on each."""
    repeats = {}
    for name, call in contenders.items():
        call()
        repeats[name] = max(1, int(seconds / rounds / _time(call, 2)))
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    order = random.Random(0)
    for _ in range(rounds):
        for name, call in order.sample(list(contenders.items()), len(contenders)):
            if len(samples[name]) < 3 or sum(samples[name]) * repeats[name] < 2 * seconds:
                if repeats[name] > 3:
                    call()  # the last contender left its own data in the caches
                samples[name].append(_time(call, repeats[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def race_streams(
    contenders: dict[str, Callable[[], Iterator[object]]],
    seconds: float,
    rounds: int = 3,
    finish: Callable[[], object] = lambda: None,
    least: int = 3,
) -> dict[str, float]:
    """The median time per item of each endless iterator, once it is past its start.

    Each round takes at `least` so many items, since several workers deliver theirs in bursts.
    """
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, start in contenders.items():
            items = start()
            _consume(items, 0, 1)
            _consume(items, seconds / rounds / 3, max(5, least))  # until every reused buffer exists
            began = time.perf_counter()
            count = _consume(items, seconds / rounds, least)
            finish()
            samples[name].append((time.perf_counter() - began) / count)
            del items
    return {name: statistics.median(times) for name, times in samples.items()}


def _consume(items: Iterator[object], seconds: float, least: int) -> int:
    end = time.perf_counter() + seconds
    for count, _batch in enumerate(items, 1):  # held until the next arrives, as in a training loop
        if count >= least and time.perf_counter() > end:
            return count
    raise RuntimeError("the iterator ended before the timing did")


def _time(call: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats
