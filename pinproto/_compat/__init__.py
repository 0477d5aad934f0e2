"""Every private torch name that pinproto uses, by feature.

A name that a release lacks must not break the import. So it is looked up when it is used, or here
with `getattr` and a default, or with `private`.
"""

from __future__ import annotations

from functools import partial
from pkgutil import resolve_name
from typing import Any, NoReturn

import torch


def private(name: str, default: Any = None) -> Any:
    """What `"module:attribute"` names. Or else `default`, or else a function that raises."""
    try:
        return resolve_name(name)
    except (ImportError, AttributeError):
        return partial(_missing, name.replace(":", ".")) if default is None else default


def _missing(name: str, /, *args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError(
        f"pinproto needs {name} for this, and torch {torch.__version__} lacks it"
    )
