"""All output to the terminal. Names come from untrusted files, so no text is treated as markup or escape codes."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console


def escape_unprintable(text: object) -> str:
    """Escape each unprintable character except line breaks."""
    return "".join(c if c == "\n" or c.isprintable() else ascii(c)[1:-1] for c in str(text))


def print_message(text: object = "") -> None:
    print(escape_unprintable(text), flush=True)


def print_error(text: object) -> None:
    print(escape_unprintable(text), file=sys.stderr, flush=True)


def create_console(stderr: bool = False) -> Console:
    """A console without markup. Lines written to a pipe are not wrapped, so that grep can match names."""
    from rich.console import Console

    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 100_000
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns. An empty `header` omits the header row."""
    from rich import box
    from rich.table import Table
    from rich.text import Text

    rich_table = Table(box=box.SIMPLE_HEAD, show_header=bool(header), show_edge=False, pad_edge=False)
    cells = [[Text(escape_unprintable(value)) for value in row] for row in rows]
    for title in header or [""] * max(map(len, cells), default=0):
        rich_table.add_column(Text(escape_unprintable(title)), overflow="fold")
    for row in cells:
        rich_table.add_row(*row)
    rich_console = create_console()
    with rich_console.capture() as captured:
        rich_console.print(rich_table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), flush=True)
