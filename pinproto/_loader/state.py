"""A loader's state as users store it. Later releases must open what this one writes.

Version 1 is a dict of plain values, tensors, and what the dataset and the sampler returned:

    version        1
    setup          what the loader that loads it must have too; see `Setup`
    seed           the seed in use, which was drawn if `setup["seed"]` is None
    epoch          the pass under way, or the next one if `batches` is 0
    dataset_epoch  what the loader's `set_epoch` had told the dataset; it may be absent
    batches        how many of its first batches were all delivered
    samples        how many samples those held
    also           the numbers of later batches that were delivered, with `in_order=False`
    sampler        `epoch`, `set_by_user`, its own `state`, the `reads` since, whether that
                   `state_is_behind` by a pass, its `generators`, and a `checksum` of the last
                   batch's indices on rank `rank`
    workers        for each copy of the dataset, its `dataset` and `iterator` states, the `samples`
                   read and the global `generators` at that point, and the `reads` since, in each
                   pass; empty if none is needed
    first_epoch    the epoch in which persistent workers started
    turn           the worker that delivers next
"""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

from .messages import Progress, Snapshot
from .position import Position, checksum

VERSION = 1


class Setup(NamedTuple):
    is_iterable: bool
    dataset_length: int | None
    batch_size: int | None
    drop_last: bool
    seed: int | None
    sampler_length: int | None


class State(NamedTuple):
    setup: Setup
    seed: int
    position: Position
    user_sets_sampler: bool
    rank: int


def encode(state: State) -> dict[str, Any]:
    position, epoch = state.position, state.position.sampler_epoch
    needs_workers = any(progress != Progress() for progress in position.workers)
    return {
        "version": VERSION,
        "setup": state.setup._asdict(),
        "seed": state.seed,
        "epoch": position.epoch,
        "dataset_epoch": position.dataset_epoch,
        "batches": position.batches,
        "samples": position.samples,
        "also": sorted(position.ahead),
        "sampler": {
            "epoch": None if epoch is None else int(epoch),
            "set_by_user": state.user_sets_sampler,
            "state": position.sampler_state and list(pickle.loads(position.sampler_state)),
            "reads": position.sampler_reads,
            "state_is_behind": position.sampler_is_behind,
            "generators": list(position.generators),
            "checksum": checksum(position.last.indices) if position.last else position.checksum,
            "rank": state.rank,
        },
        "workers": list(map(_encode_progress, position.workers)) if needs_workers else [],
        "first_epoch": position.first_epoch,
        "turn": position.turn,
    }


def decode(stored: object) -> State:
    """Raise `ValueError` unless `stored` is a state that this release can read."""
    if not isinstance(stored, Mapping) or not isinstance(stored.get("version"), int):
        found = f"its keys are {list(stored)}" if isinstance(stored, Mapping) else repr(stored)[:80]
        raise ValueError(f"this is not the state of a pinproto.StatefulDataLoader: {found}")
    if stored["version"] > VERSION:
        raise ValueError(
            f"this state has format version {stored['version']}, and this release of pinproto "
            f"reads up to version {VERSION}. Upgrade pinproto."
        )
    try:
        sampler = stored["sampler"]
        position = Position(
            epoch=int(stored["epoch"]),
            sampler_epoch=sampler["epoch"],
            dataset_epoch=stored.get("dataset_epoch"),
            batches=int(stored["batches"]),
            samples=int(stored["samples"]),
            ahead=dict.fromkeys(stored["also"]),
            checksum=sampler["checksum"],
            sampler_state=sampler["state"] and pickle.dumps(tuple(sampler["state"])),
            sampler_reads=int(sampler["reads"]),
            sampler_is_behind=sampler["state_is_behind"],
            generators=list(sampler["generators"]),
            workers=list(map(_decode_progress, stored["workers"])),
            first_epoch=stored["first_epoch"],
            turn=int(stored["turn"]),
        )
        setup = Setup(**stored["setup"])
        return State(setup, int(stored["seed"]), position, sampler["set_by_user"], sampler["rank"])
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"this loader state is damaged: {error!r}") from error


def _encode_progress(progress: Progress) -> dict[str, Any]:
    saved = pickle.loads(progress.snapshot) if progress.snapshot else ()
    return {**Snapshot(*saved)._asdict(), "reads": list(progress.reads)}


def _decode_progress(stored: Mapping[str, Any]) -> Progress:
    saved = Snapshot(*(stored[name] for name in Snapshot._fields))
    is_blank = saved.dataset is None and saved.iterator is None
    return Progress(None if is_blank else pickle.dumps(tuple(saved)), tuple(stored["reads"]))
