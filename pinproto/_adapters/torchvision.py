"""TVTensors and `ImageList`, whose parts are their attributes."""

from __future__ import annotations

from .. import register


def register_types() -> None:
    register("torchvision.tv_tensors.TVTensor")
    register("torchvision.models.detection.image_list.ImageList")
