"""Rows of a JSONL file, with errors that name the file, the line and the cause."""

import codecs
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rocm_rl.errors import UsageError


@dataclass(frozen=True)
class Row:
    fields: dict[str, Any]
    path: Path
    line: int
    offset: int

    def error(self, cause: str) -> UsageError:
        return _error(self.path, self.line, cause)

    def find(self, *keys: str) -> str | None:
        """The first of `keys` that the row has, as the row spells it."""
        for key in keys:
            spellings = [name for name in self.fields if name.strip().casefold() == key.casefold()]
            if key in spellings or len(spellings) == 1:
                return key if key in spellings else spellings[0]
            if spellings:
                raise self.error(f"both {spellings[0]!r} and {spellings[1]!r} could be {key!r}")
        return None

    def get(self, *keys: str) -> Any:
        if (key := self.find(*keys)) is None:
            raise self.error(f"no field {' or '.join(map(repr, keys))}; it has {', '.join(map(repr, self.fields))}")
        return self.fields[key]

    def text(self, *keys: str) -> str:
        """A field that is text or a number. Spreadsheets turn 7 into 7.0; that is undone."""
        value = self.get(*keys)
        if isinstance(value, bool) or not isinstance(value, str | int | float) or value != value:
            raise self.error(f"{keys[0]!r} must be text or a number, not {json.dumps(value)[:40]}")
        return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _error(path: Path, line: int, cause: str) -> UsageError:
    return UsageError(f"{path}, line {line}: {cause}.")


def _decode(raw: bytes, path: Path, line: int) -> dict[str, Any]:
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise _error(path, line, "the file is UTF-16; save it as UTF-8")
    try:
        fields = json.loads(raw.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise _error(path, line, f"byte {error.start + 1} is not UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise _error(path, line, f"not one JSON object on one line ({getattr(error, 'msg', error)})") from None
    if not isinstance(fields, dict):
        raise _error(path, line, f"expected a JSON object, found a {type(fields).__name__}")
    return fields


def read_rows(path: Path, offset: int = 0, first_line: int = 1) -> Iterator[Row]:
    try:
        file = path.open("rb")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    found = False
    with file:
        if offset:
            file.seek(offset)
        for line, raw in enumerate(file, first_line):
            if raw.removeprefix(codecs.BOM_UTF8).strip():
                found = True
                yield Row(_decode(raw, path, line), path, line, offset)
            offset += len(raw)
    if not found:
        raise UsageError(f"{path} has no rows.")
