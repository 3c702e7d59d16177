"""A command line with plug-ins: the flags that they add, their YAML file, and the peers' own functions by name."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from pydantic_core import to_jsonable_python

from rocm_rl.config import flags as flag_io
from rocm_rl.config.flags import Flags, option
from rocm_rl.config.peer_imports import PACKAGES
from rocm_rl.config.settings import Episodes
from rocm_rl.config.user_code import load_function
from rocm_rl.config.yaml_files import read_yaml
from rocm_rl.errors import UsageError

FUNCTIONS = ("custom_generate_function_path", "rollout_function_path", "custom_agent_function_path", "custom_rm_path")
ONLY_OURS = {*Episodes.model_fields, "scale", "engine"}  # a plug-in may mean something else by these
# What the peers ship as a function, and we do by ourselves: the flags that it stands for, and those that it needs.
BUILT_IN: dict[str, tuple[Flags, list[str]]] = {
    "rollout.sglang_rollout.generate": ({}, []),
    "rollout.sglang_rollout.generate_rollout": ({}, []),
    "rollout.generate_hub.single_turn.generate": ({}, []),
    "rollout.generate_hub.multi_turn.generate": ({}, ["generate_tool_specs_path"]),
    "rollout.generate_hub.agentic_tool_call.generate": ({}, ["custom_agent_function_path"]),
    "rollout.fully_async_rollout.generate_rollout_fully_async": ({"fully_async": True}, []),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"A flag that a plug-in adds: {message}.")


def _built_in(path: str) -> tuple[Flags, list[str]] | None:
    package, _, inner = path.partition(".")
    return BUILT_IN.get(inner) if package in PACKAGES else None


def _without_built_ins(flags: Flags) -> Flags:
    kept = dict(flags)
    for name in FUNCTIONS[:2]:
        if meaning := _built_in(flags.get(name, "")):
            implied, needed = meaning
            if missing := [option(other) for other in needed if other not in flags]:
                raise UsageError(f"{option(name)} {flags[name]} needs {missing[0]}.")
            del kept[name]
            kept |= implied
    return kept


def _parser_of_added(flags: Flags) -> _Parser:
    parser = _Parser(add_help=False, allow_abbrev=False, conflict_handler="resolve")
    for name in FUNCTIONS:
        function = load_function(flags[name], option(name)) if flags.get(name) else None
        if add_arguments := getattr(function, "add_arguments", None):
            add_arguments(parser)
    for action in parser._actions:  # it may be a flag of ours too, which this parser never sees
        action.required = False
    return parser


def added_defaults(flags: Flags) -> dict[str, Any]:
    """Of the flags that the functions' `add_arguments` add."""
    return vars(_parser_of_added(flags).parse_args([]))


def _from_yaml(file: str) -> tuple[Flags, dict[str, Any]]:
    """A key that names a flag is that flag, as in the peers. The others are for the user's functions."""
    content = {str(key).replace("-", "_"): value for key, value in read_yaml(file, "--custom-config-path").items()}
    ours = {name: value for name, value in content.items() if name in flag_io.FIELDS and name not in ONLY_OURS}
    theirs = {name: value for name, value in content.items() if name not in ours}
    return {name: value for name, value in ours.items() if value is not None}, theirs


def parse(argv: Sequence[str]) -> Flags:
    """`flags.parse`, for a job that is about to be planned. Plug-ins are loaded only if a flag is unknown."""
    known: list[str] = []
    unknown: list[str] = []
    for name, given in flag_io.split(argv):
        words = [f"{option(name)}={given[0]}"] if len(given) == 1 else [option(name), *given]
        (known if flag_io.is_known(name) else unknown).extend(words)
    flags = _without_built_ins(flag_io.parse(known))
    custom: dict[str, Any] = {}
    if unknown:
        parser = _parser_of_added(flags)
        values, left = parser.parse_known_args(unknown)
        custom = {name: value for name, value in vars(values).items() if value != parser.get_default(name)}
        flag_io.parse(left)  # it names the first of them, and the nearest that we have
    if file := flags.pop("custom_config_path", None):
        ours, theirs = _from_yaml(file)
        flags |= ours
        custom |= theirs
    if custom:
        flags["custom_args"] = to_jsonable_python(custom, fallback=str) | flags.get("custom_args", {})
    return flags
