"""Tells whether a piece of code drew from a global random generator."""

from __future__ import annotations

import pickle
import random
import sys

import torch

_noted = 0


def note_draw() -> None:
    """For code that uses the global generators and then puts their states back."""
    global _noted
    _noted += 1


def generator_states(gpu: torch.device) -> list[object]:
    """A value that changes with each draw from Python's, torch's or NumPy's global generator."""
    states: list[object] = [_noted, random.getstate()]
    states += torch.get_rng_state().tolist(), torch.cuda.get_rng_state(gpu).tolist()
    if (numpy_random := sys.modules.get("numpy.random")) is not None:
        states.append(pickle.dumps(numpy_random.get_state(legacy=False)))
    return states
