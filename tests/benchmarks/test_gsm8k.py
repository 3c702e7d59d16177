"""The learning workload's reward."""

import json
import random
import runpy

import pytest

from benchmarks import gsm8k
from tests import jobs

QUESTION = "Ann has 1,200 beads and buys 30 more for $4. How many has she?"


@pytest.mark.parametrize(
    ("response", "ninths"),
    [
        ("", 0),
        ("The answer is 7.<|im_end|>", 3),
        ("The answer is 7, and not 8", 0),
        ("She has 1200.", 1),
        ("1,200 + 30 = 1,230", 3),
        ("1200 + 30 = 1231", 2),
        ("30 + 4 = 34, so 4 + 30 = 34", 3),
        ("2 + 3 = 5 and 4 / 0 = 0", 1),
        ("1200 + 30 = 1230, 30 x $4 = $120, 4 - 1 = 3, 4 / 2 = 2. The answer is: 1230 beads", 9),
    ],
)
def test_each_part_of_the_reward(response, ninths):
    assert gsm8k.score(response, QUESTION) == pytest.approx(ninths / 9)


def test_it_agrees_with_the_reward_that_defines_the_workload(tmp_path):
    reference = runpy.run_path(str(jobs.public_data("workloads/gsm_reward.py")))["score"]
    data = jobs.public_data("data/gsm8k/train-first-2000.jsonl")
    gsm8k.write_prompts(data, tmp_path / "prompts.jsonl")
    rows = map(json.loads, (tmp_path / "prompts.jsonl").read_text().splitlines())
    solutions = [json.loads(line)["answer"] for line in data.read_text().splitlines()]

    rng = random.Random(0)
    rewards = set()
    for row, solution in zip(rows, solutions, strict=True):
        assert row["prompt"].startswith(row["label"] + "\nShow each calculation")
        answered = solution.replace("####", "The answer is")
        for response in (solution, answered, answered[: rng.randrange(len(answered))]):
            reward = gsm8k.score(response, row["label"])
            assert reward == pytest.approx(reference(response, row["label"])), response
            rewards.add(reward)
    assert len(rewards) > 30
