"""Lightning trains, and goes on from each of its checkpoints, as if it had never stopped."""

import copy
import os

import pytest
import torch
from torch.utils import data

import pinproto
from pinproto import StatefulDataLoader
from pinproto.fields import Host

from ..support import GPU, Generated, slots

lightning = pytest.importorskip("lightning")
pytestmark = pytest.mark.filterwarnings("ignore")
EPOCHS = 3


def noisy(index):
    return torch.tensor([index, torch.rand(())])


class Stream(data.IterableDataset):
    def __iter__(self):
        worker = data.get_worker_info()
        return map(noisy, range(worker.id, 8, worker.num_workers) if worker else range(8))


class SizedStream(Stream):
    def __len__(self):
        return 8


class Shuffled:
    """A user's sampler, with no `set_epoch` and no state."""

    def __iter__(self):
        return iter(torch.randperm(8).tolist())

    def __len__(self):
        return 8


class InMemory(lightning.pytorch.plugins.CheckpointIO):
    def __init__(self):
        self.saved = {}

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        self.saved[os.path.basename(path)] = copy.deepcopy(checkpoint)

    def load_checkpoint(self, path, *args, **kwargs):
        return copy.deepcopy(self.saved[os.path.basename(path)])

    def remove_checkpoint(self, path):
        del self.saved[os.path.basename(path)]


class Recorder(lightning.LightningModule):
    def __init__(self, make_loader, saves_at=()):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.make_loader, self.saves_at = make_loader, saves_at
        self.seen, self.checkpoints = [], {}

    def train_dataloader(self):
        return self.make_loader()

    def training_step(self, batch, _):
        self.seen.append((self.current_epoch, batch.tolist()))
        return self.weight * batch.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def save(self, moment):
        if moment in self.saves_at:
            self.trainer.save_checkpoint(name := f"{moment}-{len(self.seen)}")
            self.checkpoints[name] = len(self.seen)

    def on_train_batch_end(self, *_):
        self.save("batch")

    def on_train_epoch_end(self):
        self.save("end")


class Validating(Recorder):
    def val_dataloader(self):
        return [torch.ones(1)]

    def validation_step(self, *_):
        pass

    def on_validation_end(self):
        self.save("validation")


def fit(model, path=None, **options):
    options = {"accelerator": "cpu", "max_epochs": EPOCHS, "barebones": True} | options
    lightning.Trainer(devices=1, **options).fit(model, ckpt_path=path)
    return model


@pytest.fixture
def assert_resumes(tmp_path):
    def check(make_loader, at=("batch", "end"), after=(6, 7, 8), module=Recorder, **options):
        options["plugins"] = [InMemory()]
        torch.manual_seed(0)
        whole = fit(module(make_loader, at), **options)
        epochs = [[batch for epoch, batch in whole.seen if epoch == n] for n in range(EPOCHS)]
        assert all(epochs.count(epoch) == 1 for epoch in epochs), "an epoch came twice"
        chosen = {name: done for name, done in whole.checkpoints.items() if done in after}
        assert chosen
        for name, done in chosen.items():
            (path := tmp_path / name).touch()
            torch.manual_seed(0)
            assert fit(module(make_loader), path, **options).seen == whole.seen[done:], name
        return epochs

    return check


ORDERS = {
    "shuffled": lambda: {"batch_size": 2, "shuffle": True},
    "distributed": lambda: {"batch_size": 2, "sampler": data.DistributedSampler(range(8), 1, 0)},
    "own sampler": lambda: {"batch_size": 2, "sampler": Shuffled()},
    "batch sampler": lambda: {"batch_sampler": data.BatchSampler(Shuffled(), 2, False)},
    "no batches": lambda: {"batch_size": None, "sampler": data.DistributedSampler(range(8), 2, 0)},
}


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("order", ORDERS)
def test_a_resume_from_any_batch_and_from_the_end_of_an_epoch(assert_resumes, order, seed):
    assert_resumes(
        lambda: StatefulDataLoader(Generated(8, noisy), seed=seed, **ORDERS[order]()),
        after=(5, 8),
    )


@pytest.mark.parametrize(
    ("order", "seed", "persistent"),
    [("shuffled", None, True), ("distributed", 1, True), ("distributed", None, False)],
)
def test_a_resume_with_workers(assert_resumes, order, seed, persistent):
    options = {"num_workers": 2, "persistent_workers": persistent, "seed": seed}
    assert_resumes(
        lambda: StatefulDataLoader(Generated(8, noisy), **options, **ORDERS[order]()), after=(6, 8)
    )


def shuffled():
    return StatefulDataLoader(Generated(8, noisy), 2, shuffle=True, seed=1)


@pytest.mark.parametrize(
    "options",
    [
        {"limit_train_batches": 3, "at": ["end"]},
        {"reload_dataloaders_every_n_epochs": 1},
        {"accumulate_grad_batches": 2},
        {"max_steps": 12, "at": ["batch"]},
        {"module": Validating, "at": ["batch", "validation", "end"]},
        {"module": Validating, "at": ["batch", "validation"], "val_check_interval": 2},
    ],
    ids=lambda options: "-".join(options),
)
def test_a_resume_under_other_options_of_the_trainer(assert_resumes, options):
    assert_resumes(shuffled, **options)


@pytest.mark.parametrize(
    "make",
    [
        shuffled,
        lambda: StatefulDataLoader(Generated(8, noisy), **ORDERS["distributed"]()),
        lambda: StatefulDataLoader(Stream(), 2),
    ],
    ids=["shuffled", "distributed", "stream"],
)
def test_a_run_that_max_steps_stopped_goes_on_with_the_rest_of_its_epoch(make, tmp_path):
    torch.manual_seed(0)
    whole = fit(Recorder(make), max_steps=12, max_epochs=-1).seen
    seen, path = [], None
    for steps in 2, 7, 12:
        torch.manual_seed(0)
        seen += (model := fit(Recorder(make), path, max_steps=steps, max_epochs=-1)).seen
        model.trainer.save_checkpoint(path := tmp_path / str(steps))
    assert [batch for _, batch in seen] == [batch for _, batch in whole]


@pytest.mark.parametrize("reload", [0, 1])
def test_a_seeded_loader_with_no_state_follows_lightnings_epoch(assert_resumes, reload):
    assert_resumes(
        lambda: pinproto.DataLoader(Generated(8, noisy), 2, shuffle=True, seed=1),
        at=["end"],
        reload_dataloaders_every_n_epochs=reload,
    )


@pytest.mark.parametrize("dataset", [Generated(3, noisy), Stream()], ids=["map", "stream"])
def test_a_short_loader_that_lightning_cycles_does_not_repeat_its_draws(dataset):
    class Cycling(Recorder):
        def training_step(self, batches, number):
            return super().training_step(batches[1], number)

    short = pinproto.DataLoader(dataset, 2, seed=1)
    seen = fit(Cycling(lambda: [data.DataLoader(range(9)), short])).seen
    assert len({str(batch) for _, batch in seen}) == len(seen) == 9 * EPOCHS


def test_a_resume_of_a_stream_with_a_length(assert_resumes):
    assert_resumes(lambda: StatefulDataLoader(SizedStream(), 2))


@pytest.mark.parametrize("workers", [0, 2])
def test_the_batch_that_lightning_reads_ahead_of_a_stream_is_not_lost(assert_resumes, workers):
    assert_resumes(
        lambda: StatefulDataLoader(Stream(), 2, num_workers=workers, seed=1),
        at=["batch"],
        after=(7, 8) if workers else (1, 3, 4, 6),
    )


def test_a_stream_from_datasets_is_shuffled_anew_and_resumes(assert_resumes):
    rows = pytest.importorskip("datasets").Dataset.from_dict({"id": list(range(8))})

    def make():
        stream = rows.to_iterable_dataset(4).shuffle(seed=0, buffer_size=4)
        return StatefulDataLoader(stream, 2, collate_fn=lambda rows: pinproto.collate(rows)["id"])

    for epoch in assert_resumes(make, at=["batch"]):
        assert sorted(index for batch in epoch for index in batch) == list(range(8))


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_the_recipe_gives_the_stock_losses_and_leaves_host_fields(device):
    fields = {"id": Host()}
    dataset = Generated(8, lambda index: {"id": index, "x": torch.rand(10_000)})

    class Stock(Recorder):
        def training_step(self, batch, _):
            loss = (self.weight * batch["x"]).mean() ** 2
            self.seen.append((batch["id"].tolist(), loss.item()))
            return loss

    class Ours(Stock):
        def train_dataloader(self):
            options = {"num_workers": 2, "device": self.device, "fields": fields}
            return pinproto.DataLoader(dataset, 4, shuffle=True, **options)

        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return pinproto.to(batch, device, non_blocking=True, fields=fields)

        def on_train_batch_start(self, batch, _):
            assert batch["id"].is_cpu and batch["x"].device.type == device and slots()

    runs = []
    for model in Stock(lambda: data.DataLoader(dataset, 4, True, num_workers=2)), Ours(None):
        torch.manual_seed(0)
        runs.append(fit(model, accelerator=device, max_epochs=2).seen)
    assert runs[0] == runs[1] and runs[1][0][0] != runs[1][2][0]
    assert model.trainer.train_dataloader.stats().fast_path
