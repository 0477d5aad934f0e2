"""Rule 7, and bad input: an error names its cause and its place."""

import dataclasses

import pytest
import torch

import pinproto

from .support import GPU, run_python

X = torch.ones(2)


@dataclasses.dataclass
class Target:
    boxes: object


def fail(*args):
    raise KeyError("inside")


def broken(split=vars, join=fail):
    obj = pinproto.register(type("Broken", (), {}), split=split, join=join)()
    obj.x = X
    return obj


class Raises:
    def to(self, device):
        fail()


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (Raises, KeyError, "inside"),
        (lambda: broken(split=fail), KeyError, "inside"),
        (lambda: broken(join=fail), KeyError, "inside"),
        (lambda: broken(split=lambda obj: [obj.x]), TypeError, "Broken must return a mapping"),
        (lambda: broken(join=lambda obj, parts: None), TypeError, "Broken returned None"),
        (lambda: torch.empty(2, device="meta"), NotImplementedError, "meta"),
    ],
)
def test_the_original_error_arrives_with_its_path(make, error, message, device):
    target = Target(bad := make())
    batch = {"images": [X] * 9, "targets": (X, X, X, target)}
    with pytest.raises(error, match=message) as caught:
        pinproto.to(batch, device)
    assert caught.value.__notes__ == ['at batch["targets"][3].boxes']
    assert target.boxes is bad and all(t is X for t in batch["images"])


@pytest.mark.parametrize(
    "operation", [pinproto.to, pinproto.pin_memory, lambda b, _: pinproto.describe(b)]
)
def test_a_cycle_is_named(operation):
    target = Target([X])
    target.boxes += [target, target]
    with pytest.raises(
        ValueError, match=r'cycle: batch\["t"\].boxes\[1\] refers back to batch\["t"\]$'
    ):
        operation({"t": target}, "cpu")


def test_nesting_stops_past_100_levels():
    batch = X
    for level in range(100):
        batch = [batch] if level % 2 else Target(batch)
    assert pinproto.to(batch, "meta") is not batch
    with pytest.raises(ValueError, match=r"past 100 levels, at batch\[0\]\[0\].boxes"):
        pinproto.to([batch], "meta")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pinproto.to([], "gpu"), ValueError, "unknown device 'gpu'"),
        (lambda: pinproto.pin_memory([], "cuda:x"), ValueError, "unknown device"),
        (lambda: pinproto.to([], None), TypeError, "device must be"),
        (lambda: pinproto.to([], torch.half), TypeError, "device must be"),
        (lambda: pinproto.to([], [0]), TypeError, "device must be"),
        (lambda: pinproto.to([], "cpu", dtype=torch.int8), TypeError, "floating-point"),
        (lambda: pinproto.to([], "cpu", skip=3), TypeError, "skip must be"),
        (lambda: pinproto.record_stream([], "cuda"), TypeError, "stream must be"),
        (lambda: pinproto.register(Target(X)), TypeError, "class or its dotted name"),
        (lambda: pinproto.register("Target"), ValueError, "dotted name"),
        (lambda: pinproto.register(dict), ValueError, "register a subclass"),
        (lambda: pinproto.register(Target, split=vars), TypeError, "both split and join"),
        (
            lambda: pinproto.register(Target, split=vars, join=lambda p: p),
            TypeError,
            r"join\(obj, parts\)",
        ),
        (
            lambda: pinproto.register(Target, split=1, join=fail),
            TypeError,
            "split must be callable",
        ),
        (lambda: pinproto.prefetch(3, "cpu"), TypeError, "iterable"),
        (lambda: pinproto.prefetch([], "cpu", depth=-1), ValueError, "depth"),
        (lambda: pinproto.prefetch([], "gpu"), ValueError, "unknown device"),
        (lambda: pinproto.DataLoader([], device="gpu"), ValueError, "unknown device"),
        (lambda: pinproto.DataLoader([], dtype=torch.half), ValueError, "need device="),
        (lambda: pinproto.DataLoader([], pin_memory_map=None), TypeError, "callable"),
        (lambda: pinproto.shared_collate(3), TypeError, "callable"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.gpu
def test_a_gpu_that_does_not_exist():
    with pytest.raises(ValueError, match="cuda:99: this process sees"):
        pinproto.to([], 99)


def test_cuda_asked_for_where_there_is_none():
    run_python(
        """
        import pytest, torch, pinproto
        batch = [torch.ones(1)]
        for call in pinproto.to, pinproto.pin_memory, lambda *a: iter(pinproto.prefetch(*a)):
            with pytest.raises(RuntimeError, match="CUDA is not available"):
                call(batch, "cuda")
        assert pinproto.pin_memory(batch)[0] is batch[0]
        """,
        cuda=False,
    )
