"""Helpers that several test modules share."""

import dataclasses
import gc
import multiprocessing
import os
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import pytest
import torch

# Most test datasets are made of local functions, which only a forked worker can have. The other
# start methods have tests of their own.
multiprocessing.set_start_method("fork", force=True)

ROOT = Path(__file__).parent.parent
GPU = pytest.param("cuda", marks=pytest.mark.gpu)


def plain(tensor):
    return tensor.detach().as_subclass(torch.Tensor).cpu().resolve_conj().resolve_neg()


def same_bytes(a, b):
    a, b = (plain(t).flatten().clone(memory_format=torch.contiguous_format) for t in (a, b))
    return torch.equal(*(t.as_strided(t.shape, (1,)).view(torch.uint8) for t in (a, b)))


def arrived(moved, source, device="cuda"):
    assert moved.device.type == device, "left behind"
    assert moved.dtype == source.dtype and moved.shape == source.shape
    assert device == "meta" or same_bytes(moved, source), "wrong values"


def assert_same_batch(actual, expected, device="cpu"):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        arrived(actual, expected, device)
        assert_same_batch(vars(actual), vars(expected), device)
    elif dataclasses.is_dataclass(expected):
        assert_same_batch(vars(actual), vars(expected), device)
    elif isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_same_batch(list(actual.values()), list(expected.values()), device)
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same_batch(*pair, device)
    else:
        assert actual == expected


def python(code, *, cuda=True, env=None):
    """The arguments and options that run `code` in a fresh interpreter."""
    code = ("import tests.backend\n" if cuda else "") + textwrap.dedent(code)
    env = os.environ | ({} if cuda else {"CUDA_VISIBLE_DEVICES": ""}) | (env or {})
    return {"args": [sys.executable, "-c", code], "cwd": ROOT, "env": env, "text": True}


def run(args, **options):
    done = subprocess.run(
        args, **{"text": True, "cwd": ROOT, "timeout": 240} | options, capture_output=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def run_python(code, **options):
    return run(**python(code, **options))


def eventually(condition, seconds=20):
    """Whether `condition` comes true, for what other threads and processes clean up."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        gc.collect()
        time.sleep(0.01)
    return True


def slots():
    """The inodes of the slots that this process has mapped."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "memfd:pinproto" in line}


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def our_warnings(caught):
    return [warning for warning in caught if "pinproto" in str(warning.message)]


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("pinproto")]


class Generated(torch.utils.data.Dataset):
    def __init__(self, length, make):
        self.length, self.make = length, make

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


def numbered(index):
    """A large and a small tensor, both full of `index`."""
    return {
        "large": torch.full((100_000,), index, dtype=torch.int32),
        "small": torch.full((3,), index),
    }


def is_numbered(batch, index):
    return all(bool((plain(batch[key]) == index).all()) for key in ("large", "small"))
