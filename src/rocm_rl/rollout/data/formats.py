"""Opens a data file, and hands it to the reader of its format: JSONL, JSON, Parquet, CSV or TSV.

The content decides the format, since a file from the hub's cache or a pipe has no useful name.
"""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from rocm_rl.config.errors import UsageError
from rocm_rl.rollout.data.json_documents import document_records, json_error_cause, wrapped_rows
from rocm_rl.rollout.data.parquet import parquet_records
from rocm_rl.rollout.data.records import MAX_ROW_LENGTH, Line, Record, error_at, row_too_long_at
from rocm_rl.rollout.data.tables import table_records

PARQUET_MAGIC = b"PAR1"
ZIP_MAGIC = b"PK\x03\x04"
GZIP_MAGIC = b"\x1f\x8b"
BOM = "\ufeff"
JSON_START = re.compile(r"\s*(\{|\[\s*([\[{\]]|$))")  # a table's title may begin with "[" too


def read_records(path: Path, keys: tuple[str, ...]) -> Iterator[Record]:
    """Yield a file's records. A row has one of `keys`, and so has a table's header."""
    with path.open("rb") as file:
        magic = file.peek(4)
        if magic.startswith(PARQUET_MAGIC):
            yield from parquet_records(path)
        elif magic.startswith(ZIP_MAGIC):
            raise UsageError(f"{path} is a zip archive or a spreadsheet. Save its table as CSV.")
        elif magic.startswith(GZIP_MAGIC):
            try:
                yield from _text_records(gzip.open(file), path, keys, can_seek=False)  # noqa: SIM115
            except (EOFError, zlib.error) as error:
                raise UsageError(f"{path} is a damaged gzip file: {error}.") from None
        else:
            yield from _text_records(file, path, keys, can_seek=path.is_file())


def parse_json_line(text: str, path: Path, line_number: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise error_at(path, line_number, json_error_cause(error)) from None


def _text_records(file: Any, path: Path, keys: tuple[str, ...], can_seek: bool) -> Iterator[Record]:
    # Not "utf-8-sig", which would hide a BOM from the count of bytes.
    encoding = json.detect_encoding(file.peek(4)).removesuffix("-sig")
    lines = _read_lines(io.TextIOWrapper(file, encoding, newline=""), path)
    first = next((line for line in lines if line.text.strip()), None)
    if first is None:
        return
    lines = chain([first], lines)

    if not JSON_START.match(first.text) and path.suffix != ".jsonl":
        yield from table_records(_refuse_long_lines(lines, path), path, keys)
    elif _is_json_row(first, keys):
        yield from _jsonl_records(lines, path, with_offsets=can_seek and encoding == "utf-8")
    else:
        yield from document_records((line.text for line in lines), path, keys, first.number)


def _read_lines(text: io.TextIOWrapper, path: Path) -> Iterator[Line]:
    """Yield a file's lines, and never hold more than the longest row in memory."""
    number = 1
    offset = 0
    try:
        for piece in iter(lambda: text.readline(MAX_ROW_LENGTH + 1), ""):
            # In files that were joined with `cat`, a later line may have a BOM too.
            yield Line(piece.removeprefix(BOM), number, offset, len(piece) > MAX_ROW_LENGTH)
            offset += len(piece.encode())
            if piece.endswith(("\n", "\r")):
                number += 1
    except UnicodeDecodeError as error:
        # The decoder reads ahead, so the bad byte may be in a later line.
        number += error.object.count(b"\n", 0, error.start)
        cause = f"the text is not {text.encoding.upper()}; save the file as UTF-8"
        raise error_at(path, number, cause) from None


def _refuse_long_lines(lines: Iterator[Line], path: Path) -> Iterator[Line]:
    for line in lines:
        if line.is_too_long:
            raise row_too_long_at(path, line.number)
        yield line


def _is_json_row(line: Line, keys: tuple[str, ...]) -> bool:
    """Return whether a line is one whole row, which makes its file JSONL."""
    try:
        return wrapped_rows(json.loads(line.text), keys) is None
    except (ValueError, RecursionError):
        return False


def _jsonl_records(lines: Iterator[Line], path: Path, with_offsets: bool) -> Iterator[Record]:
    for line in _refuse_long_lines(lines, path):
        if line.text.strip():
            fields = parse_json_line(line.text, path, line.number)
            yield Record(fields, line.number, offset=line.offset if with_offsets else None)
