"""The copies that keep a batch and its source from altering each other."""

import dataclasses

import numpy as np
import pytest
import torch

from pinproto._ops.move import move_batch
from pinproto._ops.options import MoveOptions
from pinproto._tree.copies import snapshot
from pinproto.fields import Host


class Helper:
    def __init__(self):
        self.x = torch.ones(1)


class InPlace:
    def __init__(self, cyclic=False):
        self.fields, self.helper, self.log = {"x": torch.ones(1)}, Helper(), []
        self.raw = torch.ones(1)
        self.helper.owner = self if cyclic else None

    def to(self, device, dtype=None):
        self.fields["x"] = self.fields["x"].to(device, dtype)
        self.helper.x = self.helper.x.to(device, dtype)
        self.raw.data = self.raw.data.to(device, dtype)
        self.log.append(device)


def cast(batch):
    options = MoveOptions.checked(dtype=torch.half)
    return move_batch(batch, torch.device("cpu"), options, False, protect=True)


@pytest.mark.parametrize("cyclic", [False, True])
def test_an_in_place_to_runs_on_a_copy(cyclic):
    source = InPlace(cyclic)
    (moved,) = cast([source])
    for obj, dtype in (source, torch.float), (moved, torch.half):
        assert {obj.fields["x"].dtype, obj.helper.x.dtype, obj.raw.dtype} == {dtype}
    assert not source.log and moved.helper.owner is (moved if cyclic else None)


def test_a_module_is_moved_as_a_copy():
    class Net(torch.nn.Linear):
        def to(self, device, dtype=None):
            return super().to(device, dtype)

    source = Net(1, 1)
    (moved,) = cast([source])
    assert (source.weight.dtype, moved.weight.dtype) == (torch.float, torch.half)
    assert isinstance(moved.weight, torch.nn.Parameter)


def test_a_snapshot_shares_only_the_tensors_that_move():
    @dataclasses.dataclass
    class Info:
        ids: list
        arrays: tuple

    batch = {name: torch.zeros(1) for name in ("x", "skipped", "host")}
    batch["info"] = Info([[0]], (np.zeros(1),))
    scope = MoveOptions.checked(skip="skipped", fields={"host": Host()}).scope
    copy = snapshot(batch, scope, torch.clone).batch
    batch["skipped"][0] = batch["host"][0] = batch["info"].ids[0][0] = 1
    batch["info"].arrays[0][0] = 1
    assert copy["x"] is batch["x"] and not (copy["skipped"] or copy["host"])
    assert copy["info"].ids == [[0]] and not copy["info"].arrays[0]
