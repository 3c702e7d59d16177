"""A job's evaluation sets, from --eval-prompt-data or from Miles' --eval-config."""

import os
import re
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, PositiveInt, ValidationError

from rocm_rl.config.settings import Evaluation, RuleName, Section
from rocm_rl.config.yaml_files import read_yaml
from rocm_rl.errors import UsageError

FLAG = "--eval-config"


class EvalSet(Section):
    """What is None comes from the job's flags."""

    name: str
    path: str
    rm_type: RuleName | None = None
    input_key: str | None = None
    label_key: str | None = None
    tool_key: str | None = None
    metadata_key: str | None = None
    metadata_overrides: dict[str, Any] = Field(default={})
    n_samples_per_eval_prompt: PositiveInt | None = None
    temperature: NonNegativeFloat | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: int | None = None
    max_response_len: PositiveInt | None = None
    stop: list[str] | None = None
    stop_token_ids: list[int] | None = None

    def given(self, *names: str) -> dict[str, Any]:
        return self.model_dump(include=set(names), exclude_none=True)


def _with_variables(path: str) -> str:
    """Miles reads the file with OmegaConf, whose `${oc.env:NAME,default}` recipes use for folders."""

    def value(match: re.Match[str]) -> str:
        if match[1] not in os.environ and match[2] is None:
            raise UsageError(f"{FLAG}: the path {path} needs the variable {match[1]}.")
        return os.environ.get(match[1], match[2])

    return re.sub(r"\$\{oc\.env:(\w+)(?:,\s*([^}]*))?\}", value, path)


def _from_file(file: str) -> list[EvalSet]:
    content = read_yaml(file, FLAG)
    content = content.get("eval", content)
    sets = content.get("datasets") if isinstance(content, dict) else None
    try:
        if isinstance(sets, dict):
            sets = [{"name": name, **fields} for name, fields in sets.items()]
        entries = [{**(content.get("defaults") or {}), **fields} for fields in sets or ()]
    except TypeError:
        entries = []
    if not entries:
        raise UsageError(f"{FLAG} {file} needs `eval: datasets:` with sets that each have a `name` and a `path`.")
    found: list[EvalSet] = []
    for number, entry in enumerate(entries, 1):
        try:
            one = EvalSet.model_validate(entry | {"name": str(entry["name"])} if "name" in entry else entry)
        except ValidationError as error:
            first = error.errors()[0]
            cause = first["msg"].lower()
            if first["type"] == "extra_forbidden":
                cause = f"no such key. A set may have {', '.join(EvalSet.model_fields)}"
            raise UsageError(f"{FLAG} {file}, set {number}, {first['loc'][0]}: {cause}.") from None
        if any(other.name == one.name for other in found):
            raise UsageError(f"{FLAG} {file} has two sets called {one.name}.")
        found.append(one.model_copy(update={"path": _with_variables(one.path)}))
    return found


def eval_sets_of(evaluation: Evaluation) -> list[EvalSet]:
    if evaluation.eval_config:
        return _from_file(evaluation.eval_config)
    words = evaluation.eval_prompt_data
    return [EvalSet(name=name, path=path) for name, path in zip(words[::2], words[1::2], strict=True)]
