"""The test suite's own promises."""

import os
import subprocess
import sys

import pytest

from . import backend
from .support import ROOT, run

if backend.KIND == "real":

    @pytest.mark.timeout(1800)
    def test_the_tests_that_need_the_simulator():
        env = os.environ | {backend.VARIABLE: "simulator"}
        done = run([sys.executable, "-m", "pytest", "-q", "-m", "simulator"], env=env, timeout=1800)
        assert " passed" in done.stdout


@pytest.mark.parametrize(("ci", "outcome"), [("", "skipped"), ("true", "error")])
def test_without_cuda_a_gpu_test_skips_with_the_reason_and_fails_ci(ci, outcome):
    env = os.environ | {backend.VARIABLE: "nothing to run it on", "CI": ci}
    args = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-n0",
        "tests/test_awkward_batches.py::test_sparse",
    ]
    output = subprocess.run(args, env=env, cwd=ROOT, capture_output=True, text=True).stdout
    assert f"1 {outcome}" in output and "nothing to run it on" in output
