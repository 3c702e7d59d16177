import json
import time

import pytest

from rocm_rl.config.settings import Reward
from rocm_rl.errors import RunError, UsageError
from rocm_rl.rewards.grader import Grader
from rocm_rl.rollout.sample import Sample
from tests import jobs

CASES = {
    "math": [
        (r"so \boxed{42}.", "42", 1),
        (r"\boxed{1} no, \boxed{2}", "1", 0),
        (r"\boxed{-42}", "42", 0),
        (r"\boxed{4 2}", "42", 0),
        (r"\boxed{-42}", "\u2212\uff14\uff12", 1),
        (r"\boxed{1,000.00}", "1000", 1),
        (r"\boxed{\dfrac{1}{2}}", "0.5", 1),
        (r"\boxed{\frac{1}{3}}", "0.5", 0),
        (r"\boxed{(x+1)^2}", "x^2+2x+1", 1),
        (r"\boxed{\{1, 2\}}", r"\{2,1\}", 1),
        (r"\boxed{\$72}", "6 * 12 = 72\n#### 72", 1),
        ("the answer is 42", "42", 0),
        (r"\boxed{42", "42", 0),
        (r"\boxed{}", "42", 0),
    ],
    "deepscaler": [
        (r"<think>\boxed{1}</think> \boxed{2}", "2", 1),
        (r"<think>\boxed{2}</think> I give up", "2", 0),
        (r"<think>\boxed{2}", "2", 0),
        (r"###Response \boxed{2}", "2", 1),
    ],
    "dapo": [
        ("work\nAnswer: \\boxed{34}", "34", 1),
        ("Answer: 1\nANSWER : $1,034$.", "1034", 1),
        ("**Answer:** 7", "7", 1),
        ("Answer: 35", "34", -1),
        (r"\boxed{34}", "34", -1),
        ("Answer: 34\n" + "x" * 300, "34", -1),
    ],
}


@pytest.mark.parametrize("rule", CASES)
def test_built_in_rules(rule):
    with Grader(Reward(rm_type=rule)) as grader:
        assert [(*case[:2], grader.submit_text(*case[:2]).result()) for case in CASES[rule]] == CASES[rule]


def grade(tmp_path, rows):
    (tmp_path / "rows.jsonl").write_text(
        "".join(json.dumps({"response": r, "label": label}) + "\n" for r, label in rows)
    )
    started = time.monotonic()
    done = jobs.cli("grade", tmp_path / "rows.jsonl", "--rm-type", "math", timeout=120, check=True)
    return [json.loads(line)["reward"] for line in done.stdout.splitlines()], time.monotonic() - started


def test_pathological_answers_cannot_hang_it(tmp_path):
    answers = ["9^{9^{9^{9^9}}}", "(10^{10})!", "{" * 400 + "1" + "}" * 400, "9" * 10**6, r"\frac{4}{2}"]
    rewards, seconds = grade(
        tmp_path, [(rf"\boxed{{{answer}}}", "2") for answer in answers] + [("\\boxed{" * 10**5, "2")]
    )
    assert rewards == [0, 0, 0, 0, 1, 0] and seconds < 40


def test_math500(tmp_path):
    rows = [json.loads(line) for line in jobs.public_data("data/math500/test.jsonl").read_text().splitlines()]
    pairs = [(row["solution"], rows[(i + shift) % 500]["answer"]) for shift in range(4) for i, row in enumerate(rows)]
    rewards, seconds = grade(tmp_path, pairs)
    assert sum(rewards[:500]) >= 499 and seconds < 60
    assert sum(rewards[500:]) <= 15  # other problems' answers; a few coincide


def custom(tmp_path, source, **settings):
    (tmp_path / "mine.py").write_text(source)
    with Grader(Reward(custom_rm_path=f"{tmp_path}/mine.py:reward", **settings), args=10) as grader:
        return grader.submit(Sample("question", "4", "four", [], None)).result()


def test_a_users_function_may_be_async_and_give_a_dictionary(tmp_path):
    assert custom(tmp_path, "def reward(args, sample): return args + len(sample.response)") == 14
    assert custom(tmp_path, "async def reward(args, sample): return {'a': int(sample.label)}", reward_key="a") == 4


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("", UsageError, "has no function 'reward'"),
        ("import nothing_here", UsageError, "ModuleNotFoundError"),
        ("def reward(args, sample): return {'a': 1}", UsageError, "--reward-key one of: a"),
        ("def reward(args, sample): return float('nan')", RunError, "finite number"),
        ("def reward(args, sample): return None", RunError, "finite number"),
        ("def reward(args, sample): return 1 / 0", RunError, "ZeroDivisionError"),
    ],
)
def test_a_users_mistakes_are_named(tmp_path, source, error, message):
    with pytest.raises(error, match=message):
        custom(tmp_path, source)
