"""TVTensors and `ImageList`, whose parts are their attributes."""

from __future__ import annotations

from .. import register
from ..fields import PerSample

_IMAGE_LIST = "torchvision.models.detection.image_list.ImageList"


def register_types() -> None:
    register("torchvision.tv_tensors.TVTensor")
    register(_IMAGE_LIST)
    register(_IMAGE_LIST, fields={("image_sizes",): PerSample()})
