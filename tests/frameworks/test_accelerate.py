"""accelerate and transformers' `Trainer` train as on torch's loader, and on the fast path."""

import pytest
import torch
from torch.utils import data

import pinproto
from pinproto.fields import Host

from ..support import Generated, slots

accelerate = pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")
datasets = pytest.importorskip("datasets")

from pinproto.frameworks.accelerate import prepare  # noqa: E402
from pinproto.frameworks.transformers import Trainer  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:'pin_memory' argument")


def forget_accelerator():
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


@pytest.fixture(autouse=True)
def _fresh_accelerator():
    forget_accelerator()  # its state is global, and other files make one too
    yield
    forget_accelerator()


def sample(index):
    return {"id": index, "x": torch.rand(5000)}


class Stream(data.IterableDataset):
    def __iter__(self):
        return map(sample, range(data.get_worker_info().id, 10, 2))


def accumulating(accelerator, loader):
    """Each step's ids and loss, and whether the optimizer stepped."""
    torch.manual_seed(0)
    model = torch.nn.Linear(5000, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1e-4))
    for _ in range(2):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss := model(batch["x"]).square().mean())
                optimizer.step()
                optimizer.zero_grad()
            yield batch["id"].tolist(), loss.item(), accelerator.sync_gradients


@pytest.mark.parametrize(
    ("dataset", "device"),
    [
        (Generated(10, sample), "cpu"),
        (Stream(), "cpu"),
        pytest.param(Generated(10, sample), "cuda", marks=pytest.mark.gpu),
    ],
)
def test_gradient_accumulation_sees_the_end_of_each_epoch(dataset, device):
    accelerator = accelerate.Accelerator(cpu=device == "cpu", gradient_accumulation_steps=4)
    options = {"batch_size": 2, "shuffle": type(dataset) is Generated, "num_workers": 2}
    stock = list(
        accumulating(accelerator, accelerator.prepare(data.DataLoader(dataset, **options)))
    )
    loader = prepare(accelerator, pinproto.DataLoader(dataset, **options))
    assert list(accumulating(accelerator, loader)) == stock
    assert [steps for _, _, steps in stock].count(True) == 4
    assert loader.stats().fast_path and loader.stats().batches == len(stock)


@pytest.mark.gpu
def test_our_options_stay_in_force():
    def batches(workers):
        options = {"fields": {"id": Host()}, "device": accelerator.device, "dtype": torch.half}
        loader = pinproto.DataLoader(dataset, 2, True, num_workers=workers, seed=0, **options)
        loader = prepare(accelerator, loader)
        return [*loader, *loader]

    accelerator, dataset = accelerate.Accelerator(), Generated(4, sample)
    for first, second in zip(batches(0), batches(2), strict=True):
        assert first["id"].is_cpu and first["x"].is_cuda and first["x"].dtype is torch.half
        assert first["x"].cpu().equal(second["x"].cpu())


def test_with_a_seed_set_epoch_chooses_the_epoch_and_a_break_does_not_repeat_it():
    def make():
        return prepare(accelerator, pinproto.DataLoader(range(32), 16, shuffle=True, seed=0))

    accelerator = accelerate.Accelerator(cpu=True)
    loader, resumed = make(), make()
    first, second = (next(iter(loader)) for _ in range(2))
    resumed.set_epoch(1)
    assert not first.equal(second) and next(iter(resumed)).equal(second)


def test_with_a_seed_the_ranks_share_out_one_order(monkeypatch):
    class Shuffled(data.Sampler):
        def __iter__(self):
            return iter(torch.randperm(16).tolist())

    seen = []
    for rank in range(2):
        monkeypatch.setattr("pinproto._loader.loader.ranks", lambda rank=rank: (rank, 2))
        batches = data.BatchSampler(Shuffled(), 2, False)
        shard = accelerate.data_loader.BatchSamplerShard(batches, 2, rank)
        seen += torch.cat([*iter(pinproto.DataLoader(range(16), batch_sampler=shard, seed=0))])
    assert sorted(seen) == list(range(16))


def test_with_a_seed_the_ranks_share_out_one_stream(monkeypatch):
    class Shuffled(data.IterableDataset):
        def __iter__(self):
            return iter(torch.randperm(16).tolist())

    settings = accelerate.DataLoaderConfiguration(dispatch_batches=False)
    accelerator, seen = accelerate.Accelerator(cpu=True, dataloader_config=settings), []
    for rank in range(2):
        monkeypatch.setattr("pinproto._loader.loader.ranks", lambda rank=rank: (rank, 2))
        vars(accelerator.state).update(num_processes=2, process_index=rank)
        seen += torch.cat(list(prepare(accelerator, pinproto.DataLoader(Shuffled(), 2, seed=0))))
    assert sorted(seen) == list(range(16))


def test_what_cannot_be_kept_is_refused():
    accelerator = accelerate.Accelerator(cpu=True)
    for loader_class in data.DataLoader, pinproto.StatefulDataLoader:
        with pytest.raises(TypeError, match=r"takes a pinproto\.DataLoader"):
            prepare(accelerator, loader_class(range(4)))
    with pytest.raises(ValueError, match="dispatch_batches=False"):
        prepare(accelerator, pinproto.DataLoader(Stream(), device="cpu", skip=["id"]))


ROWS = [
    {"input_ids": (ids := [(n * k) % 31 for k in range(128)]), "labels": ids, "text": "unused"}
    for n in range(24)
]


def train(trainer_class, dataset, folder, resume=None, **arguments):
    """The losses, and whether each step's batch came in a slot."""

    class Watching(trainer_class):
        def training_step(self, *args, **kwargs):
            in_slots.append(bool(slots() - before))
            return super().training_step(*args, **kwargs)

    in_slots, before = [], slots()
    transformers.set_seed(0)
    config = transformers.GPT2Config(vocab_size=32, n_positions=128, n_embd=8, n_layer=1, n_head=1)
    arguments = {"num_train_epochs": 2, "logging_steps": 1, "use_cpu": True} | arguments
    trainer = Watching(
        transformers.GPT2LMHeadModel(config),
        transformers.TrainingArguments(str(folder), disable_tqdm=True, **arguments),
        train_dataset=dataset,
    )
    trainer.train(resume)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return trainer, losses, in_slots


@pytest.mark.parametrize(
    ("kind", "workers"), [("list", 2), ("arrow", 0), ("arrow", 2), ("stream", 2)]
)
def test_the_trainer_gives_the_stock_losses(kind, workers, tmp_path):
    dataset = ROWS if kind == "list" else datasets.Dataset.from_list(ROWS)
    arguments = {"dataloader_num_workers": workers}
    if kind == "stream":
        dataset, arguments["max_steps"] = dataset.to_iterable_dataset(2), 5
    _, expected, _ = train(transformers.Trainer, dataset, tmp_path, **arguments)
    trainer, losses, in_slots = train(Trainer, dataset, tmp_path, **arguments)
    assert losses == expected and len(losses) >= 5
    assert in_slots[0] == bool(workers)
    stats = trainer.callback_handler.train_dataloader.stats()
    assert stats.batches >= len(losses) and stats.fast_path is (True if workers else None)


def test_the_trainer_resumes_evaluates_and_predicts(tmp_path):
    arguments = {"dataloader_num_workers": 1, "save_steps": 4}
    stock, expected, _ = train(transformers.Trainer, ROWS, tmp_path, **arguments)
    scores = stock.evaluate(ROWS)["eval_loss"], stock.predict(ROWS).predictions.tolist()
    ours, losses, in_slots = train(Trainer, ROWS, tmp_path, tmp_path / "checkpoint-4", **arguments)
    assert losses == expected and len(in_slots) == 2 and in_slots[0]
    assert (ours.evaluate(ROWS)["eval_loss"], ours.predict(ROWS).predictions.tolist()) == scores
    assert ours.callback_handler.eval_dataloader.stats().fast_path


@pytest.mark.gpu
def test_on_a_gpu_the_trainers_loader_uploads(tmp_path):
    arguments = transformers.TrainingArguments(
        str(tmp_path), dataloader_num_workers=1, remove_unused_columns=False
    )
    trainer = Trainer(torch.nn.Linear(1, 1), arguments, train_dataset=ROWS)
    batches = list(trainer.get_train_dataloader().base_dataloader)
    assert all(batch["input_ids"].is_cuda for batch in batches)
    rows = torch.cat([batch["input_ids"].cpu() for batch in batches]).tolist()
    assert sorted(rows) == sorted(row["input_ids"] for row in ROWS)
