"""Each input under tests/cases gives its right result."""

import json

import pytest

from rocm_rl import Sample, UsageError
from rocm_rl.config.settings import DataSettings
from rocm_rl.rocm import log_scan
from rocm_rl.rocm.diagnosis import diagnose
from rocm_rl.rollout.data.dataset import PromptDataset
from rocm_rl.rollout.rewards.rules import RewardRule
from tests import jobs
from tests.rollout.agents.scripted import tokenizer_of

CASES = jobs.ROOT / "tests/cases"


def rows_of(name):
    return [json.loads(line) for line in (CASES / name).read_text().splitlines()]


def test_every_grade():
    def reward(case):
        value = RewardRule(case["rm_type"])(Sample(response=case["response"], label=case["label"]))
        return value["score"] if case["rm_type"] == "dapo" else value

    assert [case for case in rows_of("grades.jsonl") if reward(case) != case["reward"]] == []


@pytest.mark.parametrize("case", rows_of("logs.jsonl"), ids=lambda case: case["log"])
def test_every_log_in_one_block_and_in_many(case, monkeypatch):
    for block in (log_scan.BLOCK, 700):
        monkeypatch.setattr(log_scan, "BLOCK", block)
        diagnosis = diagnose([CASES / "logs" / case["log"]])
        assert [cause.id for cause in diagnosis.causes] == case["causes"]
        if case["first_error_holds"]:
            assert case["first_error_holds"] in diagnosis.first_error.text
        else:
            assert diagnosis.verdict == "healthy"
        assert diagnosis.category == case["category"]


def read(name, **flags):
    data = DataSettings(prompt_data=name, apply_chat_template=True, **flags)
    prompts = PromptDataset(CASES / "prompts" / name, data, tokenizer_of("qwen3"), max_tokens=9999)
    return prompts.take(0, len(prompts)), prompts


def test_the_prompt_files_that_are_read():
    kept, prompts = read("blank-label.jsonl", label_key="reward_model.ground_truth")
    assert ([prompt.label for prompt in kept], prompts.without_label) == (["2"], 1)
    [listed], _ = read("list-label.jsonl", input_key="problem", label_key="answer")
    assert listed.label == ["2"]
    assert RewardRule("math")(Sample(response=r"\boxed{2}", label=listed.label)) == 1
    assert read("content-parts.jsonl")[0][0].prompt == [{"role": "user", "content": "What is 2+2?"}]
    assert [prompt.prompt[0]["content"] for prompt in read("examples-first.jsonl")[0]] == [
        f"Add two numbers {n}" for n in "01"
    ]
    assert '"name": "add"' in tokenizer_of("qwen3").decode(
        read("row-with-tools.jsonl")[0][0].tokens
    )
    assert read("metadata.csv")[0][0].metadata == {"id": 1}
    assert [message["role"] for message in read("pandas-messages.csv")[0][0].prompt] == [
        "system",
        "user",
    ]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("blank-label.jsonl", "--label-key reward_model.ground_truth"),
        ("merge.tsv", "line 2: a quote"),
        ("surrogate.jsonl", "line 2: .*surrogate"),
    ],
)
def test_the_prompt_files_that_are_refused(name, message):
    with pytest.raises(UsageError, match=message):
        read(name)
