"""The ways in which an operation can handle a type."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

if TYPE_CHECKING:
    from .methods import Method
    from .selectors import Scope

MethodName: TypeAlias = Literal["to", "pin_memory", "record_stream"]
# "open" and "map" call no object's own method. "open" sees the parts that `to` would, and "map"
# sees each tensor as its user does: a subclass with its class, a jagged tensor whole.
Operation: TypeAlias = MethodName | Literal["open", "map"]
Parts: TypeAlias = dict[Any, Any] | list[Any]


@dataclass(frozen=True, eq=False)
class Inner:
    """The key of a part that users do not name, so that `skip` and `fields` never match it.

    Keys compare by identity, so make each one once.

    Args:
        name: Tells it from the object's other inner parts.
        text: How a path shows it, such as `".offsets()"`. With none, the part is a store: its
            contents count as the object's own, in paths and for selectors.
        holds_attributes: For a store, whether paths show its keys as attributes.

    Examples:
        >>> import torch, pinproto
        >>> from pinproto.extend import copy_with
        >>> RAW = Inner("raw", ".raw")
        >>> @pinproto.register(
        ...     split=lambda obj: {RAW: obj.raw},
        ...     join=lambda obj, parts: copy_with(obj, {"raw": parts[RAW]}),
        ... )
        ... class Encoded:
        ...     raw = torch.ones(2)
        >>> pinproto.to(Encoded(), "meta", skip="raw").raw.device
        device(type='meta')
    """

    name: str
    text: str = ""
    holds_attributes: bool = False


DATA = Inner("data")
"""The key for a tensor subclass's own data. Whatever is under it is taken as one tensor."""


class RecordOnly:
    """Wraps a part that only `record_stream` should reach, such as a cache that `join` drops.

    Examples:
        >>> import torch, pinproto
        >>> from pinproto.extend import copy_with
        >>> @pinproto.register(
        ...     split=lambda obj: {"points": obj.points, "centre": RecordOnly(obj.centre)},
        ...     join=lambda obj, parts: copy_with(obj, parts | {"centre": None}),
        ... )
        ... class Cloud:
        ...     points, centre = torch.ones(5, 3), torch.ones(3)
        >>> len(pinproto.tensors(Cloud())), pinproto.to(Cloud(), "meta").centre
        (1, None)
    """

    __slots__ = ("part",)

    def __init__(self, part: object) -> None:
        self.part = part


class Layout:
    """Wraps a value that says how the object's tensors are read, such as a list of lengths.

    Nothing moves or changes it, so `copy_into` refuses a source whose value is different.

    Examples:
        >>> import torch, pinproto
        >>> from pinproto.extend import copy_with
        >>> @pinproto.register(
        ...     split=lambda obj: {"values": obj.values, "lengths": Layout(obj.lengths)},
        ...     join=lambda obj, parts: copy_with(obj, {"values": parts["values"]}),
        ... )
        ... class Rows:
        ...     def __init__(self, lengths):
        ...         self.values, self.lengths = torch.ones(sum(lengths)), lengths
        >>> pinproto.copy_into(Rows([1, 2]), Rows([2, 1]))  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        ValueError: batch.lengths is [1, 2] in the target and [2, 1] in the source, ...
    """

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value


@dataclass(frozen=True, slots=True, eq=False)
class Container:
    """`split(obj)` returns a new dict or list. The caller edits it, and `join` may keep it."""

    label: str
    split: Callable[[Any], Parts]
    join: Callable[[Any, Any], Any]
    by_attribute: bool | None = True  # paths read `.name`, not `["name"]`; None: ask the object
    is_tensor: bool = False  # comes back as it is when none of its parts changed
    fields: Scope | None = None  # the moving policies that its class registered
    implied: bool = False  # opened only because it has a `to`


@dataclass(frozen=True, slots=True, eq=False)
class OwnMethod:
    """The object does the work itself."""

    label: str
    method: Method
    reentered: Container  # for when that method hands its object back to pinproto


@dataclass(frozen=True, slots=True, eq=False)
class PassThrough:
    label: str


PLAIN = PassThrough("plain value")
OPAQUE = PassThrough("passed through")  # may hide tensors in its attributes

Handler: TypeAlias = Container | OwnMethod | PassThrough
