"""Real agent SDKs against the endpoint, on a scripted model."""

import asyncio
import json

import anthropic
import openai
import pytest

from tests.rollout.agents.frameworks import sdk_agents
from tests.rollout.agents.frameworks.sdk_agents import KINDS, OPTIONS, Out
from tests.rollout.agents.scripted import scripted_job
from tests.rollout.agents.test_constraints import END, Typist

CALL = (
    "<think>\nHm.\n</think>\n\n"
    f'<tool_call>\n{{"name": "calculator", "arguments": {{"expression":"2+3"}}}}\n</tool_call>{END}'
)
ANSWER = f'<think>\nSo.\n</think>\n\n{{"answer": 5}}{END}'
SCHEMA = {"type": "object", "properties": {"expression": {"type": "string"}}}
FUNCTION = {"name": "calculator", "description": "Add numbers.", "parameters": SCHEMA}
ANTHROPIC_TOOL = {"name": "calculator", "description": "Add numbers.", "input_schema": SCHEMA}
QUESTION = [{"role": "user", "content": "2 + 3?"}]


def call_then_answer(prompt):
    """Return the rest of the turn, of which a constrained request may have a part already."""
    history, _, written = prompt.rpartition("<|im_start|>assistant\n")
    is_call_due = "<tools>" in history and "<tool_response>\n5" not in history
    return (CALL if is_call_due else ANSWER).removeprefix(written)


def episode_of(talk, script=call_then_answer, drafts=None):
    """Run `talk(base_url)` as an agent. Return its result, the samples, and their trained texts."""
    results = []

    async def agent(base_url):
        if asyncio.iscoroutinefunction(talk):
            results.append(await talk(base_url))
        else:
            results.append(await asyncio.to_thread(talk, base_url))
        return 1

    with scripted_job(script, agent=agent) as job:
        if drafts:
            Typist(job, drafts)
        samples = job.generate()
        assert not job.warnings
        return results[0], samples, [job.trained_texts(sample) for sample in samples]


def openai_client(base_url):
    return openai.OpenAI(base_url=f"{base_url}/v1", **OPTIONS)


def anthropic_client(base_url):
    return anthropic.Anthropic(base_url=base_url, _strict_response_validation=True, **OPTIONS)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "yes-or-no"])
def test_each_kind_of_agent_is_one_sample_of_the_sampled_tokens(kind):
    async def talk(base_url):
        return await sdk_agents.KINDS[kind](base_url, "2 + 3?")

    output, _, trained = episode_of(talk)
    is_structured = kind in ("oa-output_type", "lc-structured")
    assert output == (Out(answer=5) if is_structured else '{"answer": 5}')
    assert trained == [[ANSWER] if kind == "lc-structured" else [CALL, ANSWER]]


def by_chat(base_url):
    create = openai_client(base_url).chat.completions.create
    request = {"model": "m", "tools": [{"type": "function", "function": FUNCTION}]}
    messages = [{"role": "system", "content": "Be brief."}, *QUESTION]
    turn = create(messages=messages, **request).choices[0].message
    result = {"role": "tool", "tool_call_id": turn.tool_calls[0].id, "content": "5"}
    return create(messages=[*messages, turn, result], **request).usage.prompt_tokens


def by_responses(base_url, chained=False):
    client = openai.OpenAI(base_url=base_url, _strict_response_validation=True, **OPTIONS)
    tools = [{"type": "function", **FUNCTION}]
    request = {"model": "m", "instructions": "Be brief.", "tools": tools}
    with client.responses.stream(input="2 + 3?", **request) as events:
        first = events.get_final_response()
    reasoning, call = first.output
    assert reasoning.content[0].text == "Hm."
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "5"}
    if chained:
        request |= {"previous_response_id": first.id, "input": [result]}
    else:
        request |= {"input": [*QUESTION, reasoning, call, result]}
    return client.responses.create(**request).usage.input_tokens


def by_chained_responses(base_url):
    return by_responses(base_url, chained=True)


def by_anthropic(base_url):
    messages = anthropic_client(base_url).messages
    request = {
        "model": "m",
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "tools": [ANTHROPIC_TOOL],
        "thinking": {"type": "enabled", "budget_tokens": 1024},
    }
    with messages.stream(messages=QUESTION, max_tokens=2048, **request) as events:
        first = events.get_final_message()
    thinking, use = first.content
    assert (thinking.thinking, use.input) == ("Hm.", {"expression": "2+3"})
    counted = messages.count_tokens(messages=QUESTION, **request)
    assert counted.input_tokens == first.usage.input_tokens

    result = {"type": "tool_result", "tool_use_id": use.id, "content": "5"}
    history = [*QUESTION, {"role": "assistant", "content": first.content}]
    history.append({"role": "user", "content": [result]})
    return messages.create(messages=history, max_tokens=2048, **request).usage.input_tokens


@pytest.mark.parametrize("talk", [by_responses, by_chained_responses, by_anthropic])
def test_every_api_builds_the_same_sample(talk):
    expected_length, [expected], _ = episode_of(by_chat)
    prompt_length, [sample], _ = episode_of(talk)
    assert prompt_length == expected_length
    assert sample.tokens == expected.tokens
    assert sample.loss_mask.tolist() == expected.loss_mask.tolist()


def test_responses_are_parsed_to_a_schema_with_log_probs():
    def talk(base_url):
        include = ["message.output_text.logprobs"]
        parse = openai_client(base_url).responses.parse
        return parse(model="m", input="?", text_format=Out, include=include, top_logprobs=2)

    response, _, trained = episode_of(talk, drafts=["5", f'{{"answer": 5}}{END}'])
    assert response.output_parsed == Out(answer=5)
    assert trained == [["5"], [f'"answer": 5}}{END}']]
    entries = response.output[0].content[0].logprobs
    assert "".join(entry.token for entry in entries) == response.output_text
    assert {len(entry.top_logprobs) for entry in entries} == {2}


def test_anthropic_messages_are_parsed_to_a_schema():
    def talk(base_url):
        parse = anthropic_client(base_url).messages.parse
        return parse(model="m", max_tokens=99, messages=QUESTION, output_format=Out).parsed_output

    assert episode_of(talk, drafts=["5", ANSWER])[0] == Out(answer=5)


def test_a_call_is_forced_in_each_api():
    def responses(base_url):
        choice = {"type": "function", "name": "calculator"}
        tools = [{"type": "function", **FUNCTION}]
        create = openai_client(base_url).responses.create
        call = create(model="m", input="?", tools=tools, tool_choice=choice).output[-1]
        return json.loads(call.arguments)

    def messages(base_url):
        create = anthropic_client(base_url).messages.create
        options = {"tools": [ANTHROPIC_TOOL], "tool_choice": {"type": "any"}}
        return create(model="m", max_tokens=999, messages=QUESTION, **options).content[0].input

    for talk in (responses, messages):
        assert episode_of(talk, drafts=["5", CALL])[0] == {"expression": "2+3"}


def test_each_api_says_why_a_turn_ended():
    def talk(base_url):
        create = anthropic_client(base_url).messages.create
        stopped = create(model="m", max_tokens=99, messages=QUESTION, stop_sequences=["w"])
        cut = create(model="m", max_tokens=2, messages=QUESTION)
        response = openai_client(base_url).responses.create(
            model="m", input="?", max_output_tokens=2
        )
        return stopped, cut, response

    (stopped, cut, response), _, _ = episode_of(talk, script=[f"one two{END}"] * 3)
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "w")
    assert stopped.content[0].text == "one t"
    assert (cut.stop_reason, cut.usage.output_tokens) == ("max_tokens", 2)
    assert (response.status, response.output_text) == ("incomplete", "on")


def test_what_cannot_be_served_is_refused_by_name():
    def with_image(data):
        source = {"type": "base64", "media_type": "image/png", "data": data}
        return {"messages": [{"role": "user", "content": [{"type": "image", "source": source}]}]}

    refused_responses = {
        "resp_other": {"previous_response_id": "resp_other"},
        "tools.0.type": {"tools": [{"type": "web_search"}]},
        "conversation": {"conversation": "conv_1"},
        "content.0.type": {"input": [{"role": "user", "content": [{"type": "input_file"}]}]},
    }
    refused_messages = {
        "--use-images": with_image("iVBORw0KGgo="),
        "must be a data URL": with_image(""),
        "cannot continue": {"messages": [*QUESTION, {"role": "assistant", "content": "It is"}]},
        "tools.0.type": {"tools": [{"type": "bash_20250124", "name": "bash"}]},
    }

    def talk(base_url):
        for cause, options in refused_responses.items():
            with pytest.raises(openai.BadRequestError, match=cause):
                openai_client(base_url).responses.create(**{"model": "m", "input": "?"} | options)
        request = {"model": "m", "max_tokens": 99, "messages": QUESTION}
        for cause, options in refused_messages.items():
            with pytest.raises(anthropic.BadRequestError, match=cause):
                anthropic_client(base_url).messages.create(**request | options)
        anthropic_client(base_url).messages.create(**request)

    assert episode_of(talk)[2] == [[ANSWER]]
