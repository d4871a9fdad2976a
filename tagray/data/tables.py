"""Tables of text, from files as people save them."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import chardet
import pandas as pd
from pandas.io.common import get_handle

from tagray import limits
from tagray.errors import TagrayError, unknown

FORMATS = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".parquet", ".xlsx", ".xls", ".ods")
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zip")

# Code pages that a few accents cannot tell from Windows-1252 are left out; `encoding` names them.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "cp1251", "cp932", "cp949", "gb18030"),
)
_SEPARATORS = ",;\t|"
_TITLE_ROWS = 50
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')


@dataclass(frozen=True)
class Table:
    """Every cell is text, without surrounding space. The index is the row number that users see."""

    place: str
    cells: pd.DataFrame
    header_row: int | None = None

    @classmethod
    def of(cls, frame: pd.DataFrame, place: str, header_row: int | None = None) -> Table:
        frame = frame.set_axis(pd.RangeIndex(len(frame)) + (header_row or 0) + 1)
        return cls(
            place, frame.set_axis([_text(name) for name in frame.columns], axis=1), header_row
        )

    def __contains__(self, name: str) -> bool:
        return _fold(name) in map(_fold, self.cells.columns)

    def __getitem__(self, name: str) -> pd.Series:
        """The column of this name, whatever its letter case."""
        names = list(self.cells.columns)
        found = [i for i, other in enumerate(names) if _fold(other) == _fold(name)]
        if len(found) > 1:
            raise self.error(self.header_row, f"{len(found)} columns named {name!r}. Keep one.")
        if not found:
            raise self.error(
                self.header_row,
                f"no column {name!r}. The header holds "
                f"{', '.join(repr(n[:40]) for n in names[:20])}. Rename a column, or say in "
                "dataset.yaml which one to use.",
            )
        column = self.cells.iloc[:, found[0]]
        return pd.Series([_text(cell) for cell in column.tolist()], column.index, dtype=object)

    def error(self, row: Any, message: str) -> TagrayError:
        return TagrayError(f"{self.place}{f', row {row}' if row else ''}: {message}")


def read_table(
    path: Path, columns: Sequence[str], sheet: str | None = None, encoding: str | None = None
) -> Table:
    """`columns` are those expected. They tell the header from a title, and the separator."""
    kind = table_format(path)
    if kind == ".parquet":
        return Table.of(_read_parquet(path), str(path))
    if kind in (".jsonl", ".ndjson"):
        return _read_json_lines(path, read_text(path, encoding))
    if kind in (".xlsx", ".xls", ".ods"):
        sheets = _read_sheets(path, sheet)
        name = max(sheets, key=lambda name: _find_header(sheets[name], columns)[0])
        return _under_header(sheets[name], columns, f"{path}, sheet {name}")
    return _read_delimited(path, read_text(path, encoding), columns)


def table_format(path: Path) -> str:
    """The ending that says what kind of table this is, such as .csv for nodes.CSV.gz."""
    name = Path(path.name.lower())
    return (name.with_suffix("") if name.suffix in COMPRESSIONS else name).suffix


def read_bytes(path: Path) -> bytes:
    most, content = limits.MAX_FILE_BYTES, io.BytesIO()
    try:
        size = path.stat().st_size
        with get_handle(path, "rb", compression="infer", is_text=False) as handles:
            while size <= most and content.write(handles.handle.read(1 << 24)):
                size = content.tell()
    except Exception as error:  # Each decompressor has error types of its own.
        raise TagrayError(f"Cannot read {path}: {error}") from None
    limits.check_limit(size, most, "bytes or more", path, "Use a part of the graph.")
    return content.getvalue()


def read_text(path: Path, encoding: str | None = None) -> str:
    data = read_bytes(path)
    guess = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)
    try:
        return data.decode(encoding or guess["encoding"] or "utf-8").removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise TagrayError(
            f"Cannot read {path} as text ({error}). Save it as UTF-8, or give its `encoding` in "
            "dataset.yaml."
        ) from None


def _read_delimited(path: Path, text: str, columns: Sequence[str]) -> Table:
    csv.field_size_limit(2**31 - 1)
    buffer = io.StringIO(text, newline="")

    def reader(separator: str, strict: bool) -> Any:
        buffer.seek(0)
        return csv.reader(buffer, delimiter=separator, skipinitialspace=True, strict=strict)

    separator = max(_SEPARATORS, key=lambda s: _find_header(reader(s, strict=False), columns)[0])
    if separator == "\t" and (lines := _plain_tab_separated(text)):
        return _under_header(lines, columns, str(path))
    rows: list[list[str]] = []
    try:
        # Strict, because an unclosed quote would otherwise swallow the rows after it.
        rows.extend(reader(separator, strict=True))
    except csv.Error:
        raise TagrayError(
            f"{path}, row {len(rows) + 1}: a cell starts with a quote mark but does not end with "
            'one. Put quotes around the whole cell, and double ("") those inside it.'
        ) from None
    return _under_header(rows, columns, str(path))


def _plain_tab_separated(text: str) -> list[list[str]] | None:
    """The rows, if each line is a whole one. Such files leave their quote marks unescaped."""
    rows = [line.removesuffix("\r").split("\t") for line in text.split("\n")]
    start = next((number for number, row in enumerate(rows) if len(row) > 1), len(rows))
    if "\r" in text.replace("\r\n", "") or len({len(r) for r in rows[start:] if any(r)}) != 1:
        return None
    return [[c[1:-1].replace('""', '"') if _QUOTED.fullmatch(c) else c for c in r] for r in rows]


def _find_header(rows: Iterable[Sequence[Any]], columns: Sequence[str]) -> tuple[Any, int]:
    """How well the likeliest of the first rows fits as the header, and its position."""
    wanted = set(map(_fold, columns))
    fits = [
        (len(wanted & {_fold(_text(cell)) for cell in row}), len(row) > 1 and any(row))
        for row in islice(rows, _TITLE_ROWS)
    ] or [(0, False)]
    return max(fits), fits.index(max(fits))


def _under_header(rows: list[list[Any]], columns: Sequence[str], place: str) -> Table:
    if not any(map(any, rows)):
        raise _empty(place)
    _, position = _find_header(rows, columns)
    header, body = rows[position], rows[position + 1 :]
    width = len(header)
    misfits = [index for index, row in enumerate(body) if len(row) != width]
    endings = {row[-1].strip() for row in body if len(row) == width > 0} if misfits else set()
    for index in misfits:
        if problem := _misfit(body[index], header, endings):
            raise TagrayError(f"{place}, row {position + 2 + index}: {problem}")
        body[index] = (body[index] + [""] * width)[:width]
    return Table.of(pd.DataFrame(body, columns=header, dtype=object), place, position + 1)


def _misfit(row: list[str], header: list[str], endings: set[str]) -> str | None:
    """What is wrong with a row of another length than the header, beyond empty cells."""
    cells, width = [cell.strip() for cell in row], len(header)
    if any(cells[width:]):
        return f"more cells than the header's {width}. Put quotes around a text with separators."
    if not any(header[len(cells) :]) or not any(cells):
        return None
    # A remark or the rest of a broken line starts with a phrase, or ends as whole rows do.
    if len(cells) == 1 or " " in cells[0] or (cells[-1] and cells[-1] in endings):
        return (
            f"fewer cells than the header's {width}, starting {cells[0][:40]!r}. Put quotes "
            "around a text with line breaks, or remove the row if it is a remark."
        )
    return None


def _read_sheets(path: Path, sheet: str | None) -> dict[str, list[list[Any]]]:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(read_bytes(path)))
        if sheet is not None and sheet not in book.sheet_names:
            raise unknown(f"sheet of {path}", sheet, book.sheet_names)
        names = [sheet] if sheet else book.sheet_names
        sheets = [book.get_sheet_by_name(name, load_merged_cells=False) for name in names]
        return {found.name: found.to_python(skip_empty_area=False) for found in sheets}
    except CalamineError as error:
        raise TagrayError(f"Cannot read {path} as a spreadsheet: {error}") from None


def _read_parquet(path: Path) -> pd.DataFrame:
    try:
        # With Arrow's types, a column of long ids with a gap does not turn into floats.
        frame = pd.read_parquet(io.BytesIO(read_bytes(path)), dtype_backend="pyarrow")
    except (ValueError, OSError, LookupError, TypeError, NotImplementedError) as error:
        raise TagrayError(f"Cannot read {path} as Parquet: {error}") from None
    return frame.reset_index() if any(frame.index.names) else frame


def _read_json_lines(path: Path, text: str) -> Table:
    def records() -> Iterator[dict[str, Any]]:
        for number, line in enumerate(text.split("\n"), start=1):
            try:
                # Numbers keep their spelling, since 1412.6980 is an id.
                record = json.loads(line.strip() or "{}", parse_int=str, parse_float=str)
                yield {_fold(key): value for key, value in record.items()}
            except ValueError, AttributeError:
                raise TagrayError(f"{path}, row {number}: not one JSON object.") from None

    frame = pd.DataFrame(records(), dtype=object)
    if frame.empty:
        raise _empty(path)
    return Table.of(frame, str(path))


def _empty(place: object) -> TagrayError:
    return TagrayError(
        f"{place} is empty. Export it again or, if the graph has no edges, write `edges: none` in "
        "dataset.yaml."
    )


def _fold(name: str) -> str:
    return re.sub(r"[\s_]+", " ", name).casefold()


def _text(cell: Any) -> str:
    if isinstance(cell, str):
        # JSON can hold half of an emoji, which no tokenizer or file would take.
        return (cell if cell.isascii() else cell.encode(errors="replace").decode()).strip()
    if isinstance(cell, list | tuple):
        return " ".join(map(_text, cell))
    if pd.isna(cell) is True:
        return ""
    # Spreadsheets, and columns with a gap, hold whole numbers as floats.
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
