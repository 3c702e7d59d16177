"""A diagnosis in words."""

import re
from pathlib import Path

from rocm_rl.rocm.diagnosis import Diagnosis, FirstError


def _printable(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)  # a log must not steer the terminal


def _unknown(error: FirstError) -> list[str]:
    lines = ["This fault is unknown: no entry of the catalogue fits it."]
    if Path(error.file).name == "verdict.log":  # our own message, which has said where it arose
        return lines
    lines.append(f"Process: {_printable(error.process or f'that of {Path(error.file).name}')}")
    lines.append(f"Phase: {error.phase or 'the log does not show it'}")
    if error.before:
        lines += ["Its last lines before the error:", *(f"  {_printable(text)[:300]}" for text in error.before)]
    return lines


def diagnosis_text(diagnosis: Diagnosis) -> str:
    lines = [f"warning: {name} is cut short or damaged. What could be read was read." for name in diagnosis.cut_short]
    if not (error := diagnosis.first_error):
        return "\n".join([*lines, "No error found."])
    lines += [f"First error ({error.file}, line {error.line}):", f"  {_printable(error.text)}"]
    lines += [f"  chained to it: {_printable(text)}" for text in error.chained]
    for place, cause in enumerate(diagnosis.causes):
        title = "Also possible" if place else "Cause"
        fix = f"Fix{'' if cause.confirmed else ' (not confirmed)'}: {cause.fix}"
        lines += [f"{title}: {cause.id}", *(f"  {text}" for text in (cause.cause, fix, cause.source))]
    return "\n".join(lines if diagnosis.causes else lines + _unknown(error))
