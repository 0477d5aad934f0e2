"""The loader, `prefetch` and the nodes beside their peers. One worker, unless a row says not."""

import itertools
import multiprocessing
import os
import re
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.utils.data import DataLoader, Dataset

import pinproto

from .cuda import GPU
from .peers import by_hand, tensors_of
from .timing import Row, race, race_streams
from .workloads import MORE_WORKLOADS, WORKLOADS, Workload, stack_by_hand

WORKERS = min(8, max(1, len(os.sched_getaffinity(0)) - 1))
LOADERS = {"pinproto": pinproto.DataLoader, "torch": DataLoader}


def hand_off(seconds: float) -> Iterator[Row]:
    for name, workload in (WORKLOADS | MORE_WORKLOADS).items():
        contenders = {key: partial(_batches, cls, workload) for key, cls in LOADERS.items()}
        if name == "graphs x10":
            del contenders["torch"]  # 5,120 descriptors a batch: past the usual limit
        if find_spec("spdl") and name in WORKLOADS:
            contenders["SPDL"] = partial(_spdl, workload)
        times = race_streams(contenders, seconds * 6, rounds=5 if name in WORKLOADS else 3)
        times["floor"] = _floor(workload, seconds * 4)
        yield Row(name, times, {"shared memory": _shared_memory(workload)})


def more_workers(seconds: float) -> Iterator[Row]:
    for (name, workload), workers in itertools.product(WORKLOADS.items(), (2, 8)):
        contenders = {
            k: partial(_batches, c, workload, num_workers=workers) for k, c in LOADERS.items()
        }
        times = race_streams(contenders, seconds * 6, least=4 * workers)
        yield Row(name, times, {"workers": str(workers)})


def hard_cases(seconds: float) -> Iterator[Row]:
    images, scalar = WORKLOADS["images"], MORE_WORKLOADS["scalar"]
    cases = {
        "own collate_fn calling default_collate": (replace(images, collate_fn=stack_by_hand), 1),
        "one number": (replace(scalar, sample=int, collate_fn=None), 1),
        "one string": (replace(scalar, sample=str), 1),
        "no workers, tokens": (WORKLOADS["tokens"], 0),
        "no workers, scalar": (scalar, 0),
    }
    for name, (workload, workers) in cases.items():
        contenders = {
            k: partial(_batches, c, workload, num_workers=workers) for k, c in LOADERS.items()
        }
        yield Row(name, race_streams(contenders, 4 * seconds, rounds=7))
    contenders = {
        "pinproto": partial(_batches, pinproto.DataLoader, images, collate_fn=_collate_by_hand),
        "torch": partial(_batches, DataLoader, images, collate_fn=stack_by_hand),
    }
    yield Row("own collate_fn calling pinproto.collate", race_streams(contenders, 4 * seconds))
    for name in "images", "graphs":
        shared = pinproto.shared_collate(WORKLOADS[name].collate_fn)
        contenders = {
            "pinproto": partial(_batches, DataLoader, WORKLOADS[name], collate_fn=shared),
            "torch": partial(_batches, DataLoader, WORKLOADS[name]),
        }
        yield Row(
            f"shared_collate in torch's loader, {name}", race_streams(contenders, 4 * seconds)
        )
    for name, workload in ("images", images), ("scalar", scalar):
        for count in 1, 4:
            epochs = {key: partial(_epoch, cls, workload, count) for key, cls in LOADERS.items()}
            yield Row(f"a whole epoch of {count} x {name}", race(epochs, 4 * seconds))


def end_to_end(seconds: float) -> Iterator[Row]:
    """Real JPEG decoding and v2 transforms."""
    for name in ("classification", "detection") if find_spec("torchvision") else ():
        # A new process, as a user's is: glibc adapts its thresholds to whatever ran before.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            yield from fresh.submit(_decoding, name, seconds).result()


def _decoding(name: str, seconds: float) -> list[Row]:
    from . import jpeg

    multiprocessing.set_start_method(None, force=True)  # it is inherited
    workload, rows = getattr(jpeg, name)(), []
    for workers in 1, 2, 8:
        contenders = {
            k: partial(_batches, c, workload, num_workers=workers) for k, c in LOADERS.items()
        }
        times = race_streams(contenders, 16 * seconds, least=4 * workers)
        notes = {"workers": str(workers)}
        if workers == 1:
            times["floor"] = _floor(replace(workload, collate_fn=len), 12 * seconds)
            ours, theirs = (_peak_memory(start()) for start in contenders.values())
            notes["worker's peak memory over torch's"] = f"{ours / theirs:.2f}x"
        rows.append(Row(name, times, notes))
    return rows


def loader_to_gpu(seconds: float) -> Iterator[Row]:
    for name, workload in WORKLOADS.items():
        nbytes = sum(t.nbytes for t in tensors_of(workload.batch()))
        pinned = torch.ones(nbytes, dtype=torch.uint8).pin_memory()
        stock = partial(_batches, DataLoader, workload, num_workers=WORKERS, pin_memory=True)
        contenders = {
            "pinproto": partial(
                _batches, pinproto.DataLoader, workload, num_workers=WORKERS, device=GPU
            ),
            "torch, then .to": partial(_moved, stock),
            "floor": partial(_moved, partial(itertools.repeat, pinned)),
        }
        # Long rounds, so that each has its share of Python's full garbage collections.
        times = race_streams(contenders, 20 * seconds, finish=torch.cuda.synchronize)
        yield Row(name, times, {"workers": str(WORKERS)})


def prefetching(seconds: float) -> Iterator[Row]:
    for name, workload in WORKLOADS.items():
        source = partial(itertools.repeat, workload.batch())
        contenders = {
            "pinproto": partial(_prefetched, source),
            "plain loop": partial(_moved, source),
        }
        yield Row(name, race_streams(contenders, 2 * seconds, finish=torch.cuda.synchronize))


def nodes(seconds: float) -> Iterator[Row]:
    if not find_spec("torchdata"):
        return
    from torchdata import nodes as stock

    from pinproto.nodes import PinMemory, ToDevice

    def over(node: Callable[..., Iterator[Any]], batch: Any, *args: Any) -> Iterator[Any]:
        return node(stock.IterableWrapper(itertools.repeat(batch)), *args)

    for name in [n for n in WORKLOADS if n != "graphs"]:  # the stock node skips dataclasses
        batch = WORKLOADS[name].batch()
        theirs = partial(over, stock.PinMemory, batch)
        pinning = {"pinproto": partial(over, PinMemory, batch), "torchdata": theirs}
        yield Row(f"PinMemory, {name}", race_streams(pinning, 2 * seconds))
        moving = {
            "pinproto": partial(over, ToDevice, batch, GPU),
            "torchdata": partial(_moved, theirs),
        }
        yield Row(
            f"ToDevice, {name}", race_streams(moving, 2 * seconds, finish=torch.cuda.synchronize)
        )


def importing(seconds: float) -> Iterator[Row]:
    code = "import torch, time; t = time.time(); import pinproto; print(time.time() - t)"
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # an installed package has its bytecode
    command = [sys.executable, "-c", code]
    times = sorted(float(subprocess.check_output(command, env=env)) for _ in range(3))
    yield Row("import pinproto, after torch", {"pinproto": times[1]})


def _batches(cls: type[DataLoader[Any]], workload: Workload, **options: Any) -> Iterator[Any]:
    endless: Dataset[Any] = replace(workload, batches=10**7)
    options = {"num_workers": 1, "collate_fn": workload.collate_fn} | options
    return iter(cls(endless, workload.batch_size, **options))


def _epoch(cls: type[DataLoader[Any]], workload: Workload, count: int) -> None:
    short = replace(workload, batches=count)
    for _ in cls(short, workload.batch_size, num_workers=1, collate_fn=workload.collate_fn):
        pass


def _in_process(workload: Workload) -> Iterator[Any]:
    """Making the batches on one thread, as a worker does, with no hand-off at all."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield from map(workload.batch, itertools.count())
    finally:
        torch.set_num_threads(threads)


def _floor(workload: Workload, seconds: float) -> float:
    """The time to make a batch and drop it, in a process that is set up as our workers are."""
    timing = partial(_time_making, workload, seconds)
    floor: float = next(iter(pinproto.DataLoader([0], num_workers=1, collate_fn=timing)))
    return floor


def _time_making(workload: Workload, seconds: float, _: object) -> float:
    # Not `default_collate`, which in a worker makes shared files.
    making = replace(workload, collate_fn=workload.collate_fn or pinproto.collate)
    return race_streams({"floor": partial(_in_process, making)}, seconds, rounds=5)["floor"]


def _collate_by_hand(samples: list[Any]) -> Any:
    return pinproto.collate(samples)


def _peak_memory(batches: Any) -> int:
    deque(itertools.islice(batches, 40), 0)
    status = Path(f"/proc/{batches._workers[0].pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0])


def _spdl(workload: Workload) -> Iterator[Any]:
    from spdl.pipeline import SharedMemorySegmentPool, iterate_in_subprocess

    arena = SharedMemorySegmentPool(32 << 20, 6)
    yield from iterate_in_subprocess(partial(_in_process, workload), arena=arena, daemon=True)


def _moved(start: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    return (by_hand(batch, GPU) for batch in start())


def _prefetched(start: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    return iter(pinproto.prefetch(start(), GPU))


def _shared_memory(workload: Workload) -> str:
    """The slots' size over the tensor bytes in flight: two batches being made, and one held."""
    batches = _batches(pinproto.DataLoader, workload)
    sizes = [sum(t.nbytes for t in tensors_of(batch)) for batch in itertools.islice(batches, 12)]
    maps = psutil.Process(batches._workers[0].pid).memory_maps()
    used = sum(each.rss for each in maps if "memfd:pinproto" in each.path)
    return (
        f"{used / (3 * sum(sizes) / len(sizes)):.1f}x"
        if min(sizes) > 1 << 16
        else f"{used >> 10} kB"
    )
