"""Get any PyTorch batch from the dataset to the device, fast and with nothing lost."""

from importlib import import_module
from typing import TYPE_CHECKING

from . import extend as extend
from . import fields as fields
from ._loader.loader import DataLoader
from ._loader.stateful import StatefulDataLoader
from ._loader.stats import SlowSample, Stats
from ._ops.batching.collate import collate
from ._ops.batching.concat import concat
from ._ops.batching.cut import microbatches, select, uncollate
from ._ops.batching.gather import all_gather
from ._ops.describe import Part, Report, describe
from ._ops.map import copy_into, map_tensors, tensors
from ._ops.movable import Movable
from ._ops.move import pin_memory, record_stream, to
from ._pipeline.prefetch import Prefetcher, StatefulPrefetcher, prefetch
from ._transport.shared_collate import shared_collate
from ._tree.registry import register
from .protocols import SupportsCollate, SupportsPinMemory, SupportsTo

__version__ = "0.1.0"
__all__ = [
    "DataLoader",
    "Movable",
    "Part",
    "Prefetcher",
    "Report",
    "SlowSample",
    "StatefulDataLoader",
    "StatefulPrefetcher",
    "Stats",
    "SupportsCollate",
    "SupportsPinMemory",
    "SupportsTo",
    "all_gather",
    "collate",
    "concat",
    "copy_into",
    "describe",
    "map_tensors",
    "microbatches",
    "pin_memory",
    "prefetch",
    "record_stream",
    "register",
    "select",
    "shared_collate",
    "tensors",
    "to",
    "uncollate",
]

if TYPE_CHECKING:
    from . import nodes as nodes
    from . import testing as testing
else:

    def __getattr__(name):
        if name in ("nodes", "testing"):  # on first use, since `nodes` imports torchdata
            return import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
