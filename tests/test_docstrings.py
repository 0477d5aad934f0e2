"""The examples in docstrings run as written."""

import doctest
import importlib

import pytest

from .support import ROOT

MODULES = [
    ".".join(file.relative_to(ROOT).with_suffix("").parts)
    for file in sorted((ROOT / "pinproto").rglob("*.py"))
    if ">>> " in file.read_text()
]


@pytest.mark.parametrize("name", MODULES)
def test_the_examples_of_a_module(name):
    if name == "pinproto.nodes":
        pytest.importorskip("torchdata")
    elif name.startswith("pinproto.frameworks."):
        pytest.importorskip(name.rpartition(".")[2])
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert attempted and not failed
