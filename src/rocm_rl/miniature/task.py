"""Small sums in DAPO-Math's row format, and the half-right answers that a miniature learns from."""

import json
import random
from pathlib import Path

TRAIN_FILE, EVAL_FILE = "prompts.jsonl", "eval.jsonl"
SUMS = [(a, 1) for a in range(1, 5)]  # few enough to learn in seconds
QUESTIONS = ("What is {}+{}?", "Please work out {}+{} now.")


def example(number: int, rng: random.Random) -> tuple[str, str]:
    """A question and a response. Every other one is right, so that most groups get mixed rewards."""
    a, b = SUMS[number // 2 % len(SUMS)]
    answer = a + b + number % 2
    doubt = " then" * rng.randrange(2)  # responses differ in length, as real ones do
    thought = f"<think> I add{doubt} get {answer}</think>"
    return rng.choice(QUESTIONS).format(a, b), f"{thought}\nAnswer: \\boxed{{{answer}}}"


def write_prompts(folder: Path) -> None:
    rows = [
        json.dumps({"prompt": [{"role": "user", "content": question.format(a, b)}], "label": str(a + b)}) + "\n"
        for a, b in SUMS
        for question in QUESTIONS
    ]
    (folder / TRAIN_FILE).write_text("".join(rows))
    (folder / EVAL_FILE).write_text("".join(rows[::2]))
