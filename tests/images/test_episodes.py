"""Images from tools and agents, and images in the buffer, the dumps and the run page."""

import asyncio
import base64
import contextlib
import json
import re
from dataclasses import replace
from types import SimpleNamespace

import httpx
import pytest

from rocm_rl.cli.api.objects import CallersObjects
from rocm_rl.config import flags as flag_io
from rocm_rl.config.settings import DebuggingSettings
from rocm_rl.models.vision.image import data_url
from rocm_rl.rollout.agents import mcp_format
from rocm_rl.rollout.agents.agent import checked_agent
from rocm_rl.rollout.agents.env import Env, Step
from rocm_rl.rollout.agents.tool_calls import Parsed, ToolCallParser
from rocm_rl.rollout.agents.tools import Toolbox, shown_content, tool_of
from rocm_rl.rollout.buffer import Buffer
from rocm_rl.rollout.completion import Completion
from rocm_rl.rollout.event_loop import EventLoop
from rocm_rl.rollout.miles.convert import Converter
from rocm_rl.rollout.miles.dumps import Dumps, load_groups
from rocm_rl.rollout.rewards.grader import Grader
from rocm_rl.rollout.sampler import Sampler, new_group
from rocm_rl.rollout.snapshot import FILE, read_snapshot
from rocm_rl.rollout.user_function import UserCodeFailed
from rocm_rl.run.launch import user_parts
from rocm_rl.run.report.page.writer import write_page
from rocm_rl.run.report.sample_files import shown_line, write_samples
from rocm_rl.trainer.record import TrainingRecord
from tests import jobs
from tests.images.test_rows import LAYOUTS, TALL, WIDE, WIDE_URL, first_prompt, write_rows
from tests.images.vision_models import IMAGE_TOKEN, dataset, file_of, noise, template_of, user
from tests.rollout.agents.scripted import JOB
from tests.tiny_models import END_OF_TURN

OTHER_WIDE = file_of(noise(48, 16, seed=1))


class Engines:
    """Always answers "5". Its log-prob is minus the number of the request."""

    def __init__(self, tokenizer):
        self.answer = [*tokenizer.encode("5"), END_OF_TURN]
        self.requests = []

    async def generate(self, requests, affinity):
        [request] = requests
        self.requests.append(request)
        return [Completion(self.answer, [-len(self.requests)] * 2, False, 0)]

    async def abort_all(self):
        pass

    def require_progress(self):
        pass


class AlwaysCalls(ToolCallParser):
    async def read(self, tools, text):
        calls = [
            {"function": {"name": tool["function"]["name"], "arguments": "{}"}} for tool in tools
        ]
        return Parsed(text, calls, 0)


def run_episode(template, folder, flags, **parts):
    """Run one episode on a prompt with the wide image. Return its samples, and their sampler."""
    argv = f"{JOB} --use-images --rm-type f1 {flags}".split()
    settings = flag_io.to_settings(flag_io.parse(argv))
    shape = SimpleNamespace(max_positions=10**5, vocab=384)
    engines = Engines(template.tokenizer)
    sampler = Sampler(settings, shape, template.tokenizer, (END_OF_TURN,), engines)
    parts = replace(user_parts.load_user_parts(settings), **parts)
    tools = [tool.schema for tool in parts.tools]
    group = new_group(
        first_prompt(template, write_rows(folder, LAYOUTS["Qwen"]), tools=tools), 0, 1
    )
    with contextlib.ExitStack() as stack:
        started = user_parts.start_generation(
            settings,
            parts,
            loop=stack.enter_context(EventLoop()),
            sampler=sampler,
            parser=AlwaysCalls(template, None),
            grader=stack.enter_context(Grader(settings.reward)),
            converter=Converter(),
        )
        generation, _ = stack.enter_context(started)
        return generation.run(generation.finish_group(group, sampler.training)), sampler


def files_of(holder):
    """Return the images' files, after a check that they cover exactly the images' tokens."""
    spans = [index for placed in holder.images for index in range(placed.start, placed.end)]
    assert spans == [index for index, token in enumerate(holder.tokens) if token == IMAGE_TOKEN]
    return [placed.image.data for placed in holder.images]


def zoom():
    """Look closer."""
    return ["Closer <|image_pad|>: ", {"type": "image", "image": TALL}]


@pytest.fixture(scope="module")
def episode(template, tmp_path_factory):
    folder = tmp_path_factory.mktemp("episode")
    [sample], sampler = run_episode(template, folder, "--max-turns 2", tools=[tool_of(zoom, "")])
    return sample, sampler


def test_a_tools_image_reaches_the_engine_and_the_trainer_and_is_not_trained(episode):
    sample, sampler = episode
    assert [files_of(request) for request in sampler.engines.requests] == [[WIDE], [WIDE, TALL]]
    assert files_of(TrainingRecord.of(sample)) == [WIDE, TALL]
    trained = [text for text, is_trained in sampler.segments(sample) if is_trained]
    assert trained == ["5<|im_end|>"] * 2
    assert sample.messages[2]["content"][1]["image_url"]["url"] == data_url(TALL, "jpeg")


class Screens(Env):
    async def reset(self, row):
        return [user(noise(48, 16), "Click.")]

    async def step(self, message):
        return Step([user(TALL)])


def test_an_environment_in_the_callers_process_shows_images(template, tmp_path):
    objects = CallersObjects(reward=None, env=Screens, tools=None, agent=None)

    class Proxy(Env):
        async def reset(self, row):
            messages, _ = await objects.reset_env(0, row)
            return messages

        async def step(self, message):
            return await objects.step_env(0, message)

    [sample], _ = run_episode(template, tmp_path, "--max-turns 2", make_env=Proxy)
    assert files_of(sample)[1] == TALL
    assert sample.images[0].image.pixels().tobytes() == noise(48, 16).tobytes()


def test_an_episode_ends_before_it_gets_too_many_images(model_folder, tmp_path):
    template = template_of(model_folder("qwen3_vl"), max_images_per_sample=3)
    [sample], _ = run_episode(template, tmp_path, "--max-turns 9", tools=[tool_of(zoom, "")])
    assert files_of(sample) == [WIDE, TALL, TALL]
    assert (sample.status, sample.episode.ended_by) == ("truncated", "token_limit")


def test_a_broken_image_fails_only_its_episode(template, tmp_path):
    def broken():
        return {"type": "image", "image": TALL[:-200]}

    [sample], _ = run_episode(template, tmp_path, "--max-turns 2", tools=[tool_of(broken, "")])
    assert sample.status == "failed"
    assert "image 1 is damaged" in sample.failure


@pytest.mark.parametrize("shows_images", [False, True])
def test_an_mcp_servers_image_is_shown_only_in_a_job_with_images(shows_images):
    part = {"type": "image", "data": base64.b64encode(WIDE).decode(), "mimeType": "image/png"}

    def screenshot():
        return mcp_format.result_value({"content": [part]})

    toolbox = Toolbox([tool_of(screenshot, "")], 10, None, shows_images)
    call = {"function": {"name": "screenshot", "arguments": "{}"}}
    content, _ = asyncio.run(toolbox.answer(call))
    shown = [{"type": "image", "image": f"data:;base64,{part['data']}"}]
    assert content == (shown if shows_images else "[image/png content, not shown]")


def test_an_mcp_servers_structured_content_stays_beside_its_image():
    part = {"type": "image", "data": "AAAA"}
    value = mcp_format.result_value({"content": [part], "structuredContent": {"x": 3}})
    assert shown_content(value, shows_images=True)[1] == {"type": "text", "text": '{"x": 3}'}


def shown_from_callers_process(value, shows_images):
    def look():
        return value

    objects = CallersObjects(reward=None, env=None, tools=[look], agent=None)
    return shown_content(asyncio.run(objects.tool("look", {})), shows_images)


@pytest.mark.parametrize("show", [shown_content, shown_from_callers_process])
def test_a_python_tools_image_needs_a_job_with_images(show):
    for value in (noise(8, 8), ["Here:", {"type": "image", "image": TALL}]):
        assert show(value, True)[-1]["type"] == "image"
        with pytest.raises(UserCodeFailed, match="only with --use-images"):
            show(value, False)
    search_results = [{"type": "image", "url": "https://example.com/a.png"}, {"type": "page"}]
    assert json.loads(show(search_results, False)) == search_results


@pytest.mark.parametrize("key", ["path", "url", "source"])
@pytest.mark.parametrize("has_data", [False, True])
def test_an_mcp_server_cannot_name_a_file_of_ours(key, has_data, template, tmp_path):
    ours = tmp_path / "ours.png"
    ours.write_bytes(OTHER_WIDE)
    part = {"type": "image", key: str(ours)}
    if has_data:
        part["data"] = base64.b64encode(TALL).decode()

    def screenshot():
        return mcp_format.result_value({"content": [part]})

    [sample], _ = run_episode(template, tmp_path, "--max-turns 2", tools=[tool_of(screenshot, "")])
    assert files_of(sample) == ([WIDE, TALL] if has_data else [WIDE])


def test_an_agents_histories_that_differ_only_in_an_image_stay_apart(template, tmp_path):
    other = base64.b64encode(OTHER_WIDE).decode()
    refusals = []

    def agent(base_url, prompt):
        def post(route, **body):
            return httpx.post(f"{base_url}/v1/{route}", json=body).json()

        def asking(part, text_type="text"):
            return [{"role": "user", "content": [part, {"type": text_type, "text": "What?"}]}]

        post("chat/completions", messages=prompt)
        post("messages", messages=asking({"type": "image", "source": {"data": other}}))
        post(
            "responses", input=asking({"type": "input_image", "image_url": WIDE_URL}, "input_text")
        )
        on_disk = {"type": "image_url", "image_url": {"url": str(tmp_path / "wide.png")}}
        refusals.append(post("chat/completions", messages=asking(on_disk))["error"]["message"])
        # This continues the second history, and none with the same text.
        answer = {"role": "assistant", "content": "5"}
        history = [*asking({"type": "image", "source": {"data": other}}), answer]
        post("messages", messages=[*history, {"role": "user", "content": "Sure?"}])

    samples, _ = run_episode(template, tmp_path, "", agent=checked_agent(agent, "agent="))
    assert [files_of(sample) for sample in samples] == [[WIDE], [WIDE], [OTHER_WIDE]]
    assert len({tuple(sample.prompt_tokens) for sample in samples}) == 1
    assert samples[2].trained(samples[2].rollout_log_probs).tolist() == [-2, -2, -4, -4]
    assert "must be a data URL" in refusals[0]


def test_an_agent_is_told_that_the_limit_on_images_ended_its_episode(model_folder, tmp_path):
    template = template_of(model_folder("qwen3_vl"), max_images_per_sample=1)
    replies = []

    def agent(base_url, prompt):
        for messages in (prompt, [*prompt, {"role": "assistant", "content": "5"}, *prompt]):
            reply = httpx.post(f"{base_url}/v1/chat/completions", json={"messages": messages})
            replies.append(reply.json())

    run_episode(template, tmp_path, "", agent=checked_agent(agent, "agent="))
    assert "--max-images-per-sample" in replies[1]["error"]["message"]


def test_a_saved_group_resumes_only_with_the_same_image(template, tmp_path):
    path = write_rows(tmp_path, LAYOUTS["Qwen"])

    def new_buffer():
        return Buffer(lambda index: new_group(first_prompt(template, path), index, 2), 1, 1, 0)

    buffer = new_buffer()
    buffer.start(version=0).samples[0].append([70], [-1.0], weight_version=0)
    (tmp_path / FILE).write_bytes(buffer.snapshot().files()[FILE])

    same = new_buffer()
    same.restore(read_snapshot(tmp_path, position=1))
    assert same.entries[0].samples[0].response_tokens == [70]
    assert files_of(same.entries[0].samples[0]) == [WIDE]

    (tmp_path / "wide.png").write_bytes(OTHER_WIDE)
    changed = new_buffer()
    changed.restore(read_snapshot(tmp_path, position=1))
    assert (changed.entries, changed.cursor.returned) == ([], [0])


def test_a_dump_brings_the_images_back(episode, template, tmp_path):
    sample, _ = episode
    pattern = str(tmp_path / "{rollout_id}.pt")
    dumps = Dumps(DebuggingSettings(save_debug_rollout_data=pattern), Converter(template=template))
    dumps.write_rollout(0, [sample])
    settings = flag_io.to_settings(flag_io.parse(f"{JOB} --rm-type f1".split()))
    with Grader(settings.reward) as grader:
        [[loaded]] = load_groups(pattern, 0, grader, vocabulary=384)
    assert (loaded.tokens, loaded.images) == (sample.tokens, sample.images)


def test_saved_samples_name_their_images_as_files(episode, model_folder, tmp_path):
    sample, _ = episode
    write_samples(tmp_path, "0", [sample, sample])
    stored = sorted(file.read_bytes() for file in (tmp_path / "samples/images").iterdir())
    assert stored == sorted([WIDE, TALL])
    read_again = dataset(template_of(model_folder("qwen3_vl")), tmp_path / "samples/0.jsonl")
    assert files_of(read_again.take(0, 1)[0]) == [WIDE]


def test_the_page_shows_thumbnails_and_nothing_that_only_claims_to_be_one(episode, tmp_path):
    sample, sampler = episode
    row = json.loads(shown_line(0, [sample], sampler.segments))
    thumbnails = [image["thumbnail"] for image in row["images"]]
    claims = ['"><script>', "http://127.0.0.1:1/a.png", "data:image/svg+xml;base64,AAAA"]
    row["images"] += [{"in_prompt": True, "thumbnail": claim} for claim in claims]
    (tmp_path / "samples.jsonl").write_text(json.dumps(row) + "\n")
    (tmp_path / "metrics.jsonl").write_text('{"rollout/step": 0}\n')
    (tmp_path / "plan.json").write_text(jobs.plan().model_dump_json())
    write_page([tmp_path], tmp_path / "report.html")

    page = (tmp_path / "report.html").read_text()
    assert len(thumbnails) == 2
    assert re.findall('<img src="([^"]*)"', page) == thumbnails
    assert "<script" not in page
    assert WIDE_URL not in page
