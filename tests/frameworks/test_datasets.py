"""A streaming dataset from `datasets` resumes exactly, in this epoch and the later ones."""

import itertools
import json

import pytest
import torch

import pinproto
from pinproto import StatefulDataLoader
from pinproto._loader import stateful

from ..support import slots
from ..test_stateful import assert_resumes_everywhere, stored

datasets = pytest.importorskip("datasets")


@pytest.fixture(scope="module")
def stream(tmp_path_factory):
    """Makes a stream over four files, of different lengths."""
    folder, ids = tmp_path_factory.mktemp("shards"), itertools.count()
    for number, rows in enumerate([3, 5, 2, 4]):
        lines = (json.dumps({"id": next(ids)}) + "\n" for _ in range(rows))
        (folder / f"{number}.jsonl").write_text("".join(lines))
    files = sorted(map(str, folder.iterdir()))
    return lambda: datasets.IterableDataset.from_json(files, cache_dir=str(folder / "cache"))


def ids(rows):
    return [row["id"] for row in rows]


STEPS = {
    "plain": lambda rows: rows,
    "buffer": lambda rows: rows.shuffle(seed=0, buffer_size=4).map(lambda row: row),
    "joined": lambda rows: datasets.concatenate_datasets([rows.shard(2, 0), rows.shard(2, 1)]),
    "filtered": lambda rows: rows.map(lambda rows: rows, batched=True, batch_size=2).filter(
        lambda row: row["id"] != 4
    ),
}
EPOCHS = {
    "never set": lambda loader, epoch: None,
    "on the loader": lambda loader, epoch: loader.set_epoch(epoch),
    "on the dataset": lambda loader, epoch: loader.dataset.set_epoch(epoch),
}


@pytest.mark.parametrize(
    ("steps", "epochs", "options"),
    [
        *((steps, "on the loader", {}) for steps in ("plain", "buffer", "filtered")),
        ("joined", "never set", {"num_workers": 2}),
        ("plain", "never set", {}),
        ("plain", "never set", {"seed": 0}),
        ("buffer", "on the dataset", {}),
        ("plain", "never set", {"num_workers": 2, "persistent_workers": True}),
        ("buffer", "never set", {"num_workers": 2, "persistent_workers": True, "seed": 0}),
        ("plain", "on the dataset", {"num_workers": 2}),
    ],
)
def test_a_resume_gives_the_rest_and_the_later_epochs(stream, steps, epochs, options):
    assert_resumes_everywhere(
        lambda: StatefulDataLoader(STEPS[steps](stream()), 3, collate_fn=ids, **options),
        step=7 if "num_workers" in options else 2,
        before_pass=EPOCHS[epochs],
    )


def test_with_a_seed_each_pass_has_a_new_order(stream):
    loader = StatefulDataLoader(STEPS["buffer"](stream()), 14, collate_fn=ids, seed=0)
    (first,), (second,) = loader, loader
    assert first != second and sorted(first) == sorted(second) == list(range(14))


def test_without_a_buffer_earlier_rows_are_not_processed_again(stream):
    def make():
        rows = stream().map(lambda row: processed.append(row["id"]) or row)
        return StatefulDataLoader(rows, 3, collate_fn=ids)

    processed = []
    list(itertools.islice(first := make(), 3))
    (second := make()).load_state_dict(stored(first.state_dict()))
    processed.clear()
    assert [*itertools.chain(*second)] == processed and len(processed) == 5


@pytest.mark.parametrize("workers", [0, 2])
def test_a_rank_that_is_given_the_state_of_rank_0_keeps_its_own_place(stream, workers, monkeypatch):
    def make(rank):
        rows = stream().shard(2, rank, contiguous=False)
        return StatefulDataLoader(rows, 1, collate_fn=ids, num_workers=workers)

    list(itertools.islice(first := make(0), 4))
    state, expected = first.state_dict(), list(make(1))[4:]
    monkeypatch.setattr(stateful, "ranks", lambda: (1, 2))
    (second := make(1)).load_state_dict(state)
    assert list(second) == expected


def test_the_recipe_gives_the_stock_losses(stream):
    def losses(loader_class, **options):
        rows = STEPS["buffer"](stream()).map(lambda row: {"x": torch.full((5000,), row["id"] / 9)})
        loader, weight = loader_class(rows, 3, num_workers=2, **options), torch.tensor(1.0)
        for epoch in range(2):
            rows.set_epoch(epoch)
            for batch in loader:
                assert loader_class is not StatefulDataLoader or slots()
                weight -= 0.1 * (loss := (weight * batch["x"]).mean())
                yield loss.item()
        assert loader_class is not StatefulDataLoader or loader.stats().fast_path

    stock = list(losses(torch.utils.data.DataLoader))
    assert list(losses(pinproto.StatefulDataLoader, device="cpu", seed=0)) == stock
