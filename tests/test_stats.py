"""`loader.stats()`. Sleeps give lower bounds only, so no test depends on the machine's speed."""

import dataclasses
import json
import time

import pytest
import torch
from torch.utils.data import default_collate

import pinproto
from pinproto._loader.recorder import Recorder
from pinproto._loader.stats import summarize

from .support import GPU, Generated, eventually, numbered


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("device", [None, GPU])
def test_it_finds_the_slow_sample_and_adds_up_the_stages(workers, device):
    def collate(samples):
        time.sleep(0.01)
        return samples

    dataset = Generated(16, lambda index: time.sleep(0.5 * (index == 13)) or numbered(index))
    loader = pinproto.DataLoader(dataset, 4, num_workers=workers, collate_fn=collate, device=device)
    for _ in loader:
        time.sleep(0.01)
    stats = loader.stats(reset=True)
    assert (stats.batches, stats.workers, stats.slowest[0].key) == (4, workers, 13)
    assert stats.dataset_seconds >= stats.slowest[0].seconds >= 0.5
    assert min(stats.collate_seconds, stats.step_seconds) >= 0.04 and 0 < stats.waiting < 1
    assert bool(stats.hand_off_seconds) == bool(workers) == bool(stats.fast_path)
    assert bool(stats.upload_seconds) == bool(device)
    assert stats.bytes_in_flight == 0 and (stats.most_bytes_in_flight > 1_600_000) == bool(workers)
    assert "Slowest samples: 13 (" in repr(stats) and stats.advice in repr(stats)
    assert stats._repr_html_().startswith("<pre") and json.dumps(dataclasses.asdict(stats))
    assert repr(loader.stats()) == "No batch has been delivered yet."


@pytest.mark.gpu
def test_memory_in_flight_is_what_waits_to_be_delivered():
    loader = pinproto.DataLoader(Generated(9, numbered), num_workers=1, pin_memory=True)
    batches = iter(loader)
    assert eventually(lambda: loader.stats().bytes_in_flight > 400_000)
    batches.close()
    assert loader.stats().bytes_in_flight == 0


def test_the_fast_path_is_off_for_what_default_collate_made_in_a_worker():
    loader = pinproto.DataLoader(
        [torch.ones(2)], num_workers=1, collate_fn=lambda s: default_collate(s)
    )
    assert len(list(loader)) == 1 and loader.stats().fast_path is False


@pytest.mark.parametrize(
    ("totals", "advice"),
    [
        ({"working": 10, "waiting": 0.1}, "keeps up"),
        ({"working": 1, "waiting": 2, "dataset": 5.5}, "About num_workers=6 would end"),
        ({"working": 1, "starting": 3, "waiting": 1}, "persistent_workers=True"),
        ({"working": 4, "waiting": 2, "dataset": 5, "slowest": [(2.0, 77)]}, "sample 77"),
        ({"working": 1, "waiting": 2, "collate": 5, "batches_by_torch": 9}, "pinproto.collate"),
        ({"working": 1, "waiting": 4, "opening": 4, "dataset": 1}, "main process"),
        ({"waiting": 4, "dataset": 8}, "Speed up the dataset"),
    ],
)
def test_the_advice(totals, advice):
    vars(recorder := Recorder()).update(totals, batches=9)
    assert advice in summarize(recorder, workers=2).advice


@pytest.mark.parametrize(
    ("workers", "spans"), [(0, {"dataset", "collate", "move"}), (1, {"wait", "hand_off", "move"})]
)
def test_the_stages_are_spans_in_the_profiler(workers, spans):
    dataset = Generated(2, lambda index: time.sleep(0.3) or index)
    with torch.autograd.profiler.profile() as profile:
        list(pinproto.DataLoader(dataset, num_workers=workers, device="cpu"))
    assert {f"pinproto.{span}" for span in spans} <= {e.name for e in profile.function_events}
