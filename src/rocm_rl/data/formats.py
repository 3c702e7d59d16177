"""JSONL, JSON, Parquet, CSV and TSV as records. The content says which it is, whatever the file is called."""

import codecs
import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

from rocm_rl.errors import UsageError

LONGEST_ROW = 4 << 20  # bytes
TOO_LONG = f"the row is longer than {LONGEST_ROW >> 20} MiB"
TITLE_LINES = 20  # that may stand above a table's header
Record = tuple[Any, int, int | None]  # fields, line, and the byte offset if it can be used
Line = tuple[str, int, int | None]


def at_line(path: Path, line: int, cause: str) -> UsageError:
    return UsageError(f"{path}, {'row' if path.suffix == '.parquet' else 'line'} {line}: {cause}.")


def _lines(file: Any, path: Path, seekable: bool, whole: bool) -> Iterator[Line]:
    """A `whole` JSON document may be one line of any length."""
    if file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        try:
            file, seekable = io.BytesIO(file.read().decode("utf-16").encode()), False
        except UnicodeDecodeError as error:
            raise UsageError(f"{path} begins as UTF-16, but byte {error.start + 1} is not.") from None
    offset = 0
    for number in count(1):
        if not (raw := file.readline(-1 if whole else LONGEST_ROW + 1)):
            return
        if len(raw) > LONGEST_ROW and not whole:
            raise at_line(path, number, TOO_LONG)
        try:
            yield raw.decode("utf-8-sig"), number, offset if seekable else None
        except UnicodeDecodeError as error:
            raise at_line(path, number, f"byte {error.start + 1} is not UTF-8; save the file as UTF-8") from None
        offset += len(raw)


def _bad_json(error: Exception) -> str:
    return (
        "the row nests too deep"
        if isinstance(error, RecursionError)
        else f"not valid JSON ({getattr(error, 'msg', error)})"
    )


def json_line(text: str, path: Path, line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise at_line(path, line, _bad_json(error)) from None


def _json_document(text: str, path: Path) -> Iterator[Record]:
    """A list of rows, a list under one key as in {"data": [...]}, or objects that each span lines."""
    opening = re.match(r'\s*(\[|\{\s*"(?:data|rows|items|examples|records)"\s*:\s*\[)?', text)
    assert opening
    listed, wrapped, at, line, counted = bool(opening[1]), opening[1] not in (None, "["), opening.end(), 1, 0
    gap, decoder = re.compile(r"\s*,?\s*" if listed else r"\s*"), json.JSONDecoder()
    while True:
        at = gap.match(text, at).end()  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        if at == len(text) or (listed and text[at] == "]"):
            break
        try:
            fields, end = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise at_line(path, getattr(error, "lineno", line), _bad_json(error)) from None
        if end - at > LONGEST_ROW:
            raise at_line(path, line, TOO_LONG)
        yield fields, line, None
        at = end
    if re.sub(r"\s", "", text[at : at + LONGEST_ROW]) != "]" * listed + "}" * wrapped:
        raise at_line(path, line, "the list of rows is not closed, or something follows it")


def _is_whole_header(cells: list[str], mark: str, head: list[Line]) -> bool:
    """Whether it fills as many cells as any of the first lines does, under the delimiter that gives the most."""

    def filled(delimiter: str) -> int:
        rows = csv.reader((text for text, _, _ in head), delimiter=delimiter)
        return max(sum(bool(cell.strip()) for cell in row) for row in rows)

    return sum(bool(cell.strip()) for cell in cells) == filled(mark) == max(map(filled, ",\t;|"))


def _header(head: list[Line], keys: tuple[str, ...], path: Path) -> tuple[int, str]:
    """The header's place among the first lines, and the delimiter."""
    wanted = {key.casefold() for key in keys}
    for place, (text, _, _) in enumerate(head):
        splits = {
            mark: next(csv.reader([text.strip("\r\n")], delimiter=mark, skipinitialspace=True), []) for mark in ",\t;|"
        }
        fitting = [mark for mark, cells in splits.items() if wanted & {cell.strip().casefold() for cell in cells}]
        if not keys and text.strip():  # any columns will do, so only their number tells a title from the header
            fitting = [mark for mark, cells in splits.items() if _is_whole_header(cells, mark, head)]
        if fitting:
            return place, max(fitting, key=lambda mark: len(splits[mark]))
    first = next((line for line in head if line[0].strip()), head[0])
    named = " or ".join(map(repr, keys))
    raise at_line(path, first[1], f"not JSON, and no header with a column {named}; it begins {first[0].strip()[:60]!r}")


def _table(lines: Iterator[Line], keys: tuple[str, ...], path: Path) -> Iterator[Record]:
    csv.field_size_limit(max(LONGEST_ROW, csv.field_size_limit()))
    lines = (
        (part, number, None)
        for number, part in enumerate((one for text, _, _ in lines for one in io.StringIO(text, None)), 1)
    )
    head: list[Line] = list(islice(lines, TITLE_LINES + 1))
    place, mark = _header(head, keys, path)
    texts, line = (text for text, _, _ in chain(head[place:], lines)), place + 1
    reader = csv.reader(texts, delimiter=mark, skipinitialspace=f"{mark} " in head[place][0], strict=True)
    try:
        names = [name.strip().strip('"') for name in next(reader)]
        if repeated := [name for name in names if name and names.count(name) > 1]:
            raise at_line(path, line, f"two columns are called {repeated[0]!r}")
        while (line := place + reader.line_num + 1) and (cells := next(reader, None)) is not None:
            if not any(cell.strip() for cell in cells) or [cell.strip() for cell in cells] == names:
                continue
            if any(cells[len(names) :]) or any(names[len(cells) :]):
                raise at_line(path, line, f"the row has {len(cells)} cells, and the header {len(names)}")
            yield dict(zip(names, cells, strict=False)), line, None
    except csv.Error as error:
        raise at_line(
            path, line, TOO_LONG if "limit" in str(error) else f"its quotes are not closed or doubled ({error})"
        ) from None


def _parquet(path: Path) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        rows = (
            batch.slice(i, 1)
            for batch in pyarrow.parquet.ParquetFile(path).iter_batches(256)
            for i in range(len(batch))
        )
        for number, row in enumerate(rows, 1):
            if row.nbytes > LONGEST_ROW:
                raise at_line(path, number, TOO_LONG)
            yield row.to_pylist()[0], number, None
    except pyarrow.ArrowException as error:
        raise UsageError(f"{path} is a damaged Parquet file: {error}") from None


def _spans_lines(start: str) -> bool:
    return bool(re.match(r'\[\s*[\[{\]]|\{[ \t]*\r?\n|\{\s*"(data|rows|items|examples|records)"\s*:\s*\[\s*\{', start))


def records(path: Path, keys: tuple[str, ...]) -> Iterator[Record]:
    stored: Any = path.open("rb", buffering=1 << 16)
    with stored:
        magic = stored.peek(4)[:4]
        if magic == b"PAR1":
            yield from _parquet(path)
            return
        if magic == b"PK\x03\x04":
            raise UsageError(f"{path} is a zip archive or a spreadsheet. Save its table as CSV.")
        try:
            file = io.BufferedReader(gzip.GzipFile(fileobj=stored), 1 << 16) if magic[:2] == b"\x1f\x8b" else stored
            start = file.peek(1 << 16).replace(b"\0", b"").decode(errors="ignore").lstrip("\ufeff \t\r\n")
            lines = _lines(file, path, seekable=file is stored and path.is_file(), whole=_spans_lines(start))
            if _spans_lines(start):
                yield from _json_document("".join(text for text, _, _ in lines), path)
            elif start.startswith("{") or not start or path.suffix == ".jsonl":
                yield from ((json_line(text, path, line), line, offset) for text, line, offset in lines if text.strip())
            else:
                yield from _table(lines, keys, path)
        except (EOFError, zlib.error) as error:
            raise UsageError(f"{path} is a damaged gzip file: {error}.") from None
