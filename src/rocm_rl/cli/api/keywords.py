"""Turn keyword arguments into the flags of `rocm-rl train`, and objects into files."""

import inspect
import json
import os
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import chain
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from rocm_rl.cli.api.images import as_path
from rocm_rl.config.errors import UsageError
from rocm_rl.config.flags import SHORTHANDS, is_switch, option, parse, without
from rocm_rl.config.job_file.reading import read_job_file
from rocm_rl.config.user_code import PICKLE
from rocm_rl.plan.saving import DEFAULT_FOLDER


def _words(name: str, value: Any) -> list[str]:
    """Return one keyword as words of a command line."""
    if name == "save" and isinstance(value, bool):
        return [f"--save={DEFAULT_FOLDER}" if value else "--no-save"]
    if value is True:
        return [option(name)]
    if value is False:
        return [option(f"no_{name}")] if is_switch(name) else []
    if name == "eval_prompt_data" and isinstance(value, Mapping):
        value = list(chain.from_iterable(value.items()))
    if isinstance(value, list | tuple):
        return [option(name), *map(str, value)]
    text = json.dumps(value) if isinstance(value, Mapping) else str(value)
    return [f"{option(name)}={text}"]


def command_line(keywords: Mapping[str, Any]) -> list[str]:
    """Return the flags. None leaves one out, and a trailing underscore, as in `async_`, goes."""
    argv = []
    for keyword, value in keywords.items():
        name = keyword.removesuffix("_")
        if callable(value):
            raise UsageError(
                f"{keyword}= takes what {option(name)} takes, and not a function or class."
            )
        if value is False and not is_switch(name) and name != "save":
            # The flag is left out, so a misspelt name would pass unless it is checked here.
            parse([option(name)])
        if value is not None:
            argv += _words(name, value)
    return argv


def with_job_file(config: Any, keywords: Mapping[str, Any], replaced: list[str]) -> dict[str, Any]:
    """Return the keywords on top of the file's flags, less the flags that objects have `replaced`.

    None leaves the file's value in place.
    """
    if not isinstance(config, str | os.PathLike):
        raise UsageError("config= takes the path of a YAML file. Pass a dictionary as **keywords.")
    given = {name.removesuffix("_"): value for name, value in keywords.items() if value is not None}
    # `rehearse=False` undoes the file's `rehearse: true`, and says nothing about other values.
    undone = [name for name in SHORTHANDS if given.get(name) is False]
    overrides = without(given, undone) | dict.fromkeys(replaced)
    in_file = read_job_file(config, overrides)
    for name in undone:
        setting, value = SHORTHANDS[name]
        in_file.pop(name, None)
        if in_file.get(setting) == value:
            del in_file[setting]
    if in_file.get("dry_run"):
        raise UsageError(f"{config} has dry_run. Remove it, and plan with rocm_rl.make_plan.")
    if "skip_workaround" in given:  # a keyword replaces the file's list
        in_file.pop("skip_workaround", None)
    return without(in_file, ["json"]) | given


def _write_rows(rows: Iterable[Any], file: Path) -> None:
    with file.open("w", encoding="utf-8") as out:
        for number, row in enumerate(rows):
            if not isinstance(row, Mapping):
                kind = type(row).__name__
                raise UsageError(
                    f"prompt_data[{number}] is a {kind}. Each row must be a dictionary."
                )
            try:
                print(json.dumps(dict(row), default=partial(as_path, file.parent)), file=out)
            except (TypeError, ValueError) as error:
                raise UsageError(
                    f"prompt_data[{number}] cannot be stored as JSON: {error}."
                ) from None


def prompt_file(prompt_data: Any, folder: Path) -> str:
    """Return the path of the prompts. Rows that are given as objects are written to `folder`."""
    if isinstance(prompt_data, str | os.PathLike):
        return os.fspath(prompt_data)
    if isinstance(prompt_data, Mapping) or not isinstance(prompt_data, Iterable):
        raise UsageError("prompt_data must be a path, or a list of rows.")
    file = folder / "prompts.jsonl"
    _write_rows(prompt_data, file)
    return str(file)


def _users_module(value: Any) -> ModuleType | None:
    """Return the module that defines a function or an instance's class, if it is the user's."""
    code = value.func if isinstance(value, partial) else value
    module = inspect.getmodule(code if inspect.isroutine(code) else type(code))
    if module is None:
        return None
    package = module.__name__.partition(".")[0]
    return None if package in ("rocm_rl", "builtins") else module


def pickled(value: Any, name: str, folder: Path) -> str:
    """Write the object to a file in `folder`, and return its path.

    The user's code goes along by value, since the job cannot import a script or a notebook.
    """
    module = _users_module(value)
    if module:
        cloudpickle.register_pickle_by_value(module)
    try:
        content = cloudpickle.dumps(value)
    except Exception as error:
        raise UsageError(f"{name}= cannot be sent to the job's processes: {error}.") from None
    finally:
        if module:
            cloudpickle.unregister_pickle_by_value(module)
    file = folder / f"{name}{PICKLE}"
    file.write_bytes(content)
    return str(file)
