"""Draws a report with rich."""

from __future__ import annotations

import io
from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING, Any

try:
    from rich.console import Console, Group
    from rich.filesize import decimal
    from rich.text import Text
    from rich.tree import Tree
except ModuleNotFoundError as error:
    error.add_note("printing a report needs rich: pip install rich")
    raise

if TYPE_CHECKING:
    from .describe import Part

_FOLD_FROM = 4  # neighbours of one kind
_MOST_RUNS = 24  # per container, not counting those that hold a hidden tensor
_HTML = '<pre style="font-family:monospace;line-height:1.25">{code}</pre>'


def as_renderable(root: Part) -> Group:
    tree = Tree(_label(root, ""), guide_style="dim")
    _add_children(tree, root)
    fixes = dict.fromkeys(part.advice for part in root if part.advice)
    return Group(tree, *(Text(fix, "red") for fix in fixes))


def as_text(root: Part) -> str:
    return "\n".join(line.rstrip() for line in _recorded(root).export_text().splitlines())


def as_html(root: Part) -> str:
    return _recorded(root).export_html(inline_styles=True, code_format=_HTML)


def _recorded(root: Part) -> Console:
    console = Console(file=io.StringIO(), record=True, width=200, force_jupyter=False)
    console.print(as_renderable(root))
    return console


def _add_children(tree: Tree, parent: Part) -> None:
    left_out = 0
    for number, run in enumerate(_runs(parent)):
        if number >= _MOST_RUNS and not any(map(_is_hidden, run[0])):
            left_out += len(run)
            continue
        _add_children(tree.add(_label(run[0], parent.path)), run[0])
        if len(run) > 1:
            last, size = run[-1].path.removeprefix(parent.path), sum(p.nbytes for p in run[1:])
            summary = f"… {len(run) - 1:,} more like it, to {last}"
            tree.add(Text(summary + (f"  {decimal(size)}" if size else ""), "dim"))
    if left_out:
        tree.add(Text(f"… {left_out:,} others", "dim"))


def _runs(parent: Part) -> Iterator[list[Part]]:
    for _, group in groupby(parent.children, _kind):
        run = list(group)
        # A few named fields are each worth a line, even when they look alike.
        numbered = run[0].path[-2:-1].isdigit() and run[0].path.endswith("]")
        fold = len(run) >= (_FOLD_FROM if numbered else 3 * _FOLD_FROM)
        yield from [run] if fold else ([part] for part in run)


def _kind(part: Part) -> list[Any]:
    """All that a reader would look for in a part, but for its sizes."""
    return [
        (p.path.removeprefix(part.path), p.type, p.rule, p.dtype, p.device, p.pinned, _is_hidden(p))
        for p in part
    ]


def _is_hidden(part: Part) -> bool:
    return part.not_moved or part.not_pinned


def _label(part: Part, parent_path: str) -> Text:
    fields = [Text(part.path.removeprefix(parent_path), "bold"), Text(part.type, "cyan")]
    if part.length is not None:
        fields.append(Text(f"{part.length:,} plain values"))
    if part.shape is not None:
        sizes = ", ".join("*" if size is None else str(size) for size in part.shape)
        fields.append(Text(f"{str(part.dtype).removeprefix('torch.')}[{sizes}]"))
    if part.nbytes:
        fields.append(Text(decimal(part.nbytes)))
    if part.device is not None:
        memory = {None: "", True: ", pinned", False: ", not pinned"}[part.pinned]
        fields.append(Text(f"{part.device}{memory}", "green" if part.pinned else ""))
    if _is_hidden(part):
        missed = "to and pin_memory" if part.not_moved and part.not_pinned else ""
        missed = missed or ("to" if part.not_moved else "pin_memory")
        fields.append(Text(f"hidden from {missed}", "bold red"))
    elif part.rule != part.pin_rule:
        fields.append(Text(f"(to: {part.rule}; pin_memory: {part.pin_rule})", "dim"))
    else:
        fields.append(Text(f"({part.rule})", "dim"))
    return Text("  ").join(fields)
