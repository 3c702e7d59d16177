"""The fault catalogue: `faults.yaml` read, and its conditions tested against a job's facts."""

import operator
import re
from collections.abc import Callable, Mapping
from functools import cache
from importlib import resources
from typing import Any, Literal

import yaml
from pydantic import BaseModel

Facts = Mapping[str, Any]
Action = Literal["applied", "advised", "blocking"]
COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


class Fault(BaseModel, frozen=True, extra="forbid"):
    id: str
    kind: str
    source: str
    confirmed: bool
    cause: str
    fix: str
    when: list[dict[str, Any]] = []  # any one of these, each with all of its tests
    action: Action = "advised"
    flags: list[str] = []
    env: dict[str, str] = {}
    signature: str | None = None

    def applies(self, facts: Facts) -> bool:
        return any(all(holds(facts.get(name), test) for name, test in case.items()) for case in self.when)


def _numbers(value: Any) -> tuple[int, ...]:
    """A count or a version, padded so that 7.2 equals 7.2.0."""
    match = re.match(r"\d+(\.\d+)*", str(value))
    parts = [int(part) for part in match[0].split(".")] if match else []
    return (*parts, 0, 0, 0)[:3]


def holds(value: Any, test: Any) -> bool:
    """A list is a choice, true and false ask whether the fact is set, and `{not: test}` negates.

    `">=7.2,<7.3"` compares numbers or versions, and is false for a fact that is not set.
    """
    if isinstance(test, list):
        return any(holds(value, choice) for choice in test)
    if isinstance(test, dict):
        return not holds(value, test["not"])
    if isinstance(test, bool):
        return bool(value) == test
    if value is None:
        return False
    if bounds := re.findall(r"([<>]=?)([\d.]+)", str(test)):
        return all(COMPARISONS[sign](_numbers(value), _numbers(bound)) for sign, bound in bounds)
    return str(value) == str(test)


@cache
def catalogue() -> dict[str, Fault]:
    text = (resources.files("rocm_rl.rocm") / "faults.yaml").read_text(encoding="utf-8")
    entries = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    return {entry["id"]: Fault.model_validate(entry) for entry in entries}
