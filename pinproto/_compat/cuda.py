"""The state of CUDA in this process."""

from __future__ import annotations

from collections.abc import Callable

import torch

forked_after_cuda: Callable[[], bool] = torch.cuda._is_in_bad_fork
