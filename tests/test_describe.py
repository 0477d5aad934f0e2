"""`describe`, as data and as text."""

import collections
import dataclasses

import numpy as np
import pytest
import torch

import pinproto


class Tracker:
    def __init__(self):
        self.state = {"h": torch.zeros(4)}


class OnlyMoves(Tracker):
    def to(self, device):
        pytest.fail("describe must move nothing")


@dataclasses.dataclass
class Target:
    boxes: torch.Tensor


def batch():
    return {
        "targets": [Target(torch.zeros(1 + i % 2, 4)) for i in range(50)],
        "ids": list(range(100_000)),
        "tracker": Tracker(),
        "own": OnlyMoves(),
    }


def test_as_data():
    report = pinproto.describe(batch())
    part = report['batch["targets"][3].boxes']
    assert (part.type, part.dtype, part.shape, part.nbytes) == ("Tensor", torch.float, (2, 4), 32)
    assert (part.device, part.pinned, part.rule) == (torch.device("cpu"), False, "tensor")
    assert report['batch["targets"][3]'].rule == "dataclass" and report.root.nbytes == 1232
    assert [(p.path, p.not_moved, p.not_pinned) for p in report.hidden] == [
        ('batch["tracker"].state["h"]', True, True),
    ]
    assert dataclasses.asdict(report)["root"]["children"][1]["length"] == 100_000


def test_as_text():
    assert repr(pinproto.describe(batch())).splitlines() == [
        "batch  dict  1.2 kB  (mapping)",
        '├── ["targets"]  list  1.2 kB  (sequence)',
        "│   ├── [0]  Target  16 bytes  (dataclass)",
        "│   │   └── .boxes  Tensor  float32[1, 4]  16 bytes  cpu, not pinned  (tensor)",
        "│   └── … 49 more like it, to [49]  1.2 kB",
        '├── ["ids"]  list  100,000 plain values  (sequence)',
        '├── ["tracker"]  Tracker  16 bytes  (passed through)',
        '│   └── .state["h"]  Tensor  float32[4]  16 bytes  cpu, not pinned  hidden from to and pin_memory',  # noqa: E501
        '└── ["own"]  OnlyMoves  16 bytes  (to: OnlyMoves.to(); pin_memory: attributes)',
        "    └── .state  dict  16 bytes  (to: OnlyMoves.to(); pin_memory: mapping)",
        '        └── ["h"]  Tensor  float32[4]  16 bytes  cpu, not pinned  (to: OnlyMoves.to(); pin_memory: tensor)',  # noqa: E501
        "To reach the tensors in Tracker, call pinproto.register(Tracker).",
    ]


def test_folding_never_hides_the_odd_one_out():
    items = [torch.ones(1)] * 200
    items[120] = items[120].to("meta")
    text = repr(pinproto.describe(items))
    assert "[120]" in text and "meta" in text and len(text.splitlines()) == 6
    unlike = [torch.ones(1), "a"] * 100 + [Tracker()]
    assert "[200]  Tracker" in (text := repr(pinproto.describe(unlike))) and text.count("\n") < 30


def test_in_a_notebook_keys_are_escaped():
    html = pinproto.describe({"<b>[red]": torch.ones(1)})._repr_html_()
    assert html.startswith("<pre") and "&lt;b&gt;[red]" in html


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_paths_read_as_users_index():
    rows = [torch.ones(2, 3), torch.ones(1, 3)]
    nested = [
        torch.nested.nested_tensor(rows, layout=layout) for layout in (torch.jagged, torch.strided)
    ]
    report = pinproto.describe(collections.UserDict(nested=nested, sparse=torch.eye(2).to_sparse()))
    assert report['batch["nested"][0]'].shape == (2, None, 3)
    assert report['batch["nested"][0].offsets()'].nbytes == 24
    assert report['batch["nested"][1]'].nbytes == 36 and report['batch["sparse"]'].nbytes == 40


@pytest.mark.gpu
def test_it_tells_pinned_from_moved():
    x = torch.ones(1)
    parts = pinproto.describe([x, x.pin_memory(), x.cuda()]).root.children
    assert [(p.device.type, p.pinned) for p in parts] == [
        ("cpu", False),
        ("cpu", True),
        ("cuda", None),
    ]


def test_what_only_pinning_misses():
    @dataclasses.dataclass
    class Outer(OnlyMoves):
        inner: object

    (hidden,) = pinproto.describe([Outer(Tracker())]).hidden
    assert (hidden.path, hidden.not_moved, hidden.not_pinned) == (
        'batch[0].inner.state["h"]',
        False,
        True,
    )
    assert len(pinproto.describe(torch.nn.LazyLinear(2)).hidden) == 2


def test_numpy_arrays_are_sized_and_stay_on_the_host():
    report = pinproto.describe({"a": np.zeros((2, 3), np.float32), "many": [np.zeros(1)] * 20})
    assert report.root.nbytes == 24 + 160 and report['batch["a"]'].shape == (2, 3)
    assert "ndarray  float32[2, 3]  24 bytes  (stays on the host)" in repr(report)
    assert not report.hidden
