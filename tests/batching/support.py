"""Comparisons that owe nothing to the code under test."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
import torch


def assert_same(actual, expected):
    assert type(actual) is type(expected), (actual, expected)
    if isinstance(expected, torch.Tensor):
        if expected.is_nested:
            return assert_same(actual.unbind(), expected.unbind())
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
        assert_same(vars(actual), vars(expected))
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(actual, expected, strict=True)
    elif isinstance(expected, Mapping):
        assert set(actual) == set(expected)
        for key in expected:
            assert_same(actual[key], expected[key])
    elif dataclasses.is_dataclass(expected):
        for field in dataclasses.fields(expected):
            assert_same(getattr(actual, field.name), getattr(expected, field.name))
    elif isinstance(expected, Sequence) and not isinstance(expected, str | bytes):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert actual == expected
