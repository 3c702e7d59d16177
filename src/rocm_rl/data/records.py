"""What every reader of a file yields, and how it says where something is wrong."""

from pathlib import Path
from typing import Any, NamedTuple

from rocm_rl.errors import UsageError

LONGEST_ROW = 4 << 20  # characters
TOO_LONG = f"the row is longer than {LONGEST_ROW >> 20} MiB"
Place = int | str  # a line's number, or words such as "row 3" where lines mean nothing


class Line(NamedTuple):
    text: str
    number: int
    offset: int | None  # in bytes, where reading can go on from there


class Record(NamedTuple):
    fields: Any
    place: Place
    offset: int | None = None


def in_words(place: Place) -> str:
    return f"line {place}" if isinstance(place, int) else place


def at_place(path: Path, place: Place, cause: str) -> UsageError:
    return UsageError(f"{path}, {in_words(place)}: {cause}.")
