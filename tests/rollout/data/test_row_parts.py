"""The exact tokens that a row gives, in each layout in which users hold their conversations."""

import json
import re

import pyarrow
import pyarrow.parquet
import pytest

from rocm_rl.config.errors import UsageError
from rocm_rl.config.settings import DataSettings
from rocm_rl.rollout.data.dataset import PromptDataset
from rocm_rl.run.launch.data_warnings import data_warnings
from tests import jobs
from tests.rollout.data.templates import (
    BOS,
    EOS,
    masked_and_trained,
    read_prompts,
    template_source,
    tokenizer_for,
    write_rows,
)

QUESTION = {"role": "user", "content": "6 x 7?"}
ANSWER = {"role": "assistant", "content": "42"}
CHATML = template_source("cuts-earlier-thinking")


def tokens_of(file, tokenizer, **options):
    prompts = read_prompts(file, tokenizer, **options)
    return [(prompt.tokens, prompt.loss_mask) for prompt in prompts.take(0, len(prompts))]


def texts_of(tmp_path, source, row, **options):
    tokenizer = tokenizer_for(source)
    [prompt] = read_prompts(write_rows(tmp_path / "rows", [row]), tokenizer, **options).take(0, 1)
    return masked_and_trained(prompt, tokenizer)


def tool_row(name, argument):
    schema = {"type": "object", "properties": {argument: {"type": "string"}}}
    call = {"type": "function", "function": {"name": name, "arguments": {argument: "tea"}}}
    return {
        "messages": [QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}],
        "tools": [{"type": "function", "function": {"name": name, "parameters": schema}}],
    }


@pytest.mark.parametrize(
    "turn",
    [
        {"content": "<think>\nSix sevens.\n</think>\n\n42"},
        {"content": "Six sevens.\n</think>\n\n42"},
        {"content": "42", "reasoning_content": "Six sevens."},
    ],
)
def test_under_deepseek_r1s_template_the_reasoning_is_trained_as_it_will_be_sampled(tmp_path, turn):
    source = template_source("deepseek_r1_distill")
    [prompt], [trained] = texts_of(
        tmp_path, source, {"messages": [QUESTION, {"role": "assistant", **turn}]}
    )
    assert prompt == tokenizer_for(source).apply_chat_template(
        [QUESTION], tokenize=False, add_generation_prompt=True
    )
    assert trained == "Six sevens.\n</think>\n\n42<\uff5cend\u2581of\u2581sentence\uff5c>"


def test_a_call_that_the_template_leaves_out_is_trained_in_the_form_that_the_prompt_asks_for(
    tmp_path,
):
    [prompt], [trained] = texts_of(
        tmp_path, template_source("always-cuts-thinking"), tool_row("price", "item")
    )
    assert '<tool_call>\n{"name": "NAME"' in prompt
    assert (
        trained
        == '<tool_call>\n{"name": "price", "arguments": {"item": "tea"}}\n</tool_call><|im_end|>'
    )


@pytest.mark.parametrize(
    ("closing", "trained", "end"),
    [
        ("<|im_end|>\n", "42<|im_end|>", "<|im_end|>"),
        ("\n<|im_end|>\n", "42\n<|im_end|>", "<|im_end|>"),
        (" [END]\n", f"42 [END]{EOS}", EOS),
        ("\n\n", f"42{EOS}", EOS),
    ],
)
def test_a_turn_is_trained_up_to_a_token_at_which_the_model_can_stop(
    tmp_path, closing, trained, end
):
    source = "{% for m in messages %}{{ m.role + ':\n' + m.content + CLOSING }}{% endfor %}"
    source += "{% if add_generation_prompt %}assistant:\n{% endif %}"
    source = source.replace("CLOSING", f"'{closing}'")
    assert texts_of(tmp_path, source, {"messages": [QUESTION, ANSWER] * 2})[1] == [trained, trained]
    tokenizer = tokenizer_for(source)
    assert read_prompts(tmp_path / "rows", tokenizer).turn_end_tokens == (
        tokenizer.convert_tokens_to_ids(end),
    )


def test_a_label_answers_a_conversation_that_ends_in_a_question(tmp_path):
    _, trained = texts_of(
        tmp_path, CHATML, {"messages": [QUESTION, ANSWER, QUESTION], "label": "Still 42"}
    )
    assert trained == ["42<|im_end|>", "Still 42<|im_end|>"]


def test_sharegpts_layout_gives_the_tokens_of_openais(tmp_path):
    openai = tool_row("price", "item")
    openai["messages"] = [{"role": "system", "content": "Be brief."}, *openai["messages"]]
    openai["messages"] += [{"role": "tool", "content": "250"}, ANSWER]
    turns = [
        {"from": "human", "value": "6 x 7?"},
        {"from": "function_call", "value": '{"name": "price", "arguments": {"item": "tea"}}'},
        {"from": "observation", "value": "250"},
        {"from": "gpt", "value": "42"},
    ]
    sharegpt = {"conversations": turns, "system": "Be brief.", "tools": json.dumps(openai["tools"])}
    file = write_rows(tmp_path / "rows", [openai, sharegpt])
    first, second = tokens_of(file, tokenizer_for(template_source("qwen3")), input_key=None)
    assert second == first


def test_arrows_padding_reaches_neither_schemas_nor_calls(tmp_path):
    rows = [tool_row("price", "item"), tool_row("weather", "city")]
    table = pyarrow.Table.from_pylist(rows)
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")
    tokenizer = tokenizer_for(template_source("qwen3"))
    clean = tokens_of(write_rows(tmp_path / "clean", rows), tokenizer)
    assert tokens_of(tmp_path / "rows.parquet", tokenizer) == clean
    assert (
        tokens_of(write_rows(tmp_path / "from_a_data_set", table.to_pylist()), tokenizer) == clean
    )


def test_a_null_argument_in_jsonl_is_trained(tmp_path):
    row = tool_row("price", "item")
    row["messages"][1]["tool_calls"][0]["function"]["arguments"] = {"item": None}
    assert '{"item": null}' in texts_of(tmp_path, template_source("qwen3"), row)[1][0]


@pytest.mark.parametrize(
    ("turns", "cause"),
    [
        (
            [ANSWER, {"role": "system", "content": "Go on."}, QUESTION, ANSWER],
            "System message must be at the beginning",
        ),
        ([ANSWER | {"weight": 0.5}], "`weight` must be 0 or 1"),
        ([ANSWER | {"tool_calls": [{"arguments": {}}]}], "a tool call needs a `name`"),
        ([ANSWER | {"reasoning_content": "cut \ud83d"}], "half of a character"),
    ],
)
def test_a_row_that_cannot_be_trained_is_refused_before_any_row_is_used(tmp_path, turns, cause):
    file = write_rows(
        tmp_path / "rows", [{"messages": [QUESTION, ANSWER]}, {"messages": [QUESTION, *turns]}]
    )
    with pytest.raises(UsageError, match=f"line 2: .*{cause}"):
        read_prompts(file, tokenizer_for(template_source("qwen3_5_think")))


def test_an_rl_prompt_of_which_the_template_drops_a_message_is_refused(tmp_path):
    source = CHATML.replace('"system", ', "")
    file = write_rows(
        tmp_path / "rows", [{"messages": [{"role": "system", "content": "Be brief."}, QUESTION]}]
    )
    with pytest.raises(UsageError, match=r"line 1: .*leaves a message with the role 'system' out"):
        read_prompts(file, tokenizer_for(source), supervised=False)


def test_an_rl_job_warns_of_an_answer_in_the_prompt_and_of_reasoning_that_is_cut(tmp_path):
    reasoned = ANSWER | {"content": "<think>Six sevens.</think>42"}
    rows = [[QUESTION, ANSWER, QUESTION], [QUESTION, ANSWER], [QUESTION, reasoned, QUESTION]]
    file = write_rows(tmp_path / "rows", [{"messages": messages, "label": 42} for messages in rows])
    prompts = read_prompts(file, tokenizer_for(CHATML), supervised=False)
    of_answer, of_reasoning = data_warnings(prompts, jobs.plan().runs[0].settings)
    assert re.search("end in a message of the assistant.*line 2", of_answer)
    assert re.search("leaves out the reasoning.*line 3", of_reasoning)


def test_a_rows_unknown_rule_is_refused_before_any_row_is_used(tmp_path):
    file = write_rows(
        tmp_path / "rows", [{"prompt": "?", "label": 1, "metadata": {"rm_type": "maths"}}]
    )
    with pytest.raises(UsageError, match=r"line 1: .*rm_type is 'maths'"):
        PromptDataset(file, DataSettings(prompt_data=""), tokenizer_for(CHATML), 99)


@pytest.mark.parametrize("apply_chat_template", [False, True])
@pytest.mark.parametrize("spells_bos", [False, True])
def test_a_rendered_prompt_gets_the_tokens_of_its_messages(
    tmp_path, apply_chat_template, spells_bos
):
    tokenizer = tokenizer_for(template_source("llama3"), adds_bos=True)
    expected = tokenizer.apply_chat_template([QUESTION], add_generation_prompt=True)["input_ids"]
    text = tokenizer.decode(expected)
    rows = [{"messages": text if spells_bos else text.removeprefix(BOS)}, {"messages": "?"}]
    file = write_rows(tmp_path / "rows", rows)
    options = {"supervised": False, "apply_chat_template": apply_chat_template}
    assert tokens_of(file, tokenizer, max_tokens=len(expected), **options)[0][0] == expected
    assert read_prompts(file, tokenizer, max_tokens=len(expected) - 1, **options).too_long == 1
