"""The parts of --fast-engine inside a real SGLang server, with transformers as the reference."""

import base64
import os
import pickle
import time
from contextlib import contextmanager, suppress
from functools import partial
from itertools import accumulate, pairwise
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from transformers import AutoModelForCausalLM

from rocm_rl.cluster import launches
from rocm_rl.config.errors import RunError
from rocm_rl.config.server_flags import ServerFlags
from rocm_rl.engine import trials
from rocm_rl.engine.client import SglangClient
from rocm_rl.engine.server import ServerProcess
from rocm_rl.engine.sglang_format import parse_completion
from rocm_rl.plan.processes import small_server
from rocm_rl.rocm.host import target_host
from rocm_rl.rocm.sglang_versions import HOOKED_RELEASES, has_update_sessions
from tests import jobs

PROMPTS = [[20, 21, 22], [30, 31, 32, 33, 34]]


@contextmanager
def serving(version, log, family="qwen3", model=None, more_flags=None, **more_env):
    """Yield a client of the server, and the reference model."""
    _, flags, env = small_server(target_host("cpu"))
    flags |= more_flags or {}
    flags = ServerFlags(flags | {"attention_backend": ["triton"], "skip_tokenizer_init": []}).argv()
    env |= {
        "TRITON_INTERPRET": "1",
        "PYTHONPATH": os.pathsep.join(
            map(str, [jobs.sglang_source(version), jobs.ROOT, jobs.ROOT / "src"])
        ),
    }
    with launches.launch() as scratch, log.open("w") as file:
        server = ServerProcess(
            "tests.engine.amd_kernels.interpreted_server",
            model or jobs.miniature(family),
            flags,
            scratch,
            env | more_env,
            file,
        )
        server.wait_until_ready()
        reference = AutoModelForCausalLM.from_pretrained(
            jobs.miniature(family), dtype=torch.float32
        )
        yield SglangClient(server), reference


def generate(client, reference, lengths=(4, 7), **sampling):
    """Yield each response's tokens, their log-probs, and the reference model's logits.

    One response ends while the other goes on.
    """
    params = [
        {"max_new_tokens": length, "ignore_eos": True, "temperature": 3, **sampling}
        for length in lengths
    ]
    outputs = client.request(
        "/generate", {"input_ids": PROMPTS, "sampling_params": params, "return_logprob": True}
    )
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        assert "output_token_logprobs" not in output["meta_info"]
        completion = parse_completion(output["meta_info"])
        assert completion.tokens == output["output_ids"]
        logits = reference(torch.tensor([[*prompt, *completion.tokens]])).logits[
            0, len(prompt) - 1 : -1
        ]
        yield completion.tokens, completion.log_probs, logits


def assert_right_log_probs(client, reference):
    for lengths in ((4, 7), (7, 4)):
        for length, (tokens, log_probs, logits) in zip(
            lengths, generate(client, reference, lengths), strict=True
        ):
            assert log_probs == pytest.approx(
                (logits / 3).log_softmax(-1)[range(length), tokens].tolist(), abs=1e-3
            )


def flush_when_idle(client):
    """Just after a reply the scheduler may be busy, and an update's own flush would kill it."""
    for _ in range(50):
        with suppress(RunError):
            return client.request("/flush_cache", {})
        time.sleep(0.1)
    pytest.fail("the scheduler never fell idle")


def update_weights(client, version, tensors, described=True):
    """Send the tensors as one bucket."""
    spans = pairwise(accumulate((tensor.nbytes for tensor in tensors.values()), initial=0))
    metadata = [
        SimpleNamespace(
            name=name, shape=tensor.shape, dtype=tensor.dtype, start_idx=start, end_idx=end
        )
        for (name, tensor), (start, end) in zip(tensors.items(), spans, strict=True)
    ]
    buffer = torch.cat([tensor.flatten() for tensor in tensors.values()]).view(torch.uint8)
    message = {"flattened_tensor": buffer, "layout": 0}
    if described:
        message["metadata"] = metadata
    payload = base64.b64encode(pickle.dumps(message)).decode()
    update = {
        "serialized_named_tensors": [payload],
        "flush_cache": False,
        "load_format": "flattened_bucket",
    }
    if has_update_sessions(version):
        client.request("/begin_weight_update", {})
    client.request("/update_weights_from_tensor", update)
    if has_update_sessions(version):
        client.request("/end_weight_update", {})
    flush_when_idle(client)


def test_a_wrong_kernel_fails_its_trial_and_sglangs_own_serves(tmp_path):
    with serving(HOOKED_RELEASES[0], tmp_path / "log", WRONG_KERNELS="1") as (client, reference):
        assert_right_log_probs(client, reference)
    assert sorted(set(client.server.notes)) == [
        f"The {part} of --fast-engine stays off: its results differ from SGLang's."
        for part in ("decode attention", "fused decode step", "sampler")
    ]


def test_a_kernel_that_is_slower_or_raises_fails_its_trial(monkeypatch, capsys):
    temperatures = torch.ones(2, 1)
    monkeypatch.setattr(trials.sampling, "sample", trials.sampling.plain_sample)

    def passes(sglang_time, our_time, vocab=trials.MIN_TIMED_VOCAB):
        logits = torch.linspace(0, 1, 2 * vocab).view(2, vocab)
        monkeypatch.setattr(trials, "measure_seconds", Mock(side_effect=[sglang_time, our_time]))
        sglang_sample = partial(trials.sampling.draw, temperatures=temperatures)
        return trials.sampler_passes(logits, temperatures, sglang_sample)

    state = torch.get_rng_state()
    assert passes(1, 0.9)
    assert not passes(1, 1)  # SGLang's own wins a tie
    assert not passes(1, 2)
    assert not passes(1, RuntimeError("out of\nregisters"))
    assert passes(1, 2, vocab=50)
    assert torch.get_rng_state().equal(state)
    _, slower, raised = capsys.readouterr().out.splitlines()
    assert "2.00 times the time" in slower
    assert not slower.startswith(trials.NOTE_PREFIX)  # only lines with that prefix become warnings
    assert raised.startswith(trials.NOTE_PREFIX)
    assert "RuntimeError: out of registers" in raised


@pytest.mark.parametrize("version", HOOKED_RELEASES)
def test_they_serve_plain_requests_and_leave_the_others_to_sglang(version, tmp_path):
    log = tmp_path / "log"
    with serving(version, log) as (client, reference):
        responses = partial(generate, client, reference)
        for tokens, _, logits in responses(top_k=1):
            assert tokens == logits.argmax(-1).tolist()
        assert log.read_text().count("called attend") > 1
        assert "called draw" not in log.read_text()
        assert_right_log_probs(client, reference)
        assert "called draw" in log.read_text()
        assert not client.server.notes
        layers = reference.config.num_hidden_layers
        fused_layers = log.read_text().count("called rotate_and_store")
        assert fused_layers > 15 * layers  # far more than their trials run
        assert 5 * layers < log.read_text().count("called plain_norm_project") < fused_layers
        [(greedy, *_), _] = responses(temperature=0, max_new_tokens=6)
        [(cut, *_), _] = responses(
            temperature=0, max_new_tokens=6, ignore_eos=False, stop_token_ids=[greedy[3]]
        )
        assert len(greedy) == 6
        assert cut == greedy[: greedy.index(greedy[3]) + 1]
        body = {
            "input_ids": PROMPTS[1],
            "sampling_params": {"max_new_tokens": 1},
            "return_logprob": True,
        }
        scored = client.request("/generate", body | {"logprob_start_len": 0})["meta_info"][
            "input_token_logprobs"
        ]
        assert [token for _, token, _ in scored] == PROMPTS[1]

        for described in (True, False):  # the same layout in another buffer
            update_weights(
                client,
                version,
                {"model.norm.weight": reference.model.norm.weight.data.uniform_(0.5, 2)},
                described,
            )
            assert_right_log_probs(client, reference)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "family"), list(zip(HOOKED_RELEASES, ["qwen2", "llama"], strict=True))
)
def test_the_fused_step_serves_models_with_biases_or_scaled_rotary(version, family, tmp_path):
    log = tmp_path / "log"
    with serving(version, log, family) as (client, reference):
        assert_right_log_probs(client, reference)
    assert not client.server.notes
    assert (
        log.read_text().count("called plain_norm_project") > 5 * reference.config.num_hidden_layers
    )


def test_the_copies_that_sglang_makes_of_experts_can_be_repeated(tmp_path):
    log = tmp_path / "log"
    with serving(HOOKED_RELEASES[0], log, "qwen3_moe") as (client, reference):
        down = reference.model.layers[0].mlp.experts.down_proj.data.mul_(-3)
        gates, ups = reference.model.layers[0].mlp.experts.gate_up_proj.data.mul_(2).chunk(2, 1)
        by_name = {"gate": gates, "up": ups, "down": down}
        tensors = {
            f"model.layers.0.mlp.experts.{expert}.{name}_proj.weight": weight
            for name, weights in by_name.items()
            for expert, weight in enumerate(weights)
        }
        update_weights(client, HOOKED_RELEASES[0], tensors)
        assert f"repeated {len(tensors)} copies" in log.read_text()
        assert_right_log_probs(client, reference)
