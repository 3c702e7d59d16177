"""Real SGLang 0.5.17 continues a Qwen3.5 response from the recurrent state that it has cached."""

import importlib.metadata
import os

import pytest
import torch

from rocm_rl.cluster import launches
from rocm_rl.config.server_flags import ServerFlags
from rocm_rl.engine.client import SglangClient
from rocm_rl.engine.server import ServerProcess
from rocm_rl.engine.sglang_format import parse_completion
from rocm_rl.engine.transformers_engine import load_plain_model
from rocm_rl.plan.processes import small_server
from rocm_rl.rocm.host import target_host
from tests import jobs

VERSION = "0.5.17"
INTERVAL = 8  # SGLang takes a snapshot of the state after so many tokens. Its default is 256
PROMPT = 3
FLAGS = {
    "skip_tokenizer_init": [],
    "mamba_track_interval": [str(INTERVAL)],
    "max_running_requests": ["2"],
    "max_mamba_cache_size": ["64"],
}

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        importlib.metadata.version("sglang") != VERSION, reason="it needs the image's stack"
    ),
]


@pytest.fixture(scope="module")
def client():
    _, flags, env = small_server(target_host("cpu"))
    paths = [jobs.ROOT, jobs.ROOT / "src"]
    env["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    env["SGLANG_MAMBA_CONV_DTYPE"] = "float32"
    argv = ServerFlags(flags | FLAGS).argv()
    with launches.launch() as scratch:
        module = "tests.engine.loops.state_cache_server"
        server = ServerProcess(module, jobs.miniature("qwen3_5"), argv, scratch, env)
        server.wait_until_ready()
        yield SglangClient(server)


def generate(client, prompts, lengths):
    params = [{"max_new_tokens": length, "ignore_eos": True} for length in lengths]
    body = {"input_ids": prompts, "sampling_params": params, "return_logprob": True}
    return [parse_completion(output["meta_info"]) for output in client.request("/generate", body)]


@pytest.mark.parametrize("short_length", range(INTERVAL, 2 * INTERVAL))
def test_a_prefill_at_any_step_leaves_the_right_state_in_the_cache(client, short_length):
    """Two requests run at a time, so the third is prefilled when the short one has ended."""
    prompts = [[token, short_length, token] for token in (40, 41, 42)]
    long_length = 2 * INTERVAL - PROMPT + INTERVAL // 2
    first_turn, _, _ = generate(client, prompts, [long_length, short_length, 1])

    context = prompts[0] + first_turn.tokens
    [second_turn] = generate(client, [context], [4])
    assert second_turn.cached_tokens >= INTERVAL

    model = load_plain_model(jobs.miniature("qwen3_5"), torch.float32)
    logits = model(torch.tensor([context + second_turn.tokens])).logits[0, len(context) - 1 : -1]
    expected = logits.log_softmax(-1)[range(len(logits)), second_turn.tokens]
    assert second_turn.log_probs == pytest.approx(expected.tolist(), abs=1e-4)
