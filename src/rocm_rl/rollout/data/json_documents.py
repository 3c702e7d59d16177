"""Reads JSON files whose rows do not have a line each.

Such a file is a list of rows, a wrapper such as `{"data": [...]}`, or indented objects one after
another. The standard decoder parses one row at a time, so a huge row is refused before it fills
the memory.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rocm_rl.config.errors import UsageError
from rocm_rl.rollout.data.records import MAX_ROW_LENGTH, Place, Record, error_at, row_too_long_at

WRAPPER_KEYS = ("data", "rows", "items", "examples", "records")
NON_SPACE = re.compile(r"\S")


def document_records(
    pieces: Iterator[str], path: Path, keys: tuple[str, ...], first_line: int
) -> Iterator[Record]:
    """Yield the rows of the text that `pieces` make up. An object with one of `keys` is a row."""
    reader = _JsonReader(pieces, path, first_line)
    for number, fields in enumerate(_read_rows(reader, keys), start=1):
        yield Record(fields, f"row {number}")
    if reader.peek():
        raise reader.error(
            "more text follows the list of rows. In JSONL, each line must be an object"
        )


def wrapped_rows(value: Any, keys: tuple[str, ...]) -> list[Any] | None:
    """Return the rows of a list or of a wrapper, or None if the value is neither."""
    if isinstance(value, list):
        return value
    if not isinstance(value, dict):
        return None
    if keys and any(_is_row_key(name, keys) for name in value):
        return None
    if not keys and len(value) > 1:
        return None
    for name in WRAPPER_KEYS:
        if isinstance(value.get(name), list):
            return value[name]
    return None


def json_error_cause(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "the row nests too deep"
    return f"not valid JSON ({getattr(error, 'msg', error)})"


def _is_row_key(name: str, keys: tuple[str, ...]) -> bool:
    return any(name.casefold() == key.casefold() for key in keys)


class _JsonReader:
    """Reads JSON values from a buffer that holds little more than two of the longest rows."""

    def __init__(self, pieces: Iterator[str], path: Path, first_line: int) -> None:
        self._path = path
        self._pieces = pieces
        self._buffer = ""
        self._position = 0
        self._line = first_line  # the line of `_position`

    def peek(self) -> str:
        """Skip white space, and return the next character, or "" at the end."""
        while True:
            self._fill()
            if self._position == len(self._buffer):
                return ""
            match = NON_SPACE.search(self._buffer, self._position)
            if match:
                self._move_to(match.start())
                return match[0]
            self._move_to(len(self._buffer))

    def skip(self, character: str) -> bool:
        """Skip this character if it comes next, and return whether it did."""
        if self.peek() != character:
            return False
        self._position += 1
        return True

    def read_value(self, place: Place | None = None) -> Any:
        """Read the next value. An error leaves the position where it was.

        `place` names the value if it is too long. The default is its first line.
        """
        self.peek()
        self._fill()
        place = place or self._line
        try:
            value, end = json.JSONDecoder().raw_decode(self._buffer, self._position)
        except json.JSONDecodeError as error:
            raise self._decode_error(error, place) from None
        except (ValueError, RecursionError) as error:
            raise self.error(json_error_cause(error)) from None
        if end - self._position > MAX_ROW_LENGTH:
            raise row_too_long_at(self._path, place)
        self._move_to(end)
        return value

    def error(self, cause: str) -> UsageError:
        return error_at(self._path, self._line, cause)

    def missing(self, expected: str) -> UsageError:
        """Return the error for a delimiter that should come next, and does not."""
        if not self.peek():
            return self.error("the list of rows is not closed")
        return self.error(f"not valid JSON (Expecting {expected})")

    def _decode_error(self, error: json.JSONDecodeError, place: Place) -> UsageError:
        # For an open string, the decoder reports where it starts, and not how far it has read.
        is_open_string = error.msg.startswith("Unterminated string")
        read_up_to = len(self._buffer) if is_open_string else error.pos
        if read_up_to - self._position > MAX_ROW_LENGTH:
            return row_too_long_at(self._path, place)
        cause = json_error_cause(error)
        error_line = self._line_of(error.pos)
        if error_line != self._line:
            cause += f", in the value that begins on line {self._line}"
        return error_at(self._path, error_line, cause)

    def _line_of(self, position: int) -> int:
        return self._line + self._buffer.count("\n", self._position, position)

    def _move_to(self, position: int) -> None:
        self._line = self._line_of(position)
        self._position = position

    def _fill(self) -> None:
        """Make the buffer reach further than the longest row, unless the text ends first."""
        unread = len(self._buffer) - self._position
        if unread > MAX_ROW_LENGTH:
            return
        new_pieces = []
        for piece in self._pieces:
            new_pieces.append(piece)
            unread += len(piece)
            if unread > 2 * MAX_ROW_LENGTH:
                break
        if new_pieces:
            self._buffer = self._buffer[self._position :] + "".join(new_pieces)
            self._position = 0


def _read_rows(reader: _JsonReader, keys: tuple[str, ...]) -> Iterator[Any]:
    if reader.skip("["):
        yield from _read_list_items(reader)
        return
    try:
        first = reader.read_value()
    except UsageError:
        # A wrapper may be longer than any row. For anything else, the error stands.
        if not _enter_wrapper(reader, keys):
            raise
        yield from _read_list_items(reader)
        if not _leave_wrapper(reader, keys):
            raise
        return

    is_only_value = not reader.peek()
    rows = wrapped_rows(first, keys) if is_only_value else None
    if rows is not None:
        yield from rows
        return
    yield first
    while reader.peek():
        yield reader.read_value()


def _read_list_items(reader: _JsonReader) -> Iterator[Any]:
    """Yield the items of the list that has just been opened. It may end in a comma."""
    number = 1
    while not reader.skip("]"):
        yield reader.read_value(place=f"row {number}")
        if not reader.skip(",") and reader.peek() != "]":
            raise reader.missing("',' delimiter")
        number += 1


def _enter_wrapper(reader: _JsonReader, keys: tuple[str, ...]) -> bool:
    """Read an object up to the start of its list of rows, and return whether it has one."""
    try:
        while reader.skip("{") or reader.skip(","):
            name = reader.read_value()
            if not isinstance(name, str) or _is_row_key(name, keys) or not reader.skip(":"):
                return False
            if name in WRAPPER_KEYS and reader.skip("["):
                return True
            reader.read_value()
    except UsageError:
        return False
    return False


def _leave_wrapper(reader: _JsonReader, keys: tuple[str, ...]) -> bool:
    """Read the rest of that object, and return whether it really is a wrapper, and not a row."""
    while reader.skip(","):
        name = reader.read_value()
        if _is_row_key(str(name), keys) or not reader.skip(":"):
            return False
        reader.read_value()
    if not reader.skip("}"):
        raise reader.missing("'}'")
    return True
