"""Logs -> the first real error, and its likely causes."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from rocm_rl.rocm.catalogue import Fault, catalogue
from rocm_rl.rocm.log_scan import CHAINED, EXCEPTION, FOLLOW_ON, Line, Scan, scan_log


class FirstError(BaseModel, frozen=True):
    text: str
    file: str
    line: int


class Cause(BaseModel, frozen=True):
    id: str
    kind: str
    cause: str
    fix: str
    source: str
    confirmed: bool
    evidence: list[str]
    guess: bool  # nothing in the log tells this cause from the others of its message


class Diagnosis(BaseModel, frozen=True):
    verdict: Literal["known", "unknown", "healthy"]
    first_error: FirstError | None = None
    causes: list[Cause] = []
    cut_short: list[str] = []  # compressed logs that end early


def _comes_of_another_error(line: Line, scan: Scan) -> bool:
    """A later exception is a consequence of the first, unless Python chained it to that one as its explanation."""
    first = scan.error
    if not first or line.number <= first.number or not all(re.search(EXCEPTION, one.text) for one in (first, line)):
        return False
    chained = CHAINED in scan.seen and scan.seen[CHAINED].number < line.number
    return not chained and not re.search(r"NCCL error|Error: (HIP|CUDA) error", first.text)  # these name no cause


def _matches(scan: Scan) -> Iterator[tuple[tuple[bool, int, int], Line, Cause]]:
    def cause(fault: Fault, lines: list[Line], guess: bool) -> Cause:
        evidence = list(dict.fromkeys(line.text for line in lines))
        return Cause.model_validate(dict(fault) | {"evidence": evidence, "guess": guess})

    for fault in catalogue().values():
        context = [scan.seen[one] for one in fault.context if one in scan.seen]
        signature, symptom = scan.seen.get(fault.signature or ""), scan.seen.get(fault.symptom or "")
        line = signature or (symptom if context or fault.guess else None)
        if line and not _comes_of_another_error(line, scan):
            guess = not (signature or context)
            yield (guess, line.number, -len(context) - 9 * bool(signature)), line, cause(fault, [line, *context], guess)


def _diagnose_one(scan: Scan) -> tuple[int, Diagnosis]:
    """With its rank among several logs: 0 is the most telling."""
    matches = sorted(_matches(scan), key=lambda match: match[0])
    causes = [cause for _, _, cause in matches]
    lines = [line for line in (scan.error, *(line for _, line, _ in matches)) if line]
    if not (first := min(lines, default=scan.follow_on)):
        return 4, Diagnosis(verdict="healthy")
    error = FirstError(text=first.text, file=scan.name, line=first.number)
    rank = int(causes[0].guess) if causes else 2 + bool(FOLLOW_ON.search(first.text))
    return rank, Diagnosis(verdict="known" if causes else "unknown", first_error=error, causes=causes)


def diagnose(logs: Sequence[Path]) -> Diagnosis:
    """The path `-` is standard input. Of equally telling logs, the first decides."""
    faults = catalogue().values()
    expressions = {one for fault in faults for one in (fault.signature, fault.symptom, *fault.context) if one}
    waits = {fault.signature: fault.cleared_by for fault in faults if fault.signature and fault.cleared_by}
    scans = [scan_log(log, expressions, waits) for log in logs]
    ranked = [found for _, found in sorted(map(_diagnose_one, scans), key=lambda pair: pair[0])]
    causes: dict[str, Cause] = {}
    for cause in (cause for found in ranked for cause in found.causes):
        causes.setdefault(cause.id, cause)
    cut_short = [scan.name for scan in scans if scan.cut_short]
    return ranked[0].model_copy(update={"causes": list(causes.values()), "cut_short": cut_short})
