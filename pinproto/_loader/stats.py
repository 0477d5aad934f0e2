"""`Stats`: whether the training loop waits for data, and why."""

from __future__ import annotations

import html
import math
import os
from dataclasses import dataclass
from typing import Any, NamedTuple

from .reading import brief
from .recorder import Recorder

_NEGLIGIBLE = 0.05
_BAR = 20


class SlowSample(NamedTuple):
    """A sample that took long to read.

    Attributes:
        key: Its index. For an iterable dataset, its place in its worker's stream. For a dataset
            with `__getitems__`, the indices of its whole batch.
        seconds: The longest that it took.

    Examples:
        >>> import pinproto
        >>> loader = pinproto.DataLoader(range(1))
        >>> batches = list(loader)
        >>> [sample.key for sample in loader.stats().slowest]
        [0]
    """

    key: Any
    seconds: float


@dataclass(frozen=True, repr=False)
class Stats:
    """Where a loader's time went. It prints as a short report, in a terminal or a notebook.

    All times are totals in seconds. Those of the workers are summed over the workers.

    Attributes:
        batches: How many were delivered.
        workers: The loader's `num_workers`.
        start_seconds: Time from each `iter(loader)` to its first batch.
        wait_seconds: Time that the loop waited for the other batches.
        step_seconds: Time that the loop spent on its own work, between batches.
        dataset_seconds: Time spent reading samples.
        collate_seconds: Time spent collating them.
        hand_off_seconds: Time spent getting batches from the workers to the main process.
        upload_seconds: Host time spent pinning batches and starting their moves.
        slowest: The slowest samples, at most one from each batch.
        bytes_in_flight: The size of the batches that are made and not yet delivered.
        most_bytes_in_flight: The most that this has been.
        fast_path: Whether all data left the workers through reused shared memory. None if there
            are no workers.
        replaced_workers: How many workers died and were replaced.
        advice: What to change, in one line.

    Examples:
        >>> import pinproto
        >>> loader = pinproto.DataLoader(range(8), 4)
        >>> batches = list(loader)
        >>> stats = loader.stats()
        >>> stats.batches, stats.workers, stats.fast_path
        (2, 0, None)
    """

    batches: int
    workers: int
    start_seconds: float
    wait_seconds: float
    step_seconds: float
    dataset_seconds: float
    collate_seconds: float
    hand_off_seconds: float
    upload_seconds: float
    slowest: list[SlowSample]
    bytes_in_flight: int
    most_bytes_in_flight: int
    fast_path: bool | None
    replaced_workers: int
    advice: str

    @property
    def waiting(self) -> float:
        """The share of the loop's time, from 0 to 1, that it spent waiting for data."""
        waited = self.start_seconds + self.wait_seconds
        return waited / (waited + self.step_seconds) if waited else 0.0

    def __repr__(self) -> str:
        if not self.batches:
            return self.advice
        stages = {
            "dataset": self.dataset_seconds,
            "collate": self.collate_seconds,
            "hand-off": self.hand_off_seconds,
            "upload": self.upload_seconds,
            "your step": self.step_seconds,
            "waiting": self.start_seconds + self.wait_seconds,
        }
        longest = max(stages.values()) or 1.0
        slowest = (f"{brief(slow.key)} ({_duration(slow.seconds)})" for slow in self.slowest)
        fast_path = {None: "not needed without workers", True: "on", False: "off"}[self.fast_path]
        lines = [
            f"The loop waited for data {self.waiting:.0%} of the time "
            f"({self.batches:,} batches, num_workers={self.workers}). Per batch:",
            *(
                f"  {name:<10}{_duration(seconds / self.batches):>8}  "
                + "█" * round(_BAR * seconds / longest)
                for name, seconds in stages.items()
            ),
            f"Slowest samples: {', '.join(slowest)}",
            f"Memory in flight: {self.bytes_in_flight / 1e6:,.1f} MB, "
            f"at most {self.most_bytes_in_flight / 1e6:,.1f} MB",
            f"Fast path: {fast_path}",
            *([f"Workers replaced: {self.replaced_workers}"] if self.replaced_workers else ()),
            f"Advice: {self.advice}",
        ]
        return "\n".join(line.rstrip() for line in lines)

    def _repr_html_(self) -> str:
        return f'<pre style="white-space:pre-wrap">{html.escape(repr(self))}</pre>'


def summarize(totals: Recorder, workers: int, is_persistent: bool = False) -> Stats:
    return Stats(
        batches=totals.batches,
        workers=workers,
        start_seconds=totals.starting,
        wait_seconds=totals.waiting,
        step_seconds=totals.working,
        dataset_seconds=totals.dataset,
        collate_seconds=totals.collate,
        hand_off_seconds=totals.hand_off + totals.opening,
        upload_seconds=totals.upload,
        slowest=[SlowSample(index, seconds) for seconds, index in totals.slowest],
        bytes_in_flight=totals.bytes_in_flight,
        most_bytes_in_flight=totals.most_bytes_in_flight,
        fast_path=not (totals.why_no_slots or totals.batches_by_torch) if workers else None,
        replaced_workers=totals.replaced_workers,
        advice=_advice(totals, workers, is_persistent),
    )


def _advice(totals: Recorder, workers: int, is_persistent: bool) -> str:
    """The likeliest cause of the waiting, as what to do about it."""
    if not totals.batches:
        return "No batch has been delivered yet."
    waited = totals.starting + totals.waiting
    making = totals.dataset + totals.collate + totals.hand_off
    if waited <= _NEGLIGIBLE * (waited + totals.working):
        return "None. The loader keeps up with your loop."
    if workers and totals.starting > totals.waiting:
        fix = "With seed=, epochs start early." if is_persistent else "Use persistent_workers=True."
        return f"Most of the waiting is for each epoch's first batch. {fix}"
    if workers and totals.why_no_slots:
        return f"The fast path is off, because {totals.why_no_slots}."
    if totals.batches_by_torch and totals.collate + totals.hand_off > totals.dataset:
        return (
            "Some tensors take torch's slower transport, as those from default_collate do. "
            "In your collate_fn, call pinproto.collate instead."
        )
    if totals.opening + totals.upload > max(totals.working, making / max(workers, 1)):
        return "The main process is busy unpacking or moving batches. Use fewer, larger tensors."
    needed = math.ceil(making / max(totals.working, 1e-9))
    if needed <= workers:
        key = brief(totals.slowest[0][1]) if totals.slowest else "a"
        return f"There are enough workers on average, but some batches are late. See sample {key}."
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if cores is not None and needed > max(8 * cores, 64):
        stage = "dataset" if totals.dataset >= totals.collate else "collate_fn"
        return (
            f"Your step is far quicker than making a batch. Speed up the {stage}, or add workers."
        )
    limit = f" There are {cores} cores, so more only help while samples wait for storage."
    return f"About num_workers={needed} would end the waiting." + limit * (
        needed > (cores or needed)
    )


def _duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    value = seconds * scale
    return f"{value:.{0 if value >= 100 else 1}f} {unit}"
