"""Our decode kernels on FP8, inside a real SGLang server, with transformers as the reference."""

import pytest
import torch
from transformers import DynamicCache

from rocm_rl.rocm.sglang_versions import FP8_VARIABLE, HOOKED_RELEASES
from tests import fp8_models, jobs
from tests.engine.amd_kernels.test_in_sglang import (
    PROMPTS,
    assert_right_log_probs,
    generate,
    serving,
)

pytestmark = pytest.mark.slow
CACHE_TYPES = {"fp8_e5m2": torch.float8_e5m2, "fp8_e4m3": torch.float8_e4m3fn}


class RoundingCache(DynamicCache):
    """A KV cache in FP8. As in SGLang, a prompt attends to its own keys before they are rounded."""

    def __init__(self, dtype):
        super().__init__()
        self.stored_dtype = dtype

    def update(self, keys, values, *args, **options):
        rounded = [heads.to(self.stored_dtype).float() for heads in (keys, values)]
        cached = super().update(*rounded, *args, **options)
        is_prompt = keys.shape[2] > 1
        return (keys, values) if is_prompt else cached


@torch.no_grad()
def log_probs_with_cache(reference, prompt, tokens, dtype):
    cache = RoundingCache(dtype)
    inputs = [prompt, *([token] for token in tokens[:-1])]
    logits = [reference(torch.tensor([ids]), past_key_values=cache).logits[0, -1] for ids in inputs]
    return (torch.stack(logits) / 3).log_softmax(-1)[range(len(tokens)), tokens]


def assert_follows_the_rounded_cache(client, reference, dtype):
    errors = []
    rounding_errors = []
    responses = generate(client, reference)
    for prompt, (tokens, log_probs, _) in zip(PROMPTS, responses, strict=True):
        expected = log_probs_with_cache(reference, prompt, tokens, dtype)
        unrounded = log_probs_with_cache(reference, prompt, tokens, torch.float32)
        errors.append((torch.tensor(log_probs) - expected).abs().max())
        rounding_errors.append((unrounded - expected).abs().max())
    # A value that lies near a tie may round the other way.
    assert max(errors) < max(rounding_errors) / 5
    assert not client.server.notes


@pytest.mark.parametrize(("version", "cache"), list(zip(HOOKED_RELEASES, CACHE_TYPES, strict=True)))
def test_our_kernels_write_and_read_an_fp8_cache(version, cache, tmp_path):
    log = tmp_path / "log"
    with serving(version, log, more_flags={"kv_cache_dtype": [cache]}) as (client, reference):
        assert_follows_the_rounded_cache(client, reference, CACHE_TYPES[cache])
    assert "stays off" not in log.read_text()
    assert "called rotate_and_store" in log.read_text()


@pytest.fixture(scope="module")
def fp8_model(tmp_path_factory):
    return fp8_models.fp8_copy(jobs.miniature("qwen3"), tmp_path_factory.mktemp("fp8") / "model")


@pytest.mark.parametrize("version", HOOKED_RELEASES)
def test_the_fused_step_reads_fp8_weights_beside_an_fp8_cache(version, fp8_model, tmp_path):
    log = tmp_path / "log"
    reference = fp8_models.dequantized_by_transformers(fp8_model)
    options = {"model": fp8_model, "more_flags": {"kv_cache_dtype": ["fp8_e4m3"]}}
    with serving(version, log, **options, **{FP8_VARIABLE: "1"}) as (client, _):
        assert_follows_the_rounded_cache(client, reference, torch.float8_e4m3fn)
    assert "stays off" not in log.read_text()
    calls_in_a_step = reference.config.num_hidden_layers
    assert log.read_text().count("called project_gated") > 5 * calls_in_a_step


def test_weights_in_another_layout_are_left_to_sglang(fp8_model, tmp_path):
    env = {FP8_VARIABLE: "1", "SHUFFLED_FP8": "1"}
    with serving(HOOKED_RELEASES[1], tmp_path / "log", model=fp8_model, **env) as (client, _):
        assert_right_log_probs(client, fp8_models.dequantized_by_transformers(fp8_model))
    assert "SGLang reads an FP8 weight in another layout" in client.server.notes[0]
