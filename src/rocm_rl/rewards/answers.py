"""Find a response's answer, and compare it with the label."""

import logging
import re
import resource

LONGEST_ANSWER = 1000
WORKER_MEMORY = 4 << 30
LOOKALIKES = {0x2212: "-"} | {0xFF10 + digit: str(digit) for digit in range(10)}  # the minus sign; full-width digits


def last_boxed(text: str) -> str | None:
    start = max(text.rfind("\\boxed"), text.rfind("\\fbox"))
    if start < 0:
        return None
    rest = text[start:].removeprefix("\\boxed").removeprefix("\\fbox").lstrip()
    if not rest.startswith("{"):
        bare = re.match(r"[^\s$]+", rest)  # \boxed 7
        return bare[0] if bare else None
    depth = 0
    for brace in re.finditer(r"\\.|[{}]", rest, re.DOTALL):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return rest[1 : brace.start()]
    return None


def expected_answer(label: str) -> str:
    """A label may be a worked solution: GSM8K's ends in `#### 72`, MATH's boxes its result."""
    return (last_boxed(label) or label.rpartition("####")[2]).strip()


def normalise(answer: str) -> str:
    answer = re.sub(r"\\(?:text|textbf|mathrm|mathbf|mbox)\{([^{}]*)\}", r"\1", answer.translate(LOOKALIKES))
    answer = re.sub(r"\\(?:left|right)(?![a-zA-Z])|\\[!,;: ]|\\?\$", "", answer)
    answer = re.sub(r"\\[dt]frac", r"\\frac", answer).replace("{,}", ",")
    answer = re.sub(r"(?<!\d)\s+|\s+(?!\d)", "", answer).removesuffix(".")  # "1 2" is not 12
    if re.fullmatch(r"[+-]?(\d{1,3}(,\d{3})+|\d+)(\.0*)?", answer):
        digits = answer.lstrip("+-").partition(".")[0].replace(",", "").lstrip("0")
        return "-" * answer.startswith("-") + digits if digits else "0"
    return answer


def plainly_equal(answer: str, label: str) -> bool | None:
    """The verdict where text or integers settle it, else None."""
    if len(answer) > LONGEST_ANSWER:
        return answer == label
    answer, label = normalise(answer), normalise(label)
    if answer == label or not answer or all(re.fullmatch(r"-?\d+", text) for text in (answer, label)):
        return bool(answer) and answer == label
    return None


def prepare_worker() -> None:
    import math_verify  # noqa: F401  (its import must not count against an answer's time)
    import psutil

    logging.disable()
    limit = psutil.Process().memory_info().vms + WORKER_MEMORY
    if resource.getrlimit(resource.RLIMIT_AS)[1] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def symbolically_equal(answer: str, label: str) -> bool:
    """This can take for ever, as for 9^{9^{9^9}}. Run it only in a process that can be killed."""
    from math_verify import parse, verify

    gold, given = (parse(f"\\boxed{{{text}}}", parsing_timeout=None) for text in (label, answer))
    return bool(verify(gold, given, timeout_seconds=None))


def after_thinking(response: str) -> str:
    for marker in ("</think>", "###Response"):
        if marker in response:
            return response.rpartition(marker)[2]
    return ""


def dapo_verdict(response: str, label: str) -> dict[str, float | str]:
    lines = re.findall(r"(?i)answer\**\s*:\s*([^\n]+)", response[-300:])
    stated = (last_boxed(lines[-1]) or lines[-1]) if lines else ""
    predicted = normalise(re.sub(r"\\[()\[\]]|\*\*", "", stated).rpartition("=")[2])
    correct = bool(predicted) and predicted == normalise(expected_answer(label))
    return {"score": 1.0 if correct else -1.0, "acc": float(correct), "pred": predicted}
