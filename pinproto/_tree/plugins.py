"""Finds the adapters for a package: pinproto's own, and those shipped as entry points."""

from __future__ import annotations

import sys
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP = "pinproto.adapters"
BUILT_IN = frozenset(
    "fvdb mmengine monai tensordict torch torch_geometric torchrec torchvision transformers".split()  # noqa: SIM905
)


def package_of(obj: object) -> str:
    return str(getattr(obj, "__module__", "")).partition(".")[0]


def load_built_in(package: str) -> None:
    if package in BUILT_IN:
        import_module(f"pinproto._adapters.{package}").register_types()


def load_plugins(package: str) -> None:
    """Run the entry points named after `package`."""
    if package in sys.stdlib_module_names or package in ("__main__", "torch", "pinproto"):
        return  # listing entry points reads every installed distribution
    for entry in _entry_points().get(package, ()):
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


@cache
def _entry_points() -> dict[str, list[EntryPoint]]:
    from importlib.metadata import entry_points

    by_package: dict[str, list[EntryPoint]] = {}
    for entry in entry_points(group=GROUP):
        by_package.setdefault(entry.name, []).append(entry)
    return by_package
