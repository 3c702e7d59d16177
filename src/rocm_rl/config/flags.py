"""Convert between a command line, `Flags` and `Settings`.

`Flags` holds only what was given, so the planner can tell a user's choice from a default.
"""

import difflib
import json
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal, get_args, get_origin

from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from rocm_rl.config.errors import UsageError
from rocm_rl.config.foreign import MODEL_SWITCHES, MODEL_VALUES, WITHOUT_EFFECT
from rocm_rl.config.settings import Settings
from rocm_rl.config.settings.section import option

Flags = dict[str, Any]

PASSTHROUGH = "sglang_"  # an unknown flag with this prefix goes to SGLang
LARGEST_NUMBER = 2**63 - 1  # beyond it, ranges and tensors overflow
FLAG_PATTERN = re.compile(r"--(?P<name>[A-Za-z][\w.-]*)(?:=(?P<value>.*))?", re.DOTALL)
# Switches that stand for a value of another flag.
SHORTHANDS: dict[str, tuple[str, Any]] = {
    "rehearse": ("scale", "rehearsal"),
    "full": ("scale", "full"),
    "bf16": ("dtype", "bf16"),
    "fp32": ("dtype", "fp32"),
    "skip_self_test": ("self_test", False),
    "no_save": ("save", False),  # under the key of --save, so that the later of the two wins
}
ALIASES = {
    "max_weight_staleness": "max_staleness",
    "generate_max_turns": "max_turns",
    "generate_tool_call_parser": "tool_call_parser",
    "max_seq_len": "rollout_max_context_len",
}
SECTIONS: dict[str, Any] = {name: field.annotation for name, field in Settings.model_fields.items()}


def _flag_fields() -> Iterator[tuple[str, tuple[str, FieldInfo]]]:
    for section_name, section in SECTIONS.items():
        for name, field in section.model_fields.items():
            if field.description:  # a field with no help text is not a flag
                yield field.alias or name, (section_name, field)


# Each of our flags, with the name of its section and its field.
FIELDS = dict(_flag_fields())
REQUIRED = [
    name for name, (_, field) in FIELDS.items() if field.is_required() or name == "num_rollout"
]
DEFAULTS = {name: field.default for name, (_, field) in FIELDS.items() if not field.is_required()}
# Flags of other frameworks that are accepted, and have no setting.
FOREIGN = {*WITHOUT_EFFECT, *MODEL_SWITCHES, *MODEL_VALUES}


def _field(name: str) -> FieldInfo:
    _, field = FIELDS[name]
    return field


def is_passthrough(name: str) -> bool:
    return name.startswith(PASSTHROUGH) and name not in FIELDS and name not in FOREIGN


def is_switch(name: str) -> bool:
    """Say whether a flag of ours takes no value, and so has a --no- form."""
    return name in FIELDS and _field(name).annotation in (bool, bool | None)


def choices_of(annotation: object) -> list[str]:
    """Return the values of a Literal type, which may be optional."""
    if get_origin(annotation) is Literal:
        return [str(value) for value in get_args(annotation)]
    choices = []
    for member in get_args(annotation):
        choices += choices_of(member)
    return choices


def is_known(name: str) -> bool:
    if name in FIELDS or name in FOREIGN or name in ALIASES or name in SHORTHANDS:
        return True
    return is_passthrough(name) or is_switch(name.removeprefix("no_"))


def split(argv: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield each flag's name with the words that follow it."""
    name = ""
    values: list[str] = []
    for word in argv:
        match = FLAG_PATTERN.fullmatch(word)
        if match:
            if name:
                yield name, values
            name = match["name"].replace("-", "_")
            values = [] if match["value"] is None else [match["value"]]
        elif name:
            values.append(word)
        else:
            raise UsageError(f"Expected a flag, got {word!r}.")
    if name:
        yield name, values


def parse(argv: Sequence[str]) -> Flags:
    """Parse a command line.

    A flag that is given twice keeps its last value, so that a user's arguments override those of
    a launcher. Only --skip-workaround accumulates.
    """
    flags: Flags = {}
    for spelling, values in split(argv):
        name = ALIASES.get(spelling, spelling)
        if name in FOREIGN or is_passthrough(name):
            flags[name] = values
        elif name == "skip_workaround":
            flags[name] = flags.get(name, []) + _parse_value(name, values)
        elif name in FIELDS and not is_switch(name):
            flags[name] = _parse_value(name, values)
        else:
            key, value = _parse_switch(name)
            if values:
                raise UsageError(f"{option(name)} takes no value, got {values[0]!r}.")
            flags[key] = value
    return flags


def _parse_switch(name: str) -> tuple[str, Any]:
    """Return the flag that a switch sets, and its value. Any other name is an unknown flag."""
    if name in SHORTHANDS:
        return SHORTHANDS[name]
    positive = name.removeprefix("no_")
    if is_switch(positive):
        return positive, name == positive

    negatives = [f"no_{field}" for field in FIELDS if is_switch(field)]
    known = [*FIELDS, *FOREIGN, *SHORTHANDS, *negatives]
    [nearest] = difflib.get_close_matches(name, known, n=1, cutoff=0)
    raise UsageError(f"Unknown flag {option(name)}. The nearest is {option(nearest)}.")


def _is_json(annotation: Any) -> bool:
    """Say whether a value of this type is written as JSON: a dictionary, or a choice of numbers."""
    origin = get_origin(annotation)
    if origin is Literal:
        return isinstance(get_args(annotation)[0], int)
    return origin is dict


def _parse_value(name: str, words: list[str]) -> Any:
    field = _field(name)
    origin = get_origin(field.annotation)
    is_list = origin is list
    if not words or (len(words) > 1 and not is_list):
        expected = "values" if is_list else "one value"
        raise UsageError(f"{option(name)} takes {expected}, got {len(words)}.")

    raw: Any = words if is_list else words[0]
    try:
        if _is_json(field.annotation):
            raw = json.loads(raw)
        value = TypeAdapter(field.rebuild_annotation()).validate_python(raw)
    except json.JSONDecodeError as error:
        raise UsageError(
            f"{option(name)} needs JSON: {error.msg} at character {error.pos + 1}."
        ) from None
    except ValidationError as error:
        shown = option(name)
        if origin is not dict:  # JSON may hold a secret
            shown += f" {words[0]!r}"
        reason = error.errors()[0]["msg"].lower()
        raise UsageError(f"{shown}: {reason}.") from None

    if isinstance(value, int) and abs(value) > LARGEST_NUMBER:
        raise UsageError(f"{option(name)} is too large. The most is {LARGEST_NUMBER}.")
    return value


def _render_flag(name: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [option(name if value else f"no_{name}")]
    if isinstance(value, list):
        return [option(name), *map(str, value)]
    text = json.dumps(value) if isinstance(value, dict) else str(value)
    if text.startswith("--"):  # as a word of its own, it would be read as a flag
        return [f"{option(name)}={text}"]
    return [option(name), text]


def render(flags: Flags) -> list[str]:
    """Return the command line that parses back to `flags`."""
    argv = []
    for name, value in flags.items():
        argv += _render_flag(name, value)
    return argv


def without(flags: Flags, names: Collection[str]) -> Flags:
    """Return a copy of `flags` that lacks the named ones."""
    return {name: value for name, value in flags.items() if name not in names}


def _require_mandatory_flags(flags: Flags) -> None:
    missing = []
    for name in REQUIRED:
        is_replaced = name == "num_rollout" and "num_epoch" in flags
        if name not in flags and not is_replaced:
            missing.append(option(name))
    if missing:
        raise UsageError(f"Missing {', '.join(missing)}.")


def to_settings(flags: Flags) -> Settings:
    """Sort the flags into their sections, and fill in the defaults."""
    _require_mandatory_flags(flags)
    sections: dict[str, Flags] = {section: {} for section in SECTIONS}
    passthrough = {}
    for name, value in flags.items():
        if name in FIELDS:
            section, _ = FIELDS[name]
            sections[section][name] = value
        elif is_passthrough(name):
            passthrough[name.removeprefix(PASSTHROUGH)] = value
    sections["engine"]["passthrough"] = passthrough
    if flags.get("save") is False:
        sections["checkpoints"] |= {"save": None, "no_save": True}

    try:
        return Settings.model_validate(sections)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][1])
        raise UsageError(f"{option(name)} {first['input']}: {first['msg'].lower()}.") from None


def with_defaults(flags: Flags) -> Flags:
    """Return the flags, with the default of each one that was not given."""
    return DEFAULTS | flags
