"""The making of a `DTensor`."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import Tensor


def with_local_shard(source: Any, local: Tensor) -> Any:
    """Like `source`, around `local`. `from_local` would move it back to the mesh's device type."""
    spec = source._spec
    if local.dtype != source.dtype:
        spec = dataclasses.replace(spec, tensor_meta=spec.tensor_meta._replace(dtype=local.dtype))
    return type(source)(local, spec, requires_grad=False)
