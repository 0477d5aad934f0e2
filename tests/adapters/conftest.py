import pytest
import torch

import pinproto
from pinproto._tree.search import find_tensors
from pinproto.testing import check_container

from .. import backend, cudasim


@pytest.fixture
def conforms():
    """Checks the contract, the cast, and under the simulator that the tensors are coalesced."""

    def check(example, floats_stay=False, **options):
        check_container(example, **options)
        for device in ["meta", "cuda"][: 1 + torch.cuda.is_available()]:
            cast = pinproto.to(example, device, dtype=torch.half)
            dtypes = {t.dtype for _, t in find_tensors([cast]) if not t.is_cpu}
            assert dtypes and dtypes <= {
                torch.float if floats_stay else torch.half,
                torch.int64,
                torch.int32,
                torch.bool,
                torch.uint8,
            }
        if backend.KIND == "simulator":
            with cudasim.counting() as used:
                pinproto.to([example] * 8, "cuda", non_blocking=True)
            assert 0 < used.h2d <= len(dtypes) and used.host_waits == 0

    return check
