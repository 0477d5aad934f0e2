import ctypes
import gc
import os
from importlib.util import find_spec

import pytest

from . import backend, cudasim

# fVDB has no build that installs beside the other libraries: see CONTRIBUTING.md.
collect_ignore = [] if find_spec("fvdb") else ["adapters/test_fvdb.py"]


def pytest_report_header():
    return f"CUDA: {backend.KIND}"


def pytest_collection_modifyitems(config, items):
    simulated = [item for item in items if item.get_closest_marker("simulator")]
    if backend.KIND == "real":  # test_suite.py runs these in a process of their own
        config.hook.pytest_deselected(items=simulated)
        items[:] = [item for item in items if item not in simulated]
    elif backend.KIND != "simulator":
        for item in items:
            if item.get_closest_marker("gpu") or item in simulated:
                item.add_marker(pytest.mark.skip(reason=backend.KIND))


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # only what was imported, so that `_collect_garbage` is quick


@pytest.fixture(autouse=True, scope="module")
def _collect_garbage():
    """A forked worker that collects another file's leftovers, such as a process group, hangs."""
    import torch

    gc.collect()
    # Each fork takes time in proportion to the memory that earlier tests left behind.
    torch.cuda.empty_cache()
    if torch.cuda.is_initialized():
        torch._C._host_emptyCache()
    ctypes.CDLL(None).malloc_trim(0)


def _fail_if_skipped_in_ci(report):
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"CI allows no skip: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped_in_ci((yield))


@pytest.fixture(autouse=True)
def _reset_simulator():
    yield
    if backend.KIND == "simulator":
        cudasim.set_schedule("lazy")
        cudasim.limit_pinned(None)
        for call in cudasim.FALLIBLE_CALLS:
            cudasim.fail_next(call, 0, times=0)


@pytest.fixture(params=["lazy", "side-first"])
def lagging_stream(request):
    """A function that makes the default stream fall behind, or the side streams."""
    import torch

    if backend.KIND == "simulator":
        cudasim.set_schedule(request.param)
        return lambda: None
    return lambda: torch.cuda._sleep(10**7 if request.param == "side-first" else 0)
