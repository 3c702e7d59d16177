"""Agents on the real `openai` client."""

import httpx
import openai
import pytest

from rocm_rl import UsageError
from tests import jobs
from tests.rollout.agents.scripted import scripted_job

EXAMPLE = f"{jobs.ROOT}/examples/agents/openai_agent.py:agent"
CALL = (
    "<think>\nHm.\n</think>\n\n"
    '<tool_call>\n{"name":"calculator","arguments":{ "expression":"2+3" }}\n</tool_call>'
)


def client_of(base_url):
    return openai.OpenAI(base_url=base_url, api_key="unused", max_retries=0)


def ask(client, messages, **options):
    reply = (
        client.chat.completions.create(model="any", messages=messages, **options).choices[0].message
    )
    return [*messages, {"role": "assistant", "content": reply.content}]


def user(text):
    return {"role": "user", "content": [{"type": "text", "text": text}]}


def ended(*texts):
    return [f"{text}<|im_end|>" for text in texts]


def test_the_example_is_one_sample_though_the_client_rewrites_its_turns():
    script = ended(CALL, r"\boxed{5}")
    with scripted_job(script, "--custom-agent-function-path", EXAMPLE, "--rm-type", "math") as job:
        [sample] = job.generate()
        job.assert_trains_what_was_sampled(sample)
        assert job.trained_texts(sample) == script
    assert "<tool_response>\n5\n</tool_response>" in sample.response
    assert (sample.reward, sample.metadata) == (1, {"topic": "sums", "answer": r"\boxed{5}"})


def test_a_history_that_diverges_becomes_another_sample_and_no_turn_is_trained_twice():
    def agent(base_url, prompt):
        client = client_of(base_url)
        first = ask(client, prompt)
        ask(client, [*first, user("Sure?")])
        ask(client, [*first, user("Really?")])
        ask(client, [*prompt, {"role": "assistant", "content": "A summary."}, user("Go on.")])
        return 0.25

    with scripted_job(ended("a", "b", "c", "d"), agent=agent) as job:
        samples = job.generate()
        assert list(map(job.trained_texts, samples)) == [ended("a", "b"), ended("c"), ended("d")]
        for sample in samples:
            job.assert_trains_what_was_sampled(sample)
    shared = len(samples[0].prompt_tokens) + 2
    assert samples[1].tokens[:shared] == samples[0].tokens[:shared]
    assert {(sample.episode, sample.reward) for sample in samples} == {(samples[0].episode, 0.25)}


def test_streaming_stops_and_limits():
    def agent(base_url, prompt):
        client = client_of(f"{base_url}/v1")
        chunks = client.chat.completions.create(
            model="any", messages=prompt, stream=True, stop="END"
        )
        text = "".join(chunk.choices[0].delta.content for chunk in chunks)
        history = [*prompt, {"role": "assistant", "content": text}, user("More.")]
        cut = client.chat.completions.create(
            model=client.models.list().data[0].id, messages=history, max_tokens=2
        )
        seen.extend([text, cut.choices[0].finish_reason, cut.usage.completion_tokens])
        ask(client, history)

    seen = []
    with scripted_job(
        ended("one END two", "three"), "--max-turns", "2", "--rm-type", "f1", agent=agent
    ) as job:
        [sample] = job.generate()
        assert job.trained_texts(sample) == ["one END", "th"]
    assert seen == ["one ", "length", 2]
    assert (sample.status, sample.episode.ended_by, job.warnings) == ("truncated", "turn_limit", [])


def test_bad_requests_are_refused_with_their_cause_and_a_url_ends_with_its_episode():
    def agent(base_url, prompt):
        url = f"{base_url}/v1/chat/completions"
        picture = [{"role": "user", "content": [{"type": "image_url"}]}]
        bodies = [{"messages": []}, {"messages": prompt, "n": 2}, {"messages": picture}]
        replies = [httpx.post(url, json=body) for body in bodies]
        replies += [httpx.post(url, content=content) for content in (b"{", b" " * (33 << 20))]
        replies += [httpx.post(f"{base_url}/v1/embeddings")]
        seen.extend((reply.status_code, reply.json()["error"]["message"]) for reply in replies)
        urls.append(url)
        ask(client_of(base_url), prompt)
        return {"reward": 1}

    seen, urls = [], []
    with scripted_job(ended("5"), agent=agent) as job:
        [sample] = job.generate()
        assert httpx.post(urls[0], json={"messages": [user("?")]}).status_code == 404
    causes = ["at least 1 item", "this n", "data URL", "not JSON", "32 MiB", "It serves"]
    assert [status for status, _ in seen] == [400, 400, 400, 400, 413, 404]
    assert all(cause in message for cause, (_, message) in zip(causes, seen, strict=True))
    assert sample.reward == 1
    assert urls[0].startswith("http://127.0.0.1:")


def test_an_agent_that_raises_keeps_its_turns_only_if_they_can_be_graded():
    def agent(base_url, prompt):
        ask(client_of(base_url), prompt)
        raise KeyError("mine")

    for flags, status in [(("--rm-type", "f1"), "completed"), ((), "failed")]:
        with scripted_job(ended("5"), *flags, agent=agent) as job:
            [sample] = job.generate()
        assert sample.status == status
        assert "KeyError: 'mine'" in job.warnings[0]


def test_an_agent_without_any_reward_is_an_error():
    def agent(base_url, prompt):
        ask(client_of(base_url), prompt)

    with scripted_job(ended("5"), agent=agent) as job, pytest.raises(UsageError, match="no reward"):
        job.generate()
