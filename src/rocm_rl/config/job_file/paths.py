"""Find the paths in the values of flags."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

# These name something that the job reads. Most also take a hub id, a URL or an import path.
INPUT_FLAGS = (
    "hf_checkpoint",
    "ref_load",
    "prompt_data",
    "eval_prompt_data",
    "eval_config",
    "sglang_config",
    "opd_teacher_load",
    "forecast_from",
    "env",
    "tools",
)
INPUT_SUFFIX = "_path"
# These name a place that may not exist yet, or that has a placeholder in its name.
PLACE_FLAGS = (
    "run_dir",
    "save",
    "save_hf",
    "load",
    "critic_load",
    "critic_save",
    "dump_details",
    "save_debug_rollout_data",
    "load_debug_rollout_data",
    "offload_train_disk_dir",
)
# What may follow a file's name: the `:name` of a Python object, or a slice of rows.
SELECTOR = re.compile(r"(?<=\.py):[\w.]+$|@\[[^\]]*\]$")


def is_input(flag: str) -> bool:
    return flag in INPUT_FLAGS or flag.endswith(INPUT_SUFFIX)


def map_paths(flag: str, value: Any, change: Callable[[str], str]) -> Any:
    """Return the flag's value, with `change` applied to each part of it that may be a path."""
    if not is_input(flag) and flag not in PLACE_FLAGS:
        return value
    if isinstance(value, str):
        return change(value)
    if not isinstance(value, list):
        return value
    items = list(value)
    positions = range(1, len(items), 2) if flag == "eval_prompt_data" else range(len(items))
    for position in positions:
        items[position] = change(items[position])
    return items


def exists_in(folder: Path, path: str) -> bool:
    """Say whether the path, taken from that folder, names a file or a folder."""
    file = SELECTOR.sub("", path)
    try:
        return bool(file) and (folder / file).exists()
    except OSError:  # as for a long URL or command
        return False


def with_home(path: str) -> str:
    """Replace a leading ~ with the user's home folder, as a shell does."""
    return os.path.expanduser(path)  # noqa: PTH111 (a Path would merge a URL's two slashes)


def from_folder(folder: Path, path: str) -> str:
    """Return the path as an absolute one. A relative one is taken from that folder."""
    return str(folder.absolute() / path)


def with_absolute_paths(flag: str, value: Any) -> Any:
    """Return a value that means the same in any working folder."""
    here = Path.cwd()

    def absolute(path: str) -> str:
        if is_input(flag):
            is_local = exists_in(here, path)
        else:
            is_local = bool(path) and not path.startswith("{run_dir}")
        return from_folder(here, path) if is_local else path

    return map_paths(flag, value, absolute)
