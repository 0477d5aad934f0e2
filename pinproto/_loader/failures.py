"""Carries an exception from a worker to the main process, with its type."""

from __future__ import annotations

import pickle
import traceback
from contextlib import suppress
from typing import Any, NamedTuple

from .._tree.attributes import compiled_base


class Failure(NamedTuple):
    # Ways to rebuild it, the most faithful first. The main process may lack a class they name.
    pickles: list[bytes]
    summary: str
    notes: list[str]

    def exception(self) -> Exception:
        error: Exception = RuntimeError(self.summary)
        for data in self.pickles:
            with suppress(Exception):
                error = pickle.loads(data)
                break
        vars(error)["__notes__"] = list(self.notes)
        return error


def describe_failure(error: Exception, worker_id: int) -> Failure:
    cls, pickles = type(error), []
    summary = traceback.format_exception_only(cls, error)[0].strip()
    with suppress(Exception):
        # A class with its own arguments may come back with a different message, or not at all.
        twin = pickle.loads(data := pickle.dumps(error))
        if type(twin) is cls and str(twin) == str(error):
            pickles.append(data)
    state = {name: value for name, value in vars(error).items() if _can_pickle(value)}
    arguments = error.args if _can_pickle(error.args) else (str(error),)
    for base in cls.__mro__:  # a class that was defined in a function cannot be named
        if issubclass(base, Exception) and _can_pickle(base):
            pickles.append(
                pickle.dumps(_Copy(base, arguments if base is cls else (summary,), state))
            )
    notes = list(vars(error).pop("__notes__", ()))
    trace = "".join(traceback.format_exception(error)).rstrip()
    vars(error)["__notes__"] = notes
    origin = f"Caught {cls.__name__} in DataLoader worker process {worker_id}.\nOriginal {trace}"
    return Failure(pickles, summary, [*notes, origin])


class _Copy(NamedTuple):
    cls: type[Exception]
    arguments: tuple[Any, ...]
    state: dict[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return _without_constructor, tuple(self)


def _without_constructor(
    cls: type[Exception], arguments: tuple[Any, ...], state: dict[str, Any]
) -> Exception:
    error: Exception = compiled_base(cls).__new__(cls)
    BaseException.__init__(error, *arguments)
    vars(error).update(state)
    return error


def _can_pickle(value: object) -> bool:
    try:
        pickle.dumps(value)
    except Exception:
        return False
    return True
