"""Real SGLang aborts a request that it has put back in its queue, and nothing is lost or stuck."""

import asyncio
import contextlib
import io
from types import SimpleNamespace

import pytest
import torch

from rocm_rl.engine.transformers_engine import load_plain_model
from rocm_rl.rollout.completion import Request, Sampling
from tests import jobs
from tests.engine.loops.real_engine import running_engine

POOL, PROMPT = 400, 3
FIRST_TOKEN = 40  # responses consist of this token and the next, so they never stop
BIAS = ((FIRST_TOKEN, 50.0), (FIRST_TOKEN + 1, 50.0))
SAMPLING = Sampling(POOL - 50, 1, 1, -1, stop_token_ids=(), logit_bias=BIAS)
REQUESTS = [Request([10] * PROMPT, SAMPLING), Request([11] * PROMPT, SAMPLING)]
# SGLang admits both requests, though only one fits at its full length. The adapter is empty.
FLAGS = f"--sglang-max-total-tokens {POOL} --sglang-schedule-conservativeness 0.01 --lora-rank 8"
HANG_SECONDS = 60


async def abort_after_a_retraction(engine):
    log = io.StringIO()
    with contextlib.redirect_stdout(log):
        generation = asyncio.ensure_future(engine.generate(REQUESTS))
        while "Retract requests" not in log.getvalue():
            assert not generation.done()
            await asyncio.sleep(0.02)
    await asyncio.to_thread(engine.abort)
    return await generation


@pytest.fixture(scope="module")
def aborted(tmp_path_factory):
    never_reports = {"SGLANG_FORCE_STREAM_INTERVAL": "100000"}
    with running_engine(FLAGS, tmp_path_factory.mktemp("engine"), **never_reports) as engine:
        completions = asyncio.run(abort_after_a_retraction(engine))
        assert any(completion.aborted == "Abort in waiting queue" for completion in completions)
        yield SimpleNamespace(engine=engine, completions=completions)


def test_a_retracted_request_keeps_its_tokens_and_log_probs(aborted):
    model = load_plain_model(jobs.miniature("qwen3"), torch.float32)
    for request, completion in zip(REQUESTS, aborted.completions, strict=True):
        assert len(completion.tokens) >= POOL // len(REQUESTS) - 2 * PROMPT
        tokens = torch.tensor(request.tokens + completion.tokens)
        logits = model(tokens[None]).logits[0, PROMPT - 1 : -1, FIRST_TOKEN : FIRST_TOKEN + 2]
        expected = logits.log_softmax(-1).gather(1, tokens[PROMPT:, None] - FIRST_TOKEN)[:, 0]
        assert completion.log_probs == pytest.approx(expected.tolist(), abs=1e-4)


def test_the_adapter_can_be_unloaded_for_the_next_weight_update(aborted):
    body = {"lora_name": aborted.engine.adapter.name}
    unloading = aborted.engine.client.request_async("/unload_lora_adapter", body)
    answer = asyncio.run(asyncio.wait_for(unloading, HANG_SECONDS))
    assert answer["success"]
