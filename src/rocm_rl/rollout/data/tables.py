"""Reads CSV and TSV as people save them: with any usual delimiter, a title, or empty rows."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from rocm_rl.rollout.data.cells import TableColumn
from rocm_rl.rollout.data.records import (
    MAX_ROW_LENGTH,
    FileLayout,
    Line,
    Record,
    error_at,
    row_too_long_at,
)

DELIMITERS = ",\t;|"
MAX_TITLE_LINES = 20  # above the header
TOTAL_ROW_TITLES = ("total", "totals", "grand total")
STRAY_QUOTE = (
    "a quote opens a cell that runs over {count} lines, each of which looks like a row. If the "
    "quote is part of the text, put the cell in quotes and double it. If they are one cell, save "
    "the file as JSONL"
)


class _Header(NamedTuple):
    """One way to read one of a file's first lines as the header."""

    lines_above: int
    delimiter: str
    cells: list[str]


class _TableRow(NamedTuple):
    cells: list[str]
    line_number: int  # of its first line
    texts: list[str]  # its lines, of which a quoted cell may span several


def table_records(lines: Iterator[Line], path: Path, keys: tuple[str, ...]) -> Iterator[Record]:
    """Yield a table's rows. All are read first, since a cell's meaning may depend on its column."""
    csv.field_size_limit(max(MAX_ROW_LENGTH, csv.field_size_limit()))
    first_lines = list(islice(lines, MAX_TITLE_LINES + 1))
    try:
        header = _find_header(first_lines, path, keys)
    except csv.Error as error:
        raise error_at(path, 1, f"not JSON, and not a table ({error})") from None

    table_lines = chain(first_lines[header.lines_above :], lines)
    header_text = first_lines[header.lines_above].text
    has_spaces = f"{header.delimiter} " in header_text
    rows = _parse_rows(table_lines, path, header.delimiter, skip_spaces=has_spaces)
    records = list(_to_records(rows, path, header.delimiter))
    if not records:
        return
    _refuse_total_row(records[-1], path)

    columns = {}
    for name in records[0].fields:
        cells = [record.fields.get(name, "") for record in records]
        columns[name] = TableColumn(cells, header.delimiter)
    layout = FileLayout(columns=columns)
    for record in records:
        yield record._replace(layout=layout)


def _find_header(lines: list[Line], path: Path, keys: tuple[str, ...]) -> _Header:
    """Return the first line that names one of `keys`, or with no keys the first of the widest."""
    candidates = []
    for index, line in enumerate(lines):
        for delimiter in DELIMITERS:
            candidates.append(_Header(index, delimiter, _split_line(line.text, delimiter)))

    if keys:
        candidates = [header for header in candidates if _names_a_key(header.cells, keys)]
    else:
        candidates = _widest(candidates, lines)
    if not candidates:
        columns = " or ".join(map(repr, keys))
        missing = f"no header with a column {columns}" if keys else "no header"
        start = lines[0].text.strip()[:60]
        raise error_at(path, lines[0].number, f"not JSON, and {missing}; it begins {start!r}")
    # Of one line's delimiters, the one that gives the most columns wins.
    return min(candidates, key=lambda header: (header.lines_above, -len(header.cells)))


def _split_line(text: str, delimiter: str) -> list[str]:
    reader = csv.reader([text.strip("\r\n")], delimiter=delimiter, skipinitialspace=True)
    return next(reader, [])


def _names_a_key(cells: list[str], keys: tuple[str, ...]) -> bool:
    names = {cell.strip().casefold() for cell in cells}
    return any(key.casefold() in names for key in keys)


def _count_filled(cells: list[str]) -> int:
    return len([cell for cell in cells if cell.strip()])


def _widest(candidates: list[_Header], lines: list[Line]) -> list[_Header]:
    """Keep the candidates that fill as many cells as the fullest row does, with any delimiter."""
    texts = [line.text for line in lines]
    widths = {}
    for delimiter in DELIMITERS:
        rows = csv.reader(texts, delimiter=delimiter)
        widths[delimiter] = max(map(_count_filled, rows))
    max_width = max(widths.values())
    return [
        header
        for header in candidates
        if _count_filled(header.cells) == widths[header.delimiter] == max_width
    ]


def _parse_rows(
    lines: Iterator[Line], path: Path, delimiter: str, skip_spaces: bool
) -> Iterator[_TableRow]:
    """Run `csv.reader` over the lines, and note which of them each row came from."""
    row_lines: list[Line] = []

    def feed_reader() -> Iterator[str]:
        row_length = 0
        for line in lines:
            if not row_lines:
                row_length = 0
            row_lines.append(line)
            row_length += len(line.text)
            if row_length > MAX_ROW_LENGTH:
                raise row_too_long_at(path, row_lines[0].number)
            yield re.sub("\r\n?", "\n", line.text)

    reader = csv.reader(
        feed_reader(), delimiter=delimiter, skipinitialspace=skip_spaces, strict=True
    )
    try:
        for cells in reader:
            yield _TableRow(cells, row_lines[0].number, [line.text for line in row_lines])
            row_lines.clear()
    except csv.Error as error:
        cause = f"its quotes are not closed or doubled ({error})"
        raise error_at(path, row_lines[0].number, cause) from None


def _to_records(rows: Iterator[_TableRow], path: Path, delimiter: str) -> Iterator[Record]:
    """Name each row's cells after the first row, which is the header."""
    header = next(rows)
    names = [cell.strip().strip('"') for cell in header.cells]
    for name in names:
        if name and names.count(name) > 1:
            raise error_at(path, header.line_number, f"two columns are called {name!r}")

    for cells, line_number, texts in rows:
        stripped = [cell.strip() for cell in cells]
        if not any(stripped) or stripped == names:  # an empty row, or the header again
            continue
        if _has_stray_quote(texts, delimiter, len(names)):
            raise error_at(path, line_number, STRAY_QUOTE.format(count=len(texts)))
        extra_cells = cells[len(names) :]
        missing_columns = names[len(cells) :]
        if any(extra_cells) or any(missing_columns):
            cause = f"the row has {len(cells)} cells, and the header {len(names)}"
            raise error_at(path, line_number, cause)
        yield Record(dict(zip(names, cells, strict=False)), line_number)


def _has_stray_quote(texts: list[str], delimiter: str, num_columns: int) -> bool:
    """Return whether a row spans several lines, each of which looks like a row of its own."""
    texts = [text for text in texts if text.strip()]
    if len(texts) < 2 or num_columns < 2:
        return False
    if any(text.count(delimiter) != num_columns - 1 for text in texts):
        return False
    if delimiter == "\t":
        return True
    # Prose is full of commas, so a delimiter must also directly follow the end of a sentence.
    return bool(re.search(rf"[.?!=]{re.escape(delimiter)}\S", texts[0]))


def _refuse_total_row(last: Record, path: Path) -> None:
    """Refuse the row of sums under a spreadsheet's table, which would be trained as a prompt."""
    first_cell = next(iter(last.fields.values()))
    if first_cell.strip(" :").casefold() in TOTAL_ROW_TITLES:
        cause = (
            f"the last row begins {first_cell!r}, as a spreadsheet's row of sums does. "
            "Delete it, or if it is data, save the file as JSONL"
        )
        raise error_at(path, last.place, cause)
