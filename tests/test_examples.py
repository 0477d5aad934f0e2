"""The examples, and the code in the README and the docs, run as written."""

import os
import re
import runpy
import sys

import pytest
import torch

import pinproto

from . import cudasim
from .support import ROOT, run

PAGES = [
    p for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in p.read_text()
]


@pytest.fixture(scope="module")
def detector():
    pytest.importorskip("torchvision")
    from examples import train_detector

    return train_detector


@pytest.mark.parametrize("name", ["protocols", "movable", "register"])
def test_a_way_to_plug_in(name, capsys):
    runpy.run_path(str(ROOT / f"examples/extend_{name}.py"), run_name="__main__")
    assert "  meta  " in capsys.readouterr().out


def included(block):
    """The block, or the file that it shows. Other tests run those that need a launcher or setup."""
    if not (match := re.match(r'--8<-- "([^":]+)', block)):
        return block
    return (ROOT / match[1]).read_text() if "/extend_" in match[1] else ""


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_on_a_page(page, tmp_path):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    code = "\n".join(map(included, blocks))
    assert "pinproto" in code
    for package in set(re.findall(r"^(?:from|import) (\w+)", code, re.MULTILINE)):
        pytest.importorskip(package)
    (script := tmp_path / "page.py").write_text(
        f"import sys\nsys.path.insert(0, {str(ROOT)!r})\nimport tests.backend\n{code}"
    )
    assert "pinproto" not in run([sys.executable, str(script)]).stderr


def test_the_main_example_as_the_readme_runs_it(detector):
    output = run([sys.executable, "examples/train_detector.py", "--steps", "2"]).stdout
    assert re.search(r"step 2: loss \d+\.\d+, BoundingBoxes XYXY \(120, 1\d\d\)", output)
    assert len(re.findall(r"\d+\.png: \d+ boxes found, [123] labelled", output)) == 4


@pytest.mark.gpu
@pytest.mark.parametrize("use_nodes", [False, True])
def test_the_detector_trains_on_the_gpu(detector, use_nodes, tmp_path, capsys):
    detector.draw_images(tmp_path, 2)
    (tmp_path / "1.txt").unlink()  # an image with no boxes
    detector.train(detector.BoxFolder(tmp_path), 1, use_nodes)
    assert re.search(
        r"loss \d+\.\d+, BoundingBoxes XYXY \(120, 1\d\d\) on cuda", capsys.readouterr().out
    )


@pytest.mark.simulator
@pytest.mark.parametrize(("pipeline", "copies"), [("from_nodes", 8 + 2), ("from_loader", 1)])
def test_the_pipeline_coalesces_and_keeps_the_boxes(detector, pipeline, copies, tmp_path):
    detector.draw_images(tmp_path, 8)
    with cudasim.counting() as used:
        (batch,) = getattr(detector, pipeline)(
            detector.BoxFolder(tmp_path), 8, torch.device("cuda")
        )
    assert (used.h2d, used.h2d_pageable) == (copies, 0)  # for 24 tensors
    for sample in pinproto.uncollate(batch, detector.FIELDS):
        boxes, size = sample.target["boxes"], (120, 160 + 4 * (int(sample.name[0]) % 4))
        assert boxes.is_cuda and boxes.format.name == "XYXY"
        assert boxes.canvas_size == sample.image.shape[1:] == size
        assert torch.allclose(boxes.cpu()[:, 2:] - boxes.cpu()[:, :2], torch.tensor(40.0))


def test_a_bad_label_file_is_named(detector, tmp_path):
    detector.draw_images(tmp_path, 2)
    (tmp_path / "1.txt").write_text("0 0.5 0.5\n")
    with pytest.raises(SystemExit, match=r"1\.txt: each line must hold five numbers"):
        detector.BoxFolder(tmp_path)


def test_the_language_models_batches():
    from examples import language_model as example

    def first(fields):
        return {key: value.tolist() for key, value in example.first_batch(fields).items()}

    right, left, packed = map(first, [*map(example.padded, ["right", "left"]), example.PACKED])
    assert right["input_ids"] == [[5, 6, 7, 0], [8, 9, 0, 0]]
    assert left["labels"] == [[-100, -100, 6, 7], [-100, -100, -100, 9]]
    assert left["attention_mask"] == [[0, 1, 1, 1], [0, 0, 1, 1]]
    assert (packed["input_ids"], packed["cu_seqlens"]) == ([5, 6, 7, 8, 9], [0, 3, 5])


@pytest.mark.parametrize("size", [1, 2, 3])
def test_accumulated_gradients_are_the_whole_batchs(size):
    from examples import vision_language as example

    samples = [example.sample(patches, 3) for patches in (4, 0, 9, 1)]
    model, batch = example.Model(), pinproto.collate(samples, example.FIELDS)
    (model(**batch) / 12).backward()
    whole = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    torch.testing.assert_close(example.gradients(model, batch, size), whole)


def test_evaluation_under_torchrun():
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    local = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
    output = run([*launch, "examples/evaluate.py"], env=os.environ | local).stdout
    assert output.splitlines() == [f"{i}.png: {i} boxes" for i in (0, 2, 4, 1, 3)]
