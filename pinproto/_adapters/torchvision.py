"""TVTensors and `ImageList`."""

from __future__ import annotations

from torchvision.models.detection.image_list import ImageList
from torchvision.tv_tensors import TVTensor

from .._tree.attributes import by_attributes
from .._tree.methods import Operation
from .._tree.rule import Rule
from .._tree.tensors import labelled_tensor


def find(cls: type, base: type, operation: Operation) -> Rule | None:
    if base is TVTensor:
        return labelled_tensor(cls, "TVTensor adapter")
    if base is ImageList:
        return by_attributes(cls, "ImageList adapter")
    return None
