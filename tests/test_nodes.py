"""The torchdata nodes: pinning through a map, and exact resumption."""

import itertools
import json
import threading
import time

import pytest
import torch
from torchdata import nodes as stock

from pinproto.nodes import PinMemory, ToDevice

from .support import ROOT, eventually, our_threads, run_python


class Counter(stock.BaseNode):
    def __init__(self, length=10, delay=0):
        super().__init__()
        self.length, self.delay, self.resets = length, delay, 0

    def reset(self, initial_state=None):
        super().reset(initial_state)
        self.resets += 1
        self.index = initial_state["index"] if initial_state else 0

    def next(self):
        time.sleep(self.delay if self.index else 0)
        if self.index == self.length:
            raise StopIteration
        self.index += 1
        return torch.tensor(self.index - 1)

    def get_state(self):
        return {"index": self.index}


def take(node, count=None):
    return [item.item() for item in itertools.islice(node, count)]


NODES = [
    pytest.param(PinMemory, id="PinMemory"),
    pytest.param(lambda source, **options: ToDevice(source, "cpu", **options), id="to cpu"),
    pytest.param(
        lambda s, **options: ToDevice(s, "cuda", **options), id="to cuda", marks=pytest.mark.gpu
    ),
]


@pytest.mark.parametrize("make", NODES)
@pytest.mark.parametrize("frequency", [0, 1, 3])
def test_it_resumes_exactly_again_and_again(make, frequency):
    state, seen = None, []
    for count in 0, 4, 1, 5, 1:
        node = make(source := Counter(), snapshot_frequency=frequency)
        assert source.resets == 0
        node.reset(state)
        seen += take(node, count)
        state = node.state_dict()
    assert seen == list(range(10))
    del node
    assert eventually(lambda: not our_threads())


@pytest.mark.gpu
@pytest.mark.parametrize("make", NODES)
@pytest.mark.parametrize("frequency", [0, 1, 3])
def test_checkpoints_are_the_stock_nodes(make, frequency):
    ours, theirs = (cls(Counter(), snapshot_frequency=frequency) for cls in (make, stock.PinMemory))
    assert take(ours, 4) == take(theirs, 4)
    our_state, their_state = ours.state_dict(), theirs.state_dict()
    assert our_state == their_state
    ours.reset(their_state), theirs.reset(our_state)
    assert take(ours) == take(theirs) == list(range(4, 10))


@pytest.mark.parametrize("make", NODES)
def test_a_released_state_opens(make):
    """The file holds what the first release's `PinMemory` saved after five items of a `Counter`."""
    node = make(Counter(), snapshot_frequency=3)
    state = json.loads((ROOT / "tests/fixtures/node_state_v1.json").read_text())
    node.reset(state)
    assert node.state_dict() == state and take(node) == [5, 6, 7, 8, 9]


@pytest.mark.parametrize("make", NODES)
def test_epochs_under_a_loader(make):
    loader = stock.Loader(make(Counter(3)))
    assert [take(loader, 1), take(loader), take(loader)] == [[0], [0, 1, 2], [0, 1, 2]]


def test_a_reset_waits_for_a_slow_source():
    node = PinMemory(source := Counter(3, delay=0.7))
    assert take(node, 1) == [0]
    time.sleep(0.05)
    source.delay = 0
    node.reset()
    time.sleep(0.7)
    assert take(node) == [0, 1, 2]


@pytest.mark.simulator
@pytest.mark.parametrize(("given", "index"), [("", 1), ("cuda", 1), ("cuda:0", 0)])
def test_the_map_runs_in_the_background_with_its_device_selected(given, index):
    def observe(item, device):
        return (
            device,
            torch.cuda.current_device(),
            threading.current_thread() is threading.main_thread(),
        )

    threads = torch.get_num_threads()
    with torch.cuda.device(1):
        assert next(PinMemory(Counter(), given, pin_memory_map=observe)) == (
            torch.device("cuda", index),
            index,
            False,
        )
    assert torch.get_num_threads() == threads and next(PinMemory(Counter())).is_pinned()


def test_it_runs_without_a_gpu():
    run_python(
        """
        import torch, pinproto
        from torchdata.nodes import IterableWrapper
        x = torch.ones(1)
        assert next(pinproto.nodes.PinMemory(IterableWrapper([x]))) is x
        node = pinproto.nodes.PinMemory(IterableWrapper([x]), pin_memory_map=lambda _, d: d)
        assert list(node) == [torch.device("cpu")]
        """,
        cuda=False,
    )


@pytest.mark.parametrize(
    ("raised", "arrives"), [(KeyError, KeyError), (StopIteration, RuntimeError)]
)
def test_an_error_of_the_map_arrives_in_order(raised, arrives):
    def pin(item, device):
        if item == 2:
            raise raised
        return item

    node = PinMemory(Counter(), pin_memory_map=pin)
    assert take(node, 2) == [0, 1]
    with pytest.raises(arrives):
        next(node)
    assert node.state_dict()["snapshot"] == {"index": 2}


def test_bad_input():
    with pytest.raises(TypeError, match="IterableWrapper"):
        PinMemory([1])
    with pytest.raises(ValueError, match="snapshot_frequency"):
        PinMemory(Counter(), snapshot_frequency=-1)
    with pytest.raises(ValueError, match="not a state of this node"):
        PinMemory(Counter()).reset({"index": 3})
    with pytest.raises(ValueError, match="has only 2"):
        PinMemory(Counter()).reset({"snapshot": {"index": 8}, "steps_since_snapshot": 5})
