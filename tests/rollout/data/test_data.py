import json

import pytest

from rocm_rl.config.errors import UsageError
from rocm_rl.config.settings import DataSettings
from rocm_rl.rollout.data.dataset import PromptDataset
from rocm_rl.rollout.data.prompts import ReadOptions

ROWS = [{"prompt": "é" * (n + 1), "label": str(n)} for n in range(5)]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


class Characters:
    chat_template = "yes"

    def __call__(self, text, add_special_tokens=True):
        return {"input_ids": list(map(ord, text))}

    def apply_chat_template(self, messages, **options):
        return "".join(f"<{message['content']}>" for message in messages)


def read(tmp_path, text, max_tokens=99, prefix="", **flags):
    (tmp_path / "rows.jsonl").write_bytes(text if isinstance(text, bytes) else text.encode())
    return PromptDataset(
        tmp_path / "rows.jsonl",
        DataSettings(prompt_data="", **flags),
        Characters(),
        max_tokens,
        ReadOptions(prefix=prefix),
    )


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "\n \n" + CLEAN.replace("\n", "\n\n").rstrip(),
        CLEAN.replace("prompt", "Prompt").replace("label", "LABEL"),
        "".join(
            json.dumps({"input": row["prompt"], "label": float(row["label"])}) + "\n"
            for row in ROWS
        ),
    ],
)
def test_untidy_files_give_the_same_prompts(tmp_path, text, streaming):
    clean = read(tmp_path, CLEAN).take(0, 7, seed=1)
    assert (
        read(tmp_path, text, use_streaming_dataset=streaming, streaming_buffer_size=2).take(
            0, 7, seed=1
        )
        == clean
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no rows"),
        (CLEAN + "{oops\n", "line 6: not valid JSON"),
        (CLEAN + "[1]\n", "line 6: expected a JSON object"),
        ('{"question": "a"}', "line 1: no field 'input' or 'prompt'; it has 'question'"),
        ('{"prompt": "a", "label": true}', "must be text or a number"),
        ('{"prompt": " ", "label": 1}', "prompt is empty"),
        ('{"prompt": [{"role": "user"}], "label": 1}', "`role` and a `content`"),
        (CLEAN.encode("utf-16")[:-1], "UTF-16"),
        (CLEAN.encode("latin-1"), "line 1: the text is not UTF-8"),
        ("[" * 10**5, "line 1"),
    ],
    ids=range(10),
)
def test_bad_files_are_refused_with_line_and_cause(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, text)


def test_each_epoch_uses_each_prompt_once_and_a_position_is_the_whole_state(tmp_path):
    prompts = read(tmp_path, CLEAN)
    labels = [prompt.label for prompt in prompts.take(0, 15, seed=3)]
    assert all(sorted(labels[start : start + 5]) == list("01234") for start in (0, 5, 10))
    assert labels[:5] != labels[5:10]
    assert [prompt.label for prompt in read(tmp_path, CLEAN).take(7, 8, seed=3)] == labels[7:]


def test_long_prompts_are_counted_and_a_prefix_is_added_once(tmp_path):
    prompts = read(tmp_path, CLEAN, max_tokens=5, prefix="éé", apply_chat_template=True)
    assert (prompts.too_long, [len(prompt.tokens) for prompt in prompts.take(0, 3)]) == (
        2,
        [5, 4, 5],
    )
