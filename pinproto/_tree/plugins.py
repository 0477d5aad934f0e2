"""Loads the adapters that other packages ship as entry points."""

from __future__ import annotations

import sys
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP = "pinproto.adapters"


@cache
def _pending() -> dict[str, list[EntryPoint]]:
    from importlib.metadata import entry_points

    by_package: dict[str, list[EntryPoint]] = {}
    for entry in entry_points(group=GROUP):
        by_package.setdefault(entry.name, []).append(entry)
    return by_package


def load_plugins(package: str) -> None:
    """Run the entry points named after `package`. One that fails is tried again next time."""
    if package in sys.stdlib_module_names or package in ("__main__", "torch", "pinproto"):
        return  # listing entry points reads every installed distribution
    for entry in _pending().get(package, ()):
        try:
            loaded = entry.load()
            if callable(loaded):
                loaded()
        except Exception as error:
            source = f" of {entry.dist.name}" if entry.dist else ""
            raise ImportError(
                f"the pinproto plug-in '{entry.name} = {entry.value}'{source} failed to load: "
                f"{type(error).__name__}: {error}"
            ) from error
    _pending().pop(package, None)
