"""Trains a torchvision detector for a few steps, on the GPU if there is one, and shows results.

With no folder it draws its own images. In a folder, each image has YOLO labels (one line of
`class x_centre y_centre width height` per box, in fractions of the image) in a .txt file of the
same name, beside it or in a sibling `labels` folder.
"""

import argparse
import itertools
import random
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageDraw
from torchvision import tv_tensors
from torchvision.io import decode_image
from torchvision.models.detection import ssdlite320_mobilenet_v3_large
from torchvision.transforms import v2

import pinproto
from pinproto.fields import PerSample


@dataclass
class Sample:
    """One image, or a batch of them, in which each field is a list."""

    name: Any
    image: Any
    target: Any
    prediction: Any = None


FIELDS = {"image": PerSample(), "target": PerSample(), "prediction": PerSample()}
TRANSFORMS = v2.Compose(
    [
        v2.ConvertBoundingBoxFormat("XYXY"),
        v2.RandomHorizontalFlip(),
        v2.ClampBoundingBoxes(),
        v2.SanitizeBoundingBoxes(),
        v2.ToDtype(torch.float, scale=True),
    ]
)


class BoxFolder(torch.utils.data.Dataset[Sample]):
    def __init__(self, folder: Path) -> None:
        suffixes = {".jpg", ".jpeg", ".png", ".webp"}
        self.files = sorted(p for p in folder.rglob("*") if p.suffix.lower() in suffixes)
        if len(self.files) < 2:
            raise SystemExit(f"{folder} must hold at least two images")
        self.rows = [read_labels(file) for file in self.files]
        self.classes = 2 + int(torch.cat([torch.zeros(1, 5), *self.rows])[:, 0].max())

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Sample:
        image = tv_tensors.Image(decode_image(str(self.files[index]), mode="RGB"))
        height, width = image.shape[-2:]
        rows = self.rows[index]
        pixels = rows[:, 1:] * torch.tensor([width, height] * 2)
        boxes = tv_tensors.BoundingBoxes(pixels, format="CXCYWH", canvas_size=(height, width))
        target = {"boxes": boxes, "labels": 1 + rows[:, 0].long()}  # 0 is the background
        return Sample(self.files[index].name, *TRANSFORMS(image, target))


def read_labels(image: Path) -> torch.Tensor:
    in_labels = Path(*("labels" if part == "images" else part for part in image.parts))
    for file in image.with_suffix(".txt"), in_labels.with_suffix(".txt"):
        if file.exists():
            rows = [
                line.split() for line in file.read_text("utf-8-sig").splitlines() if line.strip()
            ]
            try:
                return torch.tensor([list(map(float, row)) for row in rows]).view(len(rows), 5)
            except (ValueError, RuntimeError):
                raise SystemExit(f"{file}: each line must hold five numbers") from None
    return torch.zeros(0, 5)


def draw_images(folder: Path, count: int = 16) -> None:
    draws = random.Random(0)
    for index in range(count):
        width = 160 + 4 * (index % 4)
        image, lines = Image.new("RGB", (width, 120), "white"), []
        for _ in range(draws.randint(1, 3)):
            kind, x, y = draws.randrange(2), draws.randint(25, 135), draws.randint(25, 95)
            pen = ImageDraw.Draw(image)
            (pen.rectangle, pen.ellipse)[kind](
                (x - 20, y - 20, x + 20, y + 20), ("red", "blue")[kind]
            )
            lines.append(f"{kind} {x / width} {y / 120} {40 / width} {40 / 120}\n")
        image.save(folder / f"{index}.png")
        (folder / f"{index}.txt").write_text("".join(lines))


def from_loader(dataset: BoxFolder, size: int, device: torch.device) -> Iterable[Sample]:
    return pinproto.DataLoader(
        dataset, size, shuffle=True, drop_last=True, num_workers=1, fields=FIELDS, device=device
    )


def from_nodes(dataset: BoxFolder, size: int, device: torch.device) -> Iterable[Sample]:
    from torchdata import nodes

    node = nodes.MapStyleWrapper(dataset, torch.utils.data.RandomSampler(dataset))
    node = nodes.Mapper(nodes.Batcher(node, size), partial(pinproto.collate, fields=FIELDS))
    for batch in nodes.Loader(pinproto.nodes.PinMemory(node, device)):
        yield pinproto.to(batch, device, non_blocking=True)


def train(dataset: BoxFolder, steps: int, use_nodes: bool) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=dataset.classes)
    optimizer = torch.optim.SGD(model.to(device).parameters(), lr=1e-3, momentum=0.9)
    epoch = from_nodes if use_nodes else from_loader
    batches = (b for _ in itertools.count() for b in epoch(dataset, min(4, len(dataset)), device))
    for step, batch in enumerate(itertools.islice(batches, steps), 1):
        loss = sum(model(batch.image, batch.target).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        boxes = batch.target[0]["boxes"]
        about = f"{type(boxes).__name__} {boxes.format.name} {boxes.canvas_size} on {boxes.device}"
        print(f"step {step}: loss {loss.item():.2f}, {about}")
    show_results(model.eval(), next(batches))


@torch.no_grad()
def show_results(model: torch.nn.Module, batch: Sample) -> None:
    predicted = replace(batch, prediction=model(batch.image))
    for result in pinproto.uncollate(pinproto.to(predicted, "cpu"), FIELDS):
        found, wanted = (result.prediction["scores"] > 0.5).sum(), len(result.target["boxes"])
        print(f"{result.name}: {found} boxes found, {wanted} labelled")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--nodes", action="store_true", help="use torchdata nodes, not the loader")
    args = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        if args.folder is None:
            draw_images(Path(scratch))
        train(BoxFolder(args.folder or Path(scratch)), args.steps, args.nodes)


if __name__ == "__main__":
    main()
