"""Under the published chat templates, exactly the assistant's turns are trained."""

import json
from itertools import groupby

import pytest

from rocm_rl.config.errors import UsageError
from rocm_rl.config.settings import DataSettings
from rocm_rl.rollout.data.chat import ChatTemplate
from rocm_rl.rollout.data.conversations import ConversationEncoder
from rocm_rl.rollout.data.dataset import PromptDataset
from rocm_rl.rollout.data.prompts import ReadOptions
from tests.rollout.agents.scripted import GLM_STOPS, QWEN_STOPS, tokenizer_of

TEMPLATES = {
    "qwen3": QWEN_STOPS,
    "qwen2_5": QWEN_STOPS,
    "qwen3_5_think": QWEN_STOPS,
    "glm4moe": GLM_STOPS,
}
DATA = DataSettings(prompt_data="", apply_chat_template=True)
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}
SHORT = [{"role": "system", "content": "RULES"}, {"role": "user", "content": "ASK"}]
LONG = [
    *SHORT,
    {"role": "assistant", "content": "<think>\nWHY\n</think>\n\nFIRST", "tool_calls": [CALL]},
    {"role": "tool", "content": "RESULT"},
    {"role": "assistant", "content": "WRONG", "step_loss_mask": 0},
    {"role": "user", "content": "AGAIN"},
    {"role": "assistant", "content": "LAST"},
]


def pieces(name, messages):
    """Return the masked texts and the trained ones."""
    tokenizer = tokenizer_of(name)
    stops = tuple(tokenizer.convert_tokens_to_ids(TEMPLATES[name]))
    tokens, mask = ConversationEncoder(ChatTemplate(tokenizer, DATA), stops).encode(messages, [])
    runs = groupby(zip(tokens, mask, strict=True), key=lambda pair: pair[1])
    texts = [tokenizer.decode([token for token, _ in run]) for _, run in runs]
    return texts[::2], texts[1::2]


@pytest.mark.parametrize("name", TEMPLATES)
def test_one_turn_is_the_templates_own_text_up_to_its_stop(name):
    messages = [*SHORT, {"role": "assistant", "content": "ANSWER"}]
    [prompt], [answer] = pieces(name, messages)
    stop = TEMPLATES[name][0]
    assert answer.endswith(f"ANSWER{stop}")
    assert "assistant" not in answer
    whole = tokenizer_of(name).apply_chat_template(messages, tokenize=False)
    assert (prompt + answer).removesuffix(stop) == whole.removesuffix(f"{stop}\n")


@pytest.mark.parametrize("name", TEMPLATES)
def test_calls_and_reasoning_are_trained_and_replies_are_not(name):
    masked, (first, last) = pieces(name, LONG)
    assert all(word in first for word in ("WHY", "FIRST", "add"))
    assert "LAST" in last
    assert first.endswith("<|observation|>" if name == "glm4moe" else "<|im_end|>")
    for word in ("RULES", "ASK", "RESULT", "WRONG", "AGAIN"):
        assert word in "".join(masked)
        assert word not in first + last


def test_a_label_is_the_answer_and_a_row_with_neither_is_refused(tmp_path):
    def read(row):
        (tmp_path / "rows.jsonl").write_text(json.dumps(row))
        reading = ReadOptions(needs_label=False, conversations=True)
        return PromptDataset(
            tmp_path / "rows.jsonl", DATA, tokenizer_of("qwen3"), 999, reading
        ).take(0, 1)[0]

    as_messages = read({"prompt": [SHORT[1], {"role": "assistant", "content": "7"}]})
    assert read({"prompt": "ASK", "label": 7}).tokens == as_messages.tokens
    with pytest.raises(UsageError, match=r"line 1.*nothing to train on"):
        read({"prompt": "ASK"})
