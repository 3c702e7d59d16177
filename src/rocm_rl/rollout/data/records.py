"""The records that every file reader yields, and errors that say where in a file the cause is."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from rocm_rl.config.errors import UsageError
from rocm_rl.rollout.data.cells import TableColumn

MAX_ROW_LENGTH = 4 << 20  # characters

# A line number, or words such as "row 3" in a format where lines mean nothing.
Place = int | str


class Line(NamedTuple):
    """A line of a text file. A line that is longer than a row may be comes in several pieces."""

    text: str
    number: int
    offset: int  # in bytes, if the text is encoded as UTF-8
    is_too_long: bool


@dataclass(frozen=True)
class FileLayout:
    """What a file as a whole says about the fields of its rows."""

    # A table's columns, by name.
    columns: dict[str, TableColumn] = field(default_factory=dict)
    # The nested fields in a Parquet schema, as `a.b`. A row lacks those that are null.
    nested_names: frozenset[str] = frozenset()


class Record(NamedTuple):
    """One value read from a file, not yet checked to be a valid row."""

    fields: Any
    place: Place
    offset: int | None = None  # in bytes, if the record can be read again from there
    layout: FileLayout = FileLayout()


def describe_place(place: Place) -> str:
    """Return a place as it is written in a message, such as "line 7" or "row 3"."""
    return f"line {place}" if isinstance(place, int) else place


def error_at(path: Path, place: Place, cause: str) -> UsageError:
    return UsageError(f"{path}, {describe_place(place)}: {cause}.")


def row_too_long_at(path: Path, place: Place, limit: int = MAX_ROW_LENGTH) -> UsageError:
    return error_at(path, place, f"the row is longer than {limit >> 20} MiB")
