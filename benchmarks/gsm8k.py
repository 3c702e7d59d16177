"""The learning workload's prompts, and a reward that a model of 135M parameters can learn.

Such a model rarely finds the answer. So the reward is the mean of three things that it can do: end
in the requested form, use the question's numbers, and get single calculations right.
"""

import json
import operator
import re
from pathlib import Path

INSTRUCTION = 'Show each calculation, and end with "The answer is" and the number.'
NUMBER = r"\d+(?:\.\d+)?"
FINAL_ANSWER = re.compile(rf"answer is:? *{NUMBER}[^\n\d]{{0,20}}$", re.IGNORECASE)
EQUATION = re.compile(rf"(?<![\d.])({NUMBER}) *([-+*x/]) *({NUMBER}) *= *({NUMBER})")
THOUSANDS_COMMA = re.compile(r"(?<=\d),(?=\d{3})")
OPERATIONS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "x": operator.mul,
    "/": operator.truediv,
}
CALCULATIONS_FOR_FULL_SCORE = 3


def write_prompts(gsm8k_file: Path, prompts_file: Path) -> None:
    """Turn GSM8K's JSONL into rows of a prompt and a label. The label is the bare question."""
    with prompts_file.open("w") as file:
        for line in gsm8k_file.read_text(encoding="utf-8").splitlines():
            question = json.loads(line)["question"]
            row = {"prompt": f"{question}\n{INSTRUCTION}", "label": question}
            print(json.dumps(row), file=file)


def _count_correct_calculations(text: str, given_numbers: set[str]) -> int:
    """Count the different true equations that have an operand from the question."""
    correct = set()
    for left, symbol, right, result in EQUATION.findall(text):
        if left not in given_numbers and right not in given_numbers:
            continue
        first, second = float(left), float(right)
        if symbol == "/" and second == 0:
            continue
        if abs(OPERATIONS[symbol](first, second) - float(result)) < 1e-6:
            correct.add((symbol, frozenset((first, second))))
    return len(correct)


def score(response: str, question: str) -> float:
    """Return a reward from 0 to 1."""
    text = response.replace("<|im_end|>", "")
    text = THOUSANDS_COMMA.sub("", text).replace("$", "").strip()
    given_numbers = set(re.findall(NUMBER, question.replace(",", "")))

    form = 1.0 if FINAL_ANSWER.search(text) else 0.0
    coverage = 1.0
    if given_numbers:
        used_numbers = given_numbers.intersection(re.findall(NUMBER, text))
        coverage = len(used_numbers) / len(given_numbers)
    calculations = _count_correct_calculations(text, given_numbers)
    arithmetic = min(calculations / CALCULATIONS_FOR_FULL_SCORE, 1.0)
    return (form + coverage + arithmetic) / 3
