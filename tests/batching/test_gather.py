"""`all_gather` among real processes on Gloo, and on the path that NCCL takes."""

import dataclasses
import datetime
import multiprocessing
import os
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from pinproto import all_gather, collate
from pinproto._ops.batching.wire import Section
from pinproto.fields import Flat, Jagged, Pad, PerSample

from .support import assert_same

FIELDS = {
    "pad": Pad(-1, lengths="n"),
    "flat": Flat(offsets="bounds"),
    "jagged": Jagged(),
    "each": PerSample(),
}


class Tagged(torch.Tensor):
    pass


@dataclasses.dataclass
class Output:
    name: str
    parts: dict


def batch_of(ids):
    def sample(i):
        tagged = torch.full((3,), i, dtype=torch.bfloat16).as_subclass(Tagged)
        tagged.unit = "m"
        ragged = dict.fromkeys(FIELDS, torch.arange(i))
        return Output(str(i), ragged | {"tagged": tagged, "odd": i % 2 == 1, "z": complex(i, 1)})

    return collate(map(sample, ids), FIELDS) if ids else None


PACKED = Section.packed


def short_of_memory(section):
    if section.size > 1000:
        raise MemoryError
    return PACKED(section)


def scenarios(rank):
    for shares in ([0, 1], [2], [3, 4, 5]), ([], [1, 2], []), ([0], [], [3]):
        everything = [i for share in shares for i in share]
        assert_same(all_gather(batch_of(shares[rank]), FIELDS), batch_of(everything))
    assert all_gather(None) is None

    with pytest.raises(ValueError, match='"a"] is present in rank 1; missing in rank 2'):
        all_gather([{}, {"a": torch.ones(1)}, {"b": torch.ones(1)}][rank])
    with pytest.raises(RuntimeError, match=r"rank 1 cannot send its batch.*lock"):
        all_gather([threading.Lock() if rank == 1 else "fine"])
    with (
        mock.patch.object(Section, "packed", short_of_memory if rank == 1 else PACKED),
        pytest.raises(RuntimeError, match="rank 1 cannot send its batch: MemoryError"),
    ):
        all_gather(torch.ones(1000))
    with pytest.raises(ValueError, match="may have an entry for each sample"):
        all_gather([("prediction", "reference")] * 3)
    with torch.inference_mode():
        assert all_gather(torch.ones(rank)).tolist() == [1] * 3
    if rank == 0:
        with pytest.raises(TypeError, match="fields must be a mapping"):
            all_gather([rank], "wrong")
    else:
        assert all_gather([rank]) == [0, 1, 2]

    with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as collective:
        many = all_gather({i: torch.ones(rank, requires_grad=True) for i in range(200)})
    assert collective.call_count == 2 and many[199].shape == (3,) and not many[0].requires_grad

    pair = dist.new_group([0, 2])
    if rank == 1:
        with pytest.raises(ValueError, match="not in the group"):
            all_gather([rank], group=pair)
    else:
        assert all_gather([rank], group=pair) == [0, 2]


def run_rank(rank, file):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{file}", timeout, world_size=3, rank=rank)
    scenarios(rank)
    dist.barrier()
    time.sleep(0.2)  # or torch 2.6 can hang below, while Gloo waits for the GIL to free a tensor
    dist.destroy_process_group()


def test_three_ranks(tmp_path):
    context = multiprocessing.get_context("spawn")
    ranks = [context.Process(target=run_rank, args=(i, tmp_path / "store")) for i in range(3)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(120)
        process.kill()
    assert [process.exitcode for process in ranks] == [0, 0, 0]


@pytest.fixture
def alone(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_library_types_travel(alone):
    td, pyg = pytest.importorskip("tensordict"), pytest.importorskip("torch_geometric.data")
    graphs = collate([pyg.Data(torch.ones(n, 1)) for n in (1, 2)])
    gathered = all_gather({"g": graphs, "td": td.TensorDict(x=torch.ones(2), batch_size=[2])})
    assert gathered["g"].batch.tolist() == [0, 1, 1] and gathered["td"].batch_size == (2,)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("config", "carriers"),
    [
        ("cuda:nccl", ["cuda", "cuda", "cuda"]),
        ("cpu:gloo,cuda:nccl", ["cpu", "cpu", "cuda"]),
        ("cpu:gloo,cuda:gloo", ["cpu", "cpu", "cpu"]),
    ],
)
def test_each_backend_is_given_what_it_can_carry(alone, monkeypatch, config, carriers):
    """NCCL needs a GPU for each rank, so here a second rank is an echo of the first."""
    carried = []

    def echo(rows, row, group):
        carried.append(row.device.type)
        for target in rows:
            assert (target.device, target.shape) == (row.device, row.shape)
            target.copy_(row)

    monkeypatch.setattr(dist, "get_backend_config", lambda group: config)
    monkeypatch.setattr(dist, "get_world_size", lambda group: 2)
    monkeypatch.setattr(dist, "all_gather", echo)
    result = all_gather({"x": torch.arange(2).cuda(), "host": torch.arange(2), "name": ["a", "b"]})
    assert carried == carriers and result["x"].is_cuda and result["host"].is_cpu
    assert result["x"].tolist() == result["host"].tolist() == [0, 1, 0, 1]
