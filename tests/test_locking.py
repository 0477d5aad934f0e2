"""Slots are page-locked rarely, and a refusal costs only speed."""

import random

import pytest
import torch

import pinproto

from . import cudasim
from .support import Generated, eventually, is_numbered, numbered, slots

pytestmark = [
    pytest.mark.simulator,
    pytest.mark.filterwarnings("ignore:pinproto could not page-lock"),
]
OUT_OF_MEMORY, DURING_CAPTURE = 2, 900


def uploading(length, make=numbered):
    return iter(pinproto.DataLoader(Generated(length, make), None, num_workers=1, device="cuda"))


@pytest.mark.parametrize("spread", [0.3, 1.0])
def test_steady_batches_of_varying_size_lock_next_to_nothing(spread):
    chance = random.Random(0)
    sizes = [int(chance.lognormvariate(13.5, spread)) for _ in range(600)]
    batches = uploading(600, lambda index: torch.empty(sizes[index], dtype=torch.uint8))
    for _ in range(200):
        next(batches)
    with cudasim.counting() as used:
        assert [len(batch) for batch in batches] == sizes[200:]
    assert used.registrations <= 4


def test_a_lock_refused_during_a_graph_capture_is_tried_again():
    cudasim.fail_next("cudaHostRegister", DURING_CAPTURE, times=5)
    with cudasim.counting() as used:
        assert all(is_numbered(batch, index) for index, batch in enumerate(uploading(12)))
    assert used.registrations >= 2


def test_it_backs_off_while_the_system_refuses():
    cudasim.fail_next("cudaHostRegister", OUT_OF_MEMORY, times=7)
    with cudasim.counting() as used:
        batches = uploading(200)
        assert all(is_numbered(next(batches), index) for index in range(100))
    assert used.registrations == 0  # so it asked at most seven times
    with cudasim.counting() as used:
        assert all(is_numbered(batch, index) for index, batch in enumerate(batches, 100))
    assert used.registrations


def test_a_slot_that_cannot_be_unlocked_stays_mapped_until_it_can():
    before, batches = slots(), uploading(5)
    next(batches)
    cudasim.fail_next("cudaHostUnregister", DURING_CAPTURE)
    assert len(list(batches)) == 4 and slots() - before
    assert len(list(uploading(1))) == 1 and eventually(lambda: slots() <= before)
