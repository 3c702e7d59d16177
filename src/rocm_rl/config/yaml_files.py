"""A user's YAML file, within limits."""

from pathlib import Path
from typing import Any

import yaml

from rocm_rl.errors import UsageError

LARGEST_FILE = 256 << 10
MOST_VALUES = 100_000  # with every alias counted as often as it is used


def _too_many_values(content: Any) -> bool:
    waiting = [content]
    count = 0
    while waiting and count <= MOST_VALUES:
        value = waiting.pop()
        if isinstance(value, dict | list | tuple):
            count += len(value)
            waiting.extend(value.values() if isinstance(value, dict) else value)
    return count > MOST_VALUES


def read_yaml(file: str, flag: str) -> dict[Any, Any]:
    try:
        with Path(file).open("rb") as stored:
            raw = stored.read(LARGEST_FILE + 1)
        if len(raw) > LARGEST_FILE:
            raise UsageError(f"{flag} {file} has more than {LARGEST_FILE >> 10} KiB.")
        content = yaml.safe_load(raw)
    except OSError as error:
        raise UsageError(f"{flag}: cannot read {file}: {error.strerror}.") from None
    except RecursionError:
        raise UsageError(f"{flag} {file} nests too deeply.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UsageError(f"{flag} {file} is not YAML: {' '.join(str(error).split())}") from None
    if _too_many_values(content):
        raise UsageError(f"{flag} {file} has more than {MOST_VALUES:,} values, with its aliases expanded.")
    if not isinstance(content, dict | None):
        raise UsageError(f"{flag} {file} must hold lines of `key: value`.")
    return content or {}
