"""Tables in a terminal."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

if TYPE_CHECKING:
    from tagray.report.tables import Table

_STYLES = {1: "bold", 2: "underline"}


def output() -> Console:
    """stdout. A file or a pipe gets lines as long as they need to be."""
    width = None if Console().is_terminal else 1000
    return Console(width=width, markup=False, highlight=False, emoji=False)


def print_rows(
    header: Sequence[str], rows: Iterable[Sequence[Any]], text_columns: int = 99
) -> None:
    table = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for place, name in enumerate(header):
        table.add_column(name, overflow="fold", justify="left" if place < text_columns else "right")
    for row in rows:
        table.add_row(*(value if isinstance(value, Text) else str(value) for value in row))
    output().print(table)


def print_table(table: Table) -> None:
    header, groups, text_columns = table.flat()
    rows = [
        [Text.styled(cell.text, _STYLES.get(cell.rank or 0, "")) for cell in row]
        for group in groups
        for row in group
    ]
    output().print(f"\n{table.title}", style="bold")
    print_rows(header, rows, text_columns)
    for sentence in table.caption:
        output().print(sentence, style="dim")
