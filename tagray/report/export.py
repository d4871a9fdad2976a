"""Tables as files, in which users' text stays text."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from tagray.errors import TagrayError
from tagray.files import atomic

# What a spreadsheet would run. Numbers such as -3 and handles such as @ada can call nothing.
_FORMULA = re.compile(r"\s*(?:=|@.*[(|!]|[+\-](?:.*[(|!+*/^&]|\$?[A-Za-z]{1,3}\$?\d+$))", re.DOTALL)


def to_csv(table: pd.DataFrame, header: bool = True) -> str:
    """A text that looks like a formula gets the leading apostrophe that spreadsheets expect."""
    table, texts = table.copy(), table.select_dtypes(exclude=["number", "bool"])
    table[texts.columns] = texts.map(_inert)
    return table.to_csv(index=False, header=header, lineterminator="\n")


def _inert(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def write_table(table: pd.DataFrame, path: Path) -> None:
    """CSV, Parquet or JSON Lines, by the file's ending."""
    check_writable(path)
    _write(lambda scratch: _WRITERS[path.suffix.lower()](table, scratch), path)


def write_file(content: bytes, path: Path) -> None:
    _write(lambda scratch: scratch.write_bytes(content), path)


def _write(writer: Callable[[Path], object], path: Path) -> None:
    try:
        with atomic(path) as scratch:
            writer(scratch)
    except OSError as error:
        raise TagrayError(f"Cannot write {path}: {error.strerror}.") from None


def check_writable(path: Path) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise TagrayError(f"Cannot write {path}: its name must end in {', '.join(_WRITERS)}.")


_WRITERS = {
    ".csv": lambda table, path: path.write_text(to_csv(table), encoding="utf-8"),
    ".parquet": lambda table, path: table.to_parquet(path, index=False),
    ".jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
}
