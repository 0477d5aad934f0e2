import pytest
import torch
from torch.utils.data import DataLoader

import pinproto

torchvision = pytest.importorskip("torchvision")
tv = pytest.importorskip("torchvision.tv_tensors")


def boxes():
    return tv.BoundingBoxes(torch.rand(2, 4), format="XYWH", canvas_size=(9, 9))


class Depth(tv.TVTensor):
    pass


EXAMPLES = [
    boxes(),
    tv.Image(torch.rand(3, 2, 2)),
    tv.Mask(torch.ones(2, 2).bool()),
    tv.Video(torch.rand(1, 3, 2, 2)),
]
EXAMPLES += [torch.rand(2).as_subclass(Depth)]
if hasattr(tv, "KeyPoints"):
    EXAMPLES += [tv.KeyPoints(torch.rand(2, 2), canvas_size=(9, 9))]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: type(example).__name__)
@pytest.mark.parametrize("return_type", ["Tensor", "TVTensor"])
def test_tv_tensors_with_user_attributes(example, return_type, conforms):
    example.camera, example.scores = "left", torch.rand(2)
    with tv.set_return_type(return_type):
        conforms(example, workers=return_type == "Tensor")  # torchvision cannot pickle otherwise


def test_image_list(conforms):
    conforms(torchvision.models.detection.image_list.ImageList(torch.rand(1, 3, 4, 4), [(4, 4)]))


@pytest.mark.gpu
def test_pinning_keeps_what_the_stock_loader_strips():
    source = boxes()
    source.camera = "left"
    options = {"batch_size": None, "pin_memory": True}
    (stock,), (ours,) = DataLoader([source], **options), pinproto.DataLoader([source], **options)
    assert not hasattr(stock, "camera")
    assert (type(stock) is torch.Tensor) == torchvision.__version__.startswith("0.21")
    assert ours.is_pinned() and type(ours) is tv.BoundingBoxes and vars(ours) == vars(source)


def test_map_tensors_keeps_what_a_transform_sets():
    source = boxes()
    source.camera = "left"
    resize = pytest.importorskip("torchvision.transforms.v2").Resize((18, 18))
    resized, doubled = (pinproto.map_tensors(fn, [source])[0] for fn in (resize, lambda t: t * 2))
    assert (resized.canvas_size, resized.camera) == ((18, 18), "left")
    assert type(doubled) is tv.BoundingBoxes and doubled.canvas_size == (9, 9)
