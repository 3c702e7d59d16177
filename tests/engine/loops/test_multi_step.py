"""Real SGLang decodes in bursts, in a small KV pool, and retracts requests in between."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rocm_rl.cluster import launches
from rocm_rl.config.server_flags import ServerFlags
from rocm_rl.engine.client import SglangClient
from rocm_rl.engine.compat import multi_step
from rocm_rl.engine.server import ServerProcess
from rocm_rl.engine.sglang_format import parse_completion
from rocm_rl.engine.transformers_engine import load_plain_model
from rocm_rl.plan.processes import small_server
from rocm_rl.rocm.host import target_host
from tests import jobs

POOL = 300
TEMPERATURE = 30  # so that every token is about as likely
STOP_TOKENS = list(range(20, 30))
FLAGS = {
    "skip_tokenizer_init": [],
    "max_total_tokens": [str(POOL)],
    "schedule_conservativeness": ["0.01"],
}


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("bursts") / "log"


@pytest.fixture(scope="module")
def client(log):
    _, flags, env = small_server(target_host("cpu"))
    paths = [jobs.sglang_source(multi_step.VERSION), jobs.ROOT, jobs.ROOT / "src"]
    env["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    env |= {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "7"}
    argv = ServerFlags(flags | FLAGS).argv()
    with launches.launch() as scratch, log.open("w") as file:
        module = "tests.engine.loops.burst_server"
        server = ServerProcess(module, jobs.miniature("qwen3"), argv, scratch, env, file)
        server.wait_until_ready()
        yield SglangClient(server)


def generate(client, prompts, params):
    body = {"input_ids": prompts, "sampling_params": params, "return_logprob": True}
    return [parse_completion(output["meta_info"]) for output in client.request("/generate", body)]


def assert_log_probs_equal_transformers(prompts, completions):
    model = load_plain_model(jobs.miniature("qwen3"), torch.float32)
    for prompt, completion in zip(prompts, completions, strict=True):
        logits = model(torch.tensor([prompt + completion.tokens])).logits[0, len(prompt) - 1 : -1]
        log_probs = (logits / TEMPERATURE).log_softmax(-1)
        expected = log_probs[range(len(logits)), completion.tokens].tolist()
        assert completion.log_probs == pytest.approx(expected, abs=1e-5)


def assert_no_slot_is_lost(client):
    """SGLang counts its slots whenever it is idle, and dies if one is missing."""
    time.sleep(0.5)
    generate(client, [[40]], {"max_new_tokens": 1})


def test_responses_end_where_they_should_with_the_right_log_probs(client, log):
    rng = random.Random(0)
    prompts = [[rng.randrange(40, 44) for _ in range(rng.randint(1, 5))] for _ in range(20)]
    params = [
        {
            "temperature": TEMPERATURE,
            "max_new_tokens": rng.randint(1, 90),
            "stop_token_ids": STOP_TOKENS,
            "ignore_eos": index % 2 == 0,
        }
        for index in range(len(prompts))
    ]
    completions = generate(client, prompts, params)

    assert_log_probs_equal_transformers(prompts, completions)
    for sampling, completion in zip(params, completions, strict=True):
        if sampling["ignore_eos"]:
            assert len(completion.tokens) == sampling["max_new_tokens"]
        else:
            assert len(completion.tokens) <= sampling["max_new_tokens"]
            assert not set(completion.tokens[:-1]) & set(STOP_TOKENS)
    assert any(completion.tokens[-1] in STOP_TOKENS for completion in completions[1::2])
    assert "burst of 8 with overlap True" in log.read_text()
    assert "retracted before its first token" in log.read_text()
    assert_no_slot_is_lost(client)


def test_an_abort_keeps_the_tokens_so_far(client, log):
    prompts = [[41, 42]]
    params = {"temperature": TEMPERATURE, "max_new_tokens": POOL - 10, "ignore_eos": True}
    bursts_before = log.read_text().count("burst of")
    with ThreadPoolExecutor() as executor:
        generation = executor.submit(generate, client, prompts, params)
        while log.read_text().count("burst of") < bursts_before + 3:
            assert not generation.done()
            time.sleep(0.005)
        client.request("/abort_request", {"abort_all": True})
    [completion] = generation.result()
    assert 2 * multi_step.MAX_STEPS < len(completion.tokens) < params["max_new_tokens"]
    assert_log_probs_equal_transformers(prompts, [completion])
    assert_no_slot_is_lost(client)


def test_a_penalty_sees_every_token(client, log):
    bursts_before = log.read_text().count("burst of")
    params = {"max_new_tokens": 20, "ignore_eos": True, "frequency_penalty": 2}
    generate(client, [[41, 42]], params)
    assert log.read_text().count("burst of") == bursts_before


@pytest.mark.parametrize(("step_seconds", "steps"), [(0.001, 8), (0.005, 3), (0.03, 1)])
def test_a_burst_is_as_long_as_fits_its_time(step_seconds, steps, monkeypatch):
    clock = multi_step.StepClock()
    now = 100.0
    monkeypatch.setattr(multi_step.time, "perf_counter", lambda: now)
    for _ in range(50):
        burst_steps = clock.steps_in_burst()
        clock.record_turn(burst_steps)
        now += burst_steps * step_seconds
    assert clock.steps_in_burst() == steps
