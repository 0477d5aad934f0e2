"""Each check of `check_container` fails on a type that is broken in that way."""

import copy

import numpy as np
import pytest
import torch

import pinproto
from pinproto.testing import check_container


class Sound:
    def __init__(self):
        self.wave, self.lengths, self.rate = torch.rand(4, 2).t(), torch.tensor([4]), 16_000
        self.gain, self.tags = torch.ones(1, requires_grad=True), {"a": np.ones(2), "b": 1}

    def each(self, function):
        new = copy.copy(self)
        new.wave, new.lengths = function(self.wave), function(self.lengths)
        new.gain = function(self.gain)
        return new

    def to(self, device, non_blocking=False):
        return self.each(lambda t: t.to(device, non_blocking=non_blocking))

    def pin_memory(self, device=None):
        return self.each(lambda t: t.pin_memory())


def after(edit):
    def to(self, device):
        edit(moved := Sound.to(self, device))
        return moved

    return {"to": to}


def in_place(self, device):
    self.wave, self.lengths = self.wave.to(device), self.lengths.to(device)


def scribbles(self, device):
    self.wave.add_(1)
    return Sound.to(self, device)


def gpu(*case):
    return pytest.param(*case, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("methods", "problem"),
    [
        (after(lambda new: setattr(new, "__class__", Sound)), "changes from Broken to Sound"),
        (after(lambda new: delattr(new, "rate")), "example.rate is lost"),
        (after(lambda new: setattr(new, "rate", 8)), "example.rate changes from 16000 to 8"),
        (after(lambda new: setattr(new, "wave", new.wave * 2)), "example.wave changes its"),
        (after(lambda new: setattr(new, "lengths", new.lengths.int())), "lengths changes its"),
        (after(lambda new: setattr(new, "lengths", torch.tensor([4]))), "lengths is left behind"),
        (after(lambda new: setattr(new, "wave", new.wave.contiguous())), "changes its strides"),
        (after(lambda new: setattr(new, "gain", new.gain.detach())), "cut off from its gradient"),
        (after(lambda new: setattr(new, "tags", dict(reversed(new.tags.items())))), "order"),
        (
            after(lambda new: setattr(new, "tags", new.tags | {"a": np.zeros(2)})),
            "changes from array",
        ),
        (after(lambda new: new.tags.update(c=1)), "modifies its input at example.tags"),
        ({"to": in_place}, "modifies its input at example.wave"),
        ({"to": in_place}, "returns the input"),
        ({"to": scribbles}, "modifies its input at example.wave"),
        ({"to": lambda self, device: 1 / 0}, "raises ZeroDivisionError"),
        (
            {"to": lambda s, device: s.each(lambda t: t.pin_memory().to(device))},
            r"to\(cpu\): it pins",
        ),
        ({"to": lambda s, device: Sound.to(s, device)}, "Broken.to has no non_blocking parameter"),
        (
            {"to": lambda s, device, non_blocking: s.each(lambda t: t.to(device))},
            "Broken.to ignores non_blocking",
        ),
        ({"__getstate__": lambda s: vars(s) | {"hook": lambda: 0}}, "leaving a worker: it raises"),
        ({"__getstate__": lambda s: {"wave": s.wave}}, "leaving a worker: example.lengths is lost"),
        ({"to": None, "pin_memory": None}, "nothing can pin it"),
        gpu({"pin_memory": lambda self, device: self.each(torch.clone)}, "wave is not pinned"),
        gpu(
            {"record_stream": lambda self, s: self.wave.record_stream(s)}, "lengths is not recorded"
        ),
        gpu(
            {"to": lambda s, device: s.each(lambda t: t if t.is_cuda else t.to(device))},
            "from cuda.*left",
        ),
    ],
)
def test_a_broken_type_fails(methods, problem):
    with pytest.raises(AssertionError, match=f"(?s)Broken breaks.*{problem}"):
        check_container(type("Broken", (Sound,), methods)())


def test_a_sound_type_passes_and_is_left_as_it_was():
    example = Sound()
    before = dict(vars(example))
    check_container(example)
    assert all(vars(example)[name] is value for name, value in before.items())


def test_nan_is_not_taken_for_a_change():
    check_container({"x": torch.ones(1), "score": float("nan"), "scores": np.array([np.nan, 1])})


def test_a_registration_that_misses_a_tensor_fails_unless_that_is_meant():
    def join(obj, parts):
        vars(new := copy.copy(obj)).update(parts)
        return new

    cls = pinproto.register(
        type("Partial", (Sound,), {}), split=lambda s: {"wave": s.wave, "gain": s.gain}, join=join
    )
    check_container(cls(), host="lengths")
    with pytest.raises(AssertionError, match="lengths is left behind"):
        check_container(cls(), host="length")


@pytest.mark.parametrize(
    ("example", "message"), [([1], "no tensor"), ([torch.ones(1, device="meta")], "CPU")]
)
def test_an_example_that_could_show_nothing_is_refused(example, message):
    with pytest.raises(ValueError, match=message):
        check_container(example)
