"""What a job may ask of its rows, and the YAML files that it may name."""

import json
import random

import pytest

from rocm_rl import UsageError
from rocm_rl.cli import main
from rocm_rl.config.eval_sets import eval_sets_of
from rocm_rl.config.settings import DataSettings, EvaluationSettings
from rocm_rl.config.yaml_files import read_yaml
from rocm_rl.rollout.data.dataset import PromptDataset, split_slice
from rocm_rl.rollout.data.prompts import ReadOptions
from tests.rollout.agents.scripted import tokenizer_of

TOOL = {"type": "function", "function": {"name": "lookup", "parameters": {}}}
ANY_LABEL = ReadOptions(needs_label=False)


def read(tmp_path, rows, reading=None, part="", **flags):
    (tmp_path / "rows").write_text(
        rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows))
    )
    _, rows = split_slice(f"rows{part}")
    prompts = PromptDataset(
        tmp_path / "rows",
        DataSettings(prompt_data="", **flags),
        tokenizer_of("qwen3"),
        9999,
        reading,
        rows,
    )
    return prompts.take(0, len(prompts))


def test_a_rows_tools_and_the_templates_arguments_reach_the_template(tmp_path):
    row = {
        "prompt": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}],
        "label": 1,
        "kit": [TOOL],
    }
    flags = {
        "apply_chat_template": True,
        "apply_chat_template_kwargs": {"enable_thinking": False},
        "tool_key": "kit",
    }
    [prompt] = read(tmp_path, [row], **flags)
    text = tokenizer_of("qwen3").decode(prompt.tokens)
    assert json.dumps(TOOL) in text
    assert text.endswith("Hi<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n")


def test_labels_keep_their_type_unless_they_are_numbers(tmp_path):
    labels = [7.0, ["a", 1], {"tests": []}, True, None]
    prompts = read(tmp_path, [{"prompt": "?", "label": label} for label in labels], ANY_LABEL)
    assert [prompt.label for prompt in prompts] == ["7", ["a", 1], {"tests": []}, True, ""]
    assert [prompt.stored_label for prompt in prompts] == labels
    with pytest.raises(UsageError, match="line 3: 'label' must be text or a number"):
        read(tmp_path, [{"prompt": "?", "label": label} for label in labels])


def test_a_tables_metadata_and_an_environments_table(tmp_path):
    [prompt] = read(tmp_path, 'prompt,Extra\n?,"{""level"": 2}"\n', ANY_LABEL, metadata_key="extra")
    assert prompt.metadata == {"level": 2}
    prompts = read(tmp_path, "Levels, week 3\n\nseed;size;name\n1;2;a\n", ReadOptions(False, "env"))
    assert [prompt.row for prompt in prompts] == [{"seed": "1", "size": "2", "name": "a"}]


@pytest.mark.parametrize(
    ("part", "labels"), [("@[1:3]", "12"), ("@[:1]", "0"), ("@[-2:]", "23"), ("@[ 1 : -1 ]", "12")]
)
def test_a_slice_of_rows(tmp_path, part, labels):
    prompts = read(tmp_path, [{"prompt": "?", "label": number} for number in range(4)], part=part)
    assert "".join(prompt.label for prompt in prompts) == labels


@pytest.mark.parametrize(
    "sets",
    [
        "- {name: aime, path: '${oc.env:NO_SUCH,data}/a.jsonl', top_k: 1}",
        "aime: {path: data/a.jsonl, top_k: 1}",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_eval_config(tmp_path, sets, encoding):
    text = f"eval:\r\n  defaults: {{top_k: 5, rm_type: f1}}\r\n\r\n  datasets:\r\n    {sets}\r\n"
    (tmp_path / "eval.yaml").write_text(text, encoding=encoding)
    [eval_set] = eval_sets_of(EvaluationSettings(eval_config=str(tmp_path / "eval.yaml")))
    assert eval_set.model_dump(exclude_defaults=True) == {
        "name": "aime",
        "path": "data/a.jsonl",
        "top_k": 1,
        "rm_type": "f1",
    }


BOMB = "a0: &a0 [0]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: [", "not YAML"),
        ("- 1", "key: value"),
        ("a: !!python/name:os.system", "not YAML"),
        (BOMB, "more than 100,000 values"),
        ("a: &a [*a]", "more than 100,000 values"),
        ("#" * 300_000, "more than 256 KiB"),
    ],
    ids=range(6),
)
def test_bad_yaml_is_refused_with_its_cause(tmp_path, text, message):
    (tmp_path / "file.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_yaml(str(tmp_path / "file.yaml"), "--custom-config-path")


def test_rows_with_an_empty_label_are_left_out_and_counted(tmp_path, capsys):
    rows = [
        {"prompt": "?", "reward_model": {"ground_truth": label}}
        for label in ("2", " ", None, [], 0)
    ]
    assert [
        prompt.label for prompt in read(tmp_path, rows, label_key="reward_model.ground_truth")
    ] == [
        "2",
        "0",
    ]
    assert main(["data", str(tmp_path / "rows"), "--label-key", "reward_model.ground_truth"]) == 0
    shown = capsys.readouterr()
    assert len(shown.out.splitlines()) == 2
    assert "empty label: 3 of" in shown.err
    assert main(["data", str(tmp_path / "rows")]) == 0
    assert "give --label-key reward_model.ground_truth" in capsys.readouterr().err


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "glm4_7", "smollm2"])
def test_the_prompts_left_out_are_exactly_those_with_too_many_tokens(tmp_path, template):
    rng, tokenizer = random.Random(0), tokenizer_of(template)
    chats = []
    for roles in rng.choices([["user"], ["system", "user"], ["user", "assistant", "user"]], k=300):
        words = ["content ", "tool", " ", "\u00e9\u4e2d", "\n", "<think>", "</think>"]
        chats.append(
            [
                {"role": role, "content": "?".join(rng.choices(words, k=rng.randint(2, 40)))}
                for role in roles
            ]
        )
    (tmp_path / "rows").write_text(
        "\n".join(json.dumps({"prompt": chat, "label": 1}) for chat in chats)
    )
    prompts = PromptDataset(
        tmp_path / "rows", DataSettings(prompt_data="", apply_chat_template=True), tokenizer, 130
    )
    whole = [
        tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        for chat in chats
    ]
    assert [prompt.tokens for prompt in prompts.take(0, len(prompts))] == [
        tokens for tokens in whole if len(tokens) <= 130
    ]
    assert 30 < prompts.too_long < 270
