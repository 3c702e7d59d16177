"""--env with servers of the real OpenEnv package, on the scripted engine."""

import asyncio
import dataclasses
import time
from pathlib import Path

import pytest

from rocm_rl.models.miniature.episodes import CALL_KEY
from rocm_rl.rollout.agents import openenv, openenv_session
from rocm_rl.rollout.user_function import UserCodeFailed
from tests import jobs
from tests.rollout.agents.scripted import QUESTION, scripted_job
from tests.rollout.agents.servers import call, calls_then_five, serving, tool_replies

SERVER = str(Path(__file__).with_name("openenv_envs.py"))
PING_SECONDS = 2  # uvicorn's default is 20, for the interval and again for the answer


@pytest.fixture(scope="module")
def server():
    with serving(SERVER, str(PING_SECONDS)) as port:
        yield f"ws://127.0.0.1:{port}"


def reset(url, row):
    async def opening_messages():
        env = openenv.OpenEnv(url, input_key=None)
        try:
            return await env.reset(row)
        finally:
            await env.close()

    return asyncio.run(opening_messages())


def test_actions_are_json_and_a_server_of_one_session_gets_one_episode_at_a_time(server):
    turns = ["five", '{"number": 5}', '{"guess": 4}', 'So: {"guess": 5}']
    script = [f"{turn}<|im_end|>" for turn in turns * 2]
    with scripted_job(script, "--env", f"{server}/guessing/ws") as job:
        samples = job.generate(size=2)
    for sample in samples:
        assert (sample.reward, sample.status) == (1, "completed")
        assert sample.reward_fields == {"bad_actions": 2}
        assert '"guess"' in sample.prompt[0]["content"]
        assert sample.messages[6]["content"] == "Higher."


def test_a_full_server_fails_the_episode_and_names_the_flag(server, monkeypatch):
    monkeypatch.setattr(openenv, "RETRY_DELAYS", (0.1, 0.5))

    async def reset_two():
        first, second = (openenv.OpenEnv(f"{server}/guessing", None) for _ in range(2))
        try:
            await first.reset({})
            await second.reset({})
        finally:
            await first.close()
            await second.close()

    with pytest.raises(UserCodeFailed, match=r"is full: .*Lower --max-concurrent-episodes"):
        asyncio.run(reset_two())


@pytest.mark.parametrize("path", ["adder", "own-call", "any-action"])
def test_an_mcp_environments_tools_are_listed_and_called(server, path):
    calls = [call("add", a=2, b=3), call("add", a="two"), call("refuse"), call("screenshot")]
    flags = ["--env", f"{server}/{path}/ws", "--rm-type", "f1", "--max-concurrent-episodes", "8"]
    with scripted_job(calls_then_five(*calls), *flags) as job:
        samples = job.generate(size=8)
        job.grader.errors.show_new()
    for sample in samples:
        assert (sample.status, sample.reward) == ("completed", 1), sample.failure
        total, wrong_arguments, refusal, screenshot = tool_replies(sample)
        assert total == "5"
        assert wrong_arguments.startswith("Error in add: ")
        assert refusal == "Error in refuse: the shop is closed"
        assert screenshot == "[image/png content, not shown]"
        assert (sample.episode.tool_calls, sample.episode.tool_errors) == (4, 2)
        assert "Add two numbers." in job.tokenizer.decode(sample.prompt_tokens)
        job.assert_trains_what_was_sampled(sample)
    assert "The tool refuse failed 8 times" in "".join(job.warnings)


@pytest.mark.parametrize("path", ["adder", "own-call", "any-action"])
def test_a_job_with_images_sees_a_tools_image(server, path):
    async def screenshot_reply():
        env = openenv.OpenEnv(f"{server}/{path}/ws", input_key=None, shows_images=True)
        tool_call = {"id": "1", "function": {"name": "screenshot", "arguments": "{}"}}
        try:
            await env.reset({})
            step = await env.step({"tool_calls": [tool_call]})
        finally:
            await env.close()
        return step.messages[0]["content"]

    assert asyncio.run(screenshot_reply()) == [{"type": "image", "image": "data:;base64,iVBOR/8="}]


def test_a_call_may_earn_the_reward_and_end_the_episode(server):
    script = calls_then_five(call("submit", answer=5), call("add", a=2, b=3))
    with scripted_job(script, "--env", f"{server}/adder/ws") as job:
        [sample] = job.generate()
    assert (sample.status, sample.reward, sample.episode.turns) == ("completed", 1, 1)
    assert tool_replies(sample) == ["Thank you."]


def test_an_environment_may_have_both_tools_and_actions_of_its_own(server):
    script = calls_then_five(call("add", a=2, b=3), call("refuse"))
    with scripted_job(script, "--env", f"{server}/talking/ws") as job:
        [sample] = job.generate()
    assert tool_replies(sample) == ["5", "Error in refuse: the shop is closed"]
    assert (sample.reward, sample.messages[-1]["content"]) == (1, "Bye.")


def test_a_resets_metadata_is_shown_only_if_there_is_nothing_else(server):
    url = f"{server}/adder/ws"
    assert reset(url, {}) == [{"role": "user", "content": "Add 2 and 3."}]
    assert reset(url, {"prompt": QUESTION}) == QUESTION
    assert reset(url, {"prompt": QUESTION[0]["content"]}) == QUESTION


def test_a_session_survives_a_pause_that_blocks_the_episodes_loop(server, monkeypatch):
    """It lasts longer than the server waits for a pong, and than it keeps an idle session."""
    monkeypatch.setattr(openenv_session, "KEEP_ALIVE_SECONDS", 0.5)
    script = calls_then_five(call("add", a=2, b=3))

    def slow_script(prompt):
        if "<tool_response>" not in prompt:
            time.sleep(8)  # the reaper looks every 5 s
        return script(prompt)

    with scripted_job(slow_script, "--env", f"{server}/impatient/ws") as job:
        job.generation = dataclasses.replace(job.generation, max_blocked_seconds=60)
        [sample] = job.generate()
    assert sample.status == "completed", sample.failure
    assert tool_replies(sample) == ["5"]


def test_a_rehearsal_calls_the_environments_first_tool_if_the_server_is_up(server):
    for url, name in [(f"{server}/adder/ws", "add"), (f"{server}/none/ws", "calculator")]:
        plan = jobs.plan(f"--env {url} --rehearse")
        assert f'"name": "{name}"' in plan.runs[-1].miniature[CALL_KEY]
