"""JSONL, JSON, Parquet, CSV and TSV as records. The content says which it is, whatever the file is called."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, TextIO

from rocm_rl.data.records import LONGEST_ROW, TOO_LONG, Line, Record, at_place
from rocm_rl.data.tables import table
from rocm_rl.errors import UsageError

WRAPPERS = ("data", "rows", "items", "examples", "records")  # under which a JSON file may keep its list of rows
UNDECODED = re.compile("[\udc80-\udcff]")


def _lines(text: TextIO, path: Path, with_offsets: bool, of_any_length: bool = False) -> Iterator[Line]:
    offset = 0
    for number in count(1):
        line = text.readline(-1 if of_any_length else LONGEST_ROW + 1)
        if not line:
            return
        if len(line) > LONGEST_ROW and not of_any_length:
            raise at_place(path, number, TOO_LONG)
        if not line.isascii() and (byte := UNDECODED.search(line)):
            place = len(line[: byte.start()].encode()) + 1
            raise at_place(path, number, f"byte {place} is not UTF-8; save the file as UTF-8")
        yield Line(line.removeprefix("\ufeff"), number, offset if with_offsets else None)
        offset += len(line.encode())


def _bad_json(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "the row nests too deep"
    return f"not valid JSON ({getattr(error, 'msg', error)})"


def json_line(text: str, path: Path, line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise at_place(path, line, _bad_json(error)) from None


def _wrapped_rows(value: Any, keys: tuple[str, ...]) -> list[Any] | None:
    """Of an object such as {"data": [...]}. One that has a prompt itself is a row."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else None
    is_row = {key.casefold() for key in keys} & {name.casefold() for name in value} if keys else len(value) > 1
    return None if is_row else next((value[name] for name in WRAPPERS if isinstance(value.get(name), list)), None)


def _json_document(text: str, path: Path, keys: tuple[str, ...]) -> Iterator[Record]:
    """A list of rows, which may end in a comma, or objects that each span lines."""
    text = text.rstrip()
    text = text[:-99] + re.sub(r",(\s*\]\s*\}?)$", r"\1", text[-99:])
    values = []
    end = 0
    while start := re.compile(r"\S").search(text, end):
        try:
            value, end = json.JSONDecoder().raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            is_cut = getattr(error, "pos", 0) >= len(text)
            cause = "the list of rows is not closed" if is_cut else _bad_json(error)
            raise at_place(path, getattr(error, "lineno", 1), cause) from None
        values.append(value)
    rows = _wrapped_rows(values[0], keys) if len(values) == 1 else None
    for number, fields in enumerate(values if rows is None else rows, 1):
        if len(text) > LONGEST_ROW and len(json.dumps(fields, ensure_ascii=False)) > LONGEST_ROW:
            raise at_place(path, f"row {number}", TOO_LONG)
        yield Record(fields, f"row {number}")


def _is_json_row(line: str, keys: tuple[str, ...]) -> bool:
    """Whether the first line of a JSON file is a row by itself, or meant to be."""
    try:
        return _wrapped_rows(json.loads(line), keys) is None
    except (ValueError, RecursionError):
        opens_list = re.match(rf'\s*(\[|\{{\s*"({"|".join(WRAPPERS)})"\s*:\s*\[)', line)
        return not (opens_list or line.rstrip().endswith(("{", "[", ",")))


def _parquet(path: Path) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    numbers = count(1)
    try:
        for batch in pyarrow.parquet.ParquetFile(path).iter_batches(256):
            for place in range(len(batch)) if batch.nbytes > LONGEST_ROW else ():
                if batch.slice(place, 1).nbytes > LONGEST_ROW:
                    raise at_place(path, f"row {next(numbers) + place}", TOO_LONG)
            for fields in batch.to_pylist():
                yield Record(fields, f"row {next(numbers)}")
    except pyarrow.ArrowException as error:
        raise UsageError(f"{path} is a damaged Parquet file: {error}") from None


def _text_records(file: io.BufferedReader, path: Path, keys: tuple[str, ...], seekable: bool) -> Iterator[Record]:
    head = file.peek(1 << 16)
    encoding = json.detect_encoding(head).removesuffix("-sig")
    start = head.decode(encoding, errors="ignore").lstrip("\ufeff \t\r\n")
    text = io.TextIOWrapper(file, encoding, "surrogateescape" if encoding == "utf-8" else "strict", newline="")
    is_json = re.match(r"\{|\[\s*[\[{\]]|$", start) or path.suffix == ".jsonl"
    if not is_json:
        yield from table(_lines(text, path, with_offsets=False), keys, path)
        return
    may_be_one_line = re.match(rf'\[|\{{\s*"({"|".join(WRAPPERS)})"', start)
    lines = _lines(text, path, seekable and encoding == "utf-8", of_any_length=bool(may_be_one_line))
    first = list(islice((line for line in lines if line.text.strip()), 1))
    if first and not _is_json_row(first[0].text, keys):
        blank = "\n" * (first[0].number - 1)
        yield from _json_document(blank + "".join(line.text for line in chain(first, lines)), path, keys)
        return
    for line in chain(first, lines):
        if len(line.text) > LONGEST_ROW:
            raise at_place(path, line.number, TOO_LONG)
        if line.text.strip():
            yield Record(json_line(line.text, path, line.number), line.number, line.offset)


def records(path: Path, keys: tuple[str, ...]) -> Iterator[Record]:
    stored: Any = path.open("rb", buffering=1 << 16)
    with stored:
        magic = stored.peek(4)[:4]
        if magic == b"PAR1":
            yield from _parquet(path)
            return
        if magic == b"PK\x03\x04":
            raise UsageError(f"{path} is a zip archive or a spreadsheet. Save its table as CSV.")
        file = io.BufferedReader(gzip.GzipFile(fileobj=stored), 1 << 16) if magic[:2] == b"\x1f\x8b" else stored
        try:
            yield from _text_records(file, path, keys, seekable=file is stored and path.is_file())
        except (EOFError, zlib.error) as error:
            raise UsageError(f"{path} is a damaged gzip file: {error}.") from None
        except UnicodeError:
            raise UsageError(f"{path} begins as UTF-16, but does not go on so. Save it as UTF-8.") from None
