"""MONAI's transforms own their generators, which the loader must seed."""

import itertools

import numpy as np
import pytest
import torch
from torch.utils import data

import pinproto
from pinproto.frameworks.monai import collate

from ..support import Generated, slots

monai = pytest.importorskip("monai")
transforms = monai.transforms


def noise():
    steps = [transforms.RandGaussianNoised("x", prob=1), transforms.RandAffined("x", None, 0.5, 1)]
    return transforms.Compose(steps).set_random_state(0)


def blank():
    return {"x": torch.zeros(1, 4, 4)}


def plain():
    return monai.data.Dataset([blank() for _ in range(6)], noise())


class ByName(data.Dataset):
    """MONAI's own loader does not look into a dict."""

    def __init__(self):
        self.transforms = {"train": noise()}

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return self.transforms["train"](blank())


class InAHelper(ByName):
    augment = noise()

    def __getitem__(self, index):
        return self.views()[0]

    def views(self):
        return [self.augment(blank()) for _ in range(2)]


class Stream(monai.data.IterableDataset):
    def __init__(self):
        super().__init__([blank() for _ in range(6)], noise())


def in_a_closure():
    augment = noise()
    return Generated(6, lambda _: augment(blank()))


DATASETS = {
    "plain": plain,
    "nested": lambda: data.Subset(
        data.ConcatDataset([Generated(0, int)] * 70 + [plain()]), range(6)
    ),
    "by name": ByName,
    "helper": InAHelper,
    "closure": in_a_closure,
    "stream": Stream,
}


def sums(samples):
    return [sample["x"].sum().item() for sample in samples]


def epochs(dataset, loader_class=pinproto.DataLoader, **options):
    loader = loader_class(dataset, 2, collate_fn=sums, **options)
    return [value for batch in [*loader, *loader] for value in batch]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {"num_workers": 2}) for kind in DATASETS),
        ("plain", {}),
        ("plain", {"num_workers": 2, "persistent_workers": True}),
        ("plain", {"num_workers": 2, "worker_init_fn": int}),
        ("stream", {"num_workers": 2, "seed": 0}),
        ("stream", {"num_workers": 2, "loader_class": pinproto.StatefulDataLoader}),
    ],
)
def test_no_two_workers_or_epochs_augment_alike(kind, options):
    assert len(set(epochs(DATASETS[kind](), **options))) == 12


def test_with_a_seed_the_workers_do_not_matter_and_a_resume_is_exact():
    dataset = plain()
    before = dataset.transform.transforms[0].R.get_state()
    expected = epochs(dataset, seed=0)
    np.testing.assert_equal(dataset.transform.transforms[0].R.get_state(), before)
    assert len(set(expected)) == 12 and epochs(dataset, seed=0, num_workers=2) == expected
    first, second = (
        pinproto.StatefulDataLoader(plain(), 2, collate_fn=sums, seed=0, num_workers=workers)
        for workers in (0, 1)
    )
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert [*itertools.chain(*second, *second)] == expected[2:]


def test_an_image_and_its_mask_are_still_changed_alike():
    images = [torch.arange(16.0).view(1, 4, 4)] * 6
    crops = [transforms.Compose([transforms.RandSpatialCrop(2)]) for _ in range(2)]
    dataset = monai.data.ArrayDataset(images, crops[0], images, crops[1])
    for options in {"seed": 0}, {"num_workers": 1}:
        (pairs,) = pinproto.DataLoader(dataset, 6, collate_fn=list, **options)
        assert all(image.equal(mask) for image, mask in pairs)
        assert len({image.sum().item() for image, _ in pairs}) > 1


def test_the_workers_of_a_shuffle_buffer_still_agree_on_their_shares():
    dataset = monai.data.ShuffleBuffer(range(20), buffer_size=5)
    loader = pinproto.DataLoader(dataset, 2, num_workers=2, seed=0)
    assert sorted(torch.cat(list(loader))) == list(range(20))


@pytest.mark.parametrize("patches", [False, True])
def test_the_recipe_gives_the_losses_of_monais_loader(patches):
    steps = [transforms.EnsureTyped("x"), transforms.RandGaussianNoised("x", prob=1)]
    steps += [transforms.RandSpatialCropSamplesd("x", 64, 2)] if patches else []
    images = [{"x": torch.full((1, 80, 80), n / 9)} for n in range(6)]
    dataset = monai.data.Dataset(images, transforms.Compose(steps))

    def losses(loader):
        torch.manual_seed(0)
        model = torch.nn.Conv2d(1, 1, 3)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in itertools.chain(loader, loader):
            assert type(loader) is not pinproto.DataLoader or slots()
            (loss := model(batch["x"]).square().mean()).backward()
            optimizer.step()
            yield loss.item(), len(monai.data.decollate_batch(batch))

    options = {"batch_size": 2, "shuffle": True, "num_workers": 2}
    ours = pinproto.DataLoader(dataset, collate_fn=collate if patches else None, **options)
    assert list(losses(ours)) == list(losses(monai.data.DataLoader(dataset, **options)))
    assert ours.stats().fast_path
