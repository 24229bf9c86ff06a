"""Printing. Text from a model is never markup, and its control characters are escaped."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from netkiln.ir.files import to_json


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def show(text: str = "") -> None:
    print("\n".join(map(printable, text.split("\n"))))


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A heading that starts with `>` has its column aligned to the right."""
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        name = heading.removeprefix(">")
        table.add_column(name, justify="left" if name == heading else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    console = Console(width=None if sys.stdout and sys.stdout.isatty() else 10_000)
    with console.capture() as drawn:
        console.print(table)
    print("\n".join(line.rstrip() for line in drawn.get().splitlines()))


def show_json(value: Any) -> None:
    print(to_json(value))


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e9, ("ns", "µs", "ms", "s"))


def size(nbytes: float) -> str:
    return _scaled(nbytes, ("B", "kB", "MB", "GB"))


def _scaled(value: float, units: Sequence[str]) -> str:
    step = next((i for i in range(len(units)) if value < 999.5 * 1000**i), len(units) - 1)
    return f"{value / 1000**step:.3g} {units[step]}"
