import pytest
import torch

import pinproto

from ..support import GPU

td = pytest.importorskip("tensordict")


def nested(device=None):
    items = {"x": torch.rand(2, 3), "next": {"y": torch.arange(2)}, "empty": {}, "text": "s"}
    return td.TensorDict(items, batch_size=[2], device=device)


@td.tensorclass
class Decorated:
    x: torch.Tensor
    name: str

    def __post_init__(self):
        self.x = self.x + 1


class Inherited(td.TensorClass):
    x: torch.Tensor


class Typed(td.TypedTensorDict):
    x: torch.Tensor


EXAMPLES = {
    "typed": lambda: Typed(x=torch.rand(2), batch_size=[2]),
    "no device": nested,
    "on the cpu": lambda: nested("cpu"),
    "decorated": lambda: Decorated(torch.rand(2), "n", batch_size=[2]),
    "inherited": lambda: Inherited(torch.rand(2), batch_size=[2]),
    "holding a tensorclass": lambda: td.TensorDict(inner=Inherited(torch.rand(2)), device="cpu"),
    "lazy stack": lambda: td.lazy_stack([nested(), nested()], 1),
}


@pytest.mark.parametrize("make", EXAMPLES.values(), ids=EXAMPLES)
def test_conforms(make, conforms):
    conforms(make(), caches="_last_op")


@pytest.mark.parametrize("device", ["meta", GPU])
@pytest.mark.parametrize("make", EXAMPLES.values(), ids=EXAMPLES)
def test_it_reads_as_after_its_own_to(make, device):
    example = make()
    ours, own = pinproto.to(example, device), example.to(pinproto.to(torch.ones(1), device).device)
    assert (type(ours), ours.device, ours.batch_size) == (type(own), own.device, own.batch_size)
    assert {k: v.device for k, v in ours.items(True)} == {k: v.device for k, v in own.items(True)}


def test_names_and_lock_survive_and_consolidation_does_not_go_stale():
    example = nested("cpu").refine_names("time").consolidate()
    moved = pinproto.to(example, "meta")
    assert moved.names == ["time"] and moved.is_locked and not moved.is_consolidated()


@pytest.mark.parametrize("name", ["x", "y", "next"])
def test_a_skipped_entry_leaves_it_without_one_device(name):
    moved = pinproto.to(nested("cpu"), "meta", skip=name)
    assert moved.device is None and moved["x"].is_cpu != moved["next", "y"].is_cpu


@pytest.mark.gpu
def test_record_stream_takes_a_second_stream():
    example = nested()
    moved = pinproto.to(example, "cuda")
    for _ in range(2):  # its own method raises the second time
        pinproto.record_stream(moved, torch.cuda.Stream())
    assert torch.equal(moved["x"].cpu(), example["x"])


def test_a_moved_memory_map_is_an_ordinary_tensor(tmp_path):
    moved = pinproto.to(td.TensorDict(x=torch.ones(3)).memmap(tmp_path), "cpu", dtype=torch.half)
    assert type(moved["x"]) is torch.Tensor and not vars(moved["x"]) and moved["x"].eq(1).all()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_result_shares_no_collection_with_the_input(device):
    example = nested().lock_()
    moved = pinproto.to(example, device, skip="next").unlock_()
    moved["next", "z"] = moved["empty", "z"] = torch.ones(2)
    assert set(example.unlock_().keys(True, True)) == {"x", ("next", "y")}


def test_a_stack_whose_members_differ():
    full, partial, empty = (
        td.TensorDict(dict.fromkeys(keys, torch.ones(1)), device="cpu") for keys in ("ab", "a", "")
    )
    assert pinproto.to(td.lazy_stack([full, empty]), "meta").device.type == "meta"
    moved = pinproto.to(td.lazy_stack([full, partial]), "meta", skip="b")
    assert moved.device is None and moved[0]["b"].is_cpu and moved[1]["a"].is_meta


def test_a_tensor_inside_a_non_tensor_entry():
    example = td.TensorDict(x=torch.ones(1), extra=td.NonTensorData([torch.ones(1)]))
    moved = pinproto.to(example, "meta")
    assert moved.device.type == "meta" and moved["extra"][0].is_meta


def test_a_to_that_belongs_to_no_module_is_not_taken_for_tensordicts():
    def to(self, device):
        return "own"

    to.__module__ = None
    pinproto.to(td.TensorDict(), "cpu")  # loads the adapter
    assert pinproto.to(type("Generated", (), {"to": to})(), "meta") == "own"


@pytest.mark.parametrize("step", [1, -1])
def test_a_subclass_in_only_some_samples_is_refused(step):
    labelled = torch.ones(1).as_subclass(type("Labelled", (torch.Tensor,), {}))
    samples = [td.TensorDict(a=value) for value in (torch.ones(1), labelled)]
    with pytest.raises(TypeError, match="mixed types"):
        pinproto.collate(samples[::step])
