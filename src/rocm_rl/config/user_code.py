"""Load what a flag names of the user's own code."""

import importlib
import pickle
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rocm_rl.errors import UsageError

PICKLE = ".pickle"  # how `rocm_rl.train` hands an object to the job's processes


def absolute(path: str) -> str:
    """The same `file.py:name`, as a process in another folder finds it."""
    file, _, name = path.rpartition(":")
    return f"{Path(file).absolute()}:{name}" if file.endswith(".py") else path


def load_object(path: str, flag: str) -> Any:
    """`path` is `package.module.name` or `file.py:name`. None if that has no such name."""
    module, _, name = path.rpartition(":" if ":" in path else ".")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        if path.endswith(PICKLE):
            return pickle.loads(Path(path).read_bytes())
        names = runpy.run_path(module) if module.endswith(".py") else vars(importlib.import_module(module))
    except (Exception, SystemExit) as error:
        raise UsageError(f"{flag} {path}: {type(error).__name__}: {error}") from None
    return names.get(name)


def load_function(path: str, flag: str) -> Callable[..., Any]:
    function = load_object(path, flag)
    if not callable(function):
        module, _, name = path.rpartition(":" if ":" in path else ".")
        raise UsageError(f"{flag} {path}: {module} has no function {name!r}.")
    return function
