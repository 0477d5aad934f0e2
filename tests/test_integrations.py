"""pinproto inside Lightning, accelerate, the stock loader and torchrun."""

import ast
import os
import re
import sys

import pytest
import torch

import pinproto

from . import backend
from .support import GPU, Generated, run, slots


class Batch(pinproto.Movable):
    def __init__(self, samples):
        self.ids, self.extra = torch.tensor(samples), {"x": [torch.ones(len(samples), 1)]}
        self.large = torch.ones(100_000)  # so that the hand-off needs a slot


def loader(**options):
    return pinproto.DataLoader(Generated(8, int), 2, num_workers=1, collate_fn=Batch, **options)


@pytest.mark.gpu
def test_the_stock_loader_pins_a_movable():
    (batch,) = torch.utils.data.DataLoader([1], collate_fn=Batch, pin_memory=True)
    assert batch.ids.is_pinned() and batch.extra["x"][0].is_pinned()


def test_lightning_and_accelerate_move_a_movable():
    fabric, utils = map(pytest.importorskip, ("lightning.fabric.utilities", "accelerate.utils"))
    for move in fabric.move_data_to_device, utils.send_to_device:
        moved = move({"batch": Batch([1])}, torch.device("meta"))["batch"]
        assert type(moved) is Batch and moved.extra["x"][0].is_meta


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("from_hook", [False, True])
def test_a_lightning_trainer_rebuilds_the_loader(device, from_hook):
    lightning = pytest.importorskip("lightning")
    seen = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1, dtype=torch.double)

        def train_dataloader(self):
            return loader(device=device, dtype=torch.double, pin_memory=True)

        def training_step(self, batch, _):
            assert type(self.trainer.train_dataloader) is pinproto.DataLoader and slots()
            assert isinstance(
                self.trainer.train_dataloader.sampler, torch.utils.data.DistributedSampler
            )
            seen.extend(batch.ids.tolist())
            return self.layer(batch.extra["x"][0]).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    # A distributed strategy is what makes Lightning swap the sampler, and so rebuild the loader.
    strategy = lightning.pytorch.strategies.DDPStrategy(process_group_backend="gloo")
    environment = dict(os.environ)
    trainer = lightning.Trainer(
        accelerator=device, devices=1, strategy=strategy, max_epochs=2, barebones=True
    )
    try:
        trainer.fit(model := Model(), None if from_hook else model.train_dataloader())
    finally:
        torch.distributed.destroy_process_group()
        os.environ.clear()
        os.environ.update(environment)
    assert sorted(seen) == sorted([*range(8)] * 2)


def test_accelerate_keeps_the_fast_hand_off():
    accelerator = pytest.importorskip("accelerate").Accelerator()
    seen = []
    for batch in accelerator.prepare(loader(device=accelerator.device)):
        assert batch.ids.device.type == accelerator.device.type and (seen or slots())
        seen += batch.ids.tolist()
    assert seen == list(range(8))


RANK = """
import os, runpy, sys
sys.path.insert(0, os.getcwd())
from tests import backend, cudasim
import torch, pinproto
from tests.support import Generated, numbered
# Before DDP starts, since gloo's own threads give GPU 0 a context when they reduce gradients.
torch.cuda.set_device(rank := int(os.environ["LOCAL_RANK"]))
sampler = torch.utils.data.DistributedSampler(dataset := Generated(8, numbered), 2, rank)
loader = pinproto.DataLoader(dataset, sampler=sampler, num_workers=1, device="cuda")
assert {batch["large"].get_device() for batch in loader} == {rank}
assert cudasim.counts().contexts == 1 << rank, cudasim.counts()
runpy.run_path("examples/distributed.py", run_name="__main__")
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.simulator)])
def test_under_torchrun_each_sample_is_seen_once_and_each_rank_keeps_to_its_gpu(device, tmp_path):
    script, env = "examples/distributed.py", os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    if device == "cuda":
        (script := tmp_path / "rank.py").write_text(RANK)
        env = os.environ | {backend.VARIABLE: "simulator"}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    output = run(
        [*torchrun, *rendezvous, str(script)], env=env | {"GLOO_SOCKET_IFNAME": "lo"}
    ).stdout
    lines = re.findall(r"epoch (\d) rank (\d) on (\S+) saw (.*)", output)
    assert {(rank, on) for _, rank, on, _ in lines} == {
        (r, f"cuda:{r}" if device == "cuda" else "cpu") for r in "01"
    }
    for epoch in "01":
        seen = [i for e, _, _, ids in lines if e == epoch for i in ast.literal_eval(ids)]
        assert sorted(seen) == list(range(32))
