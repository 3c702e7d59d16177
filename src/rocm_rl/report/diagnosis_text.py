"""A diagnosis in words."""

import re

from rocm_rl.rocm.diagnosis import Diagnosis


def _printable(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)  # a log must not steer the terminal


def diagnosis_text(diagnosis: Diagnosis) -> str:
    lines = [f"warning: {name} is cut short or damaged. What could be read was read." for name in diagnosis.cut_short]
    if not (error := diagnosis.first_error):
        return "\n".join([*lines, "No error found."])
    lines += [f"First error ({error.file}, line {error.line}):", f"  {_printable(error.text)}"]
    for place, cause in enumerate(diagnosis.causes):
        title = "Also possible" if place else "Possible cause" if cause.guess else "Cause"
        fix = f"Fix{'' if cause.confirmed else ' (not confirmed)'}: {cause.fix}"
        lines += [f"{title}: {cause.id}", *(f"  {text}" for text in (cause.cause, fix, cause.source))]
    return "\n".join(lines + ["This fault is unknown: the catalogue has no entry for it."] * (not diagnosis.causes))
