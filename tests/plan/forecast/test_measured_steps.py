"""NVIDIA's constants, against the `long` and `short` benchmarks as measured on one H200."""

import json
from dataclasses import replace

import pytest

from rocm_rl.config import flags
from rocm_rl.models.shape import read_config
from rocm_rl.plan.forecast.decode import step_times
from rocm_rl.plan.forecast.hardware import Hardware
from rocm_rl.plan.forecast.lengths import Lengths
from rocm_rl.plan.forecast.step import forecast_step
from rocm_rl.plan.layout import Layout, evaluate
from rocm_rl.plan.tuning import tuned_flags
from rocm_rl.rocm.host import target_host
from tests import jobs

HOST = target_host("h200:1")
H200 = Hardware.of_host(HOST)
PROMPT = 128
LONG_LENGTHS = json.loads((jobs.ROOT / "benchmarks" / "long_lengths.json").read_text())
# Of Qwen3-1.7B: the running requests, their tokens in the KV cache, and the milliseconds.
DECODE_STEPS = [
    (1, 7258, 1.73),
    (2, 12258, 1.88),
    (6, 33104, 2.47),
    (12, 46947, 2.85),
    (24, 61349, 3.60),
    (47, 80950, 4.14),
    (92, 55771, 3.55),
]


def benchmark_job(hidden, responses, more_flags=""):
    """Return a benchmark's job. Qwen3-0.6B has a hidden size of 1,024, and Qwen3-1.7B of 2,048."""
    sizes = {
        "hidden_size": hidden,
        "intermediate_size": 3 * hidden,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
    }
    words = f"""
        --hf-checkpoint Qwen3 {jobs.JOB} --colocate --engine sglang
        --rollout-batch-size 16 --n-samples-per-prompt 8
        --rollout-max-prompt-len {PROMPT} --rollout-max-response-len {max(responses)} {more_flags}
    """.split()
    layout = Layout(flags.parse(words), read_config(jobs.QWEN3) | sizes, HOST)
    job = evaluate(layout.with_flags(tuned_flags(layout))).forecast_job
    return replace(job, lengths=Lengths(responses, PROMPT))


@pytest.mark.parametrize(("requests", "cached_tokens", "milliseconds"), DECODE_STEPS)
def test_a_decode_step_takes_as_long_as_measured(requests, cached_tokens, milliseconds):
    times = step_times(benchmark_job(2048, LONG_LENGTHS), H200)
    seconds = times.step(requests, cached_tokens, longest=cached_tokens / requests)
    assert 1000 * seconds == pytest.approx(milliseconds, rel=0.06)


@pytest.mark.parametrize(
    ("hidden", "responses", "rollout", "training"),
    [(2048, LONG_LENGTHS, 23.3, 5.0), (1024, [256], 0.83, 0.39)],
    ids=["long", "short"],
)
def test_a_benchmarks_phases_take_as_long_as_measured(hidden, responses, rollout, training):
    parts = forecast_step(benchmark_job(hidden, responses), H200).parts
    assert parts["rollout"] == pytest.approx(rollout, rel=0.1)
    assert parts["training"] == pytest.approx(training, rel=0.1)


@pytest.mark.parametrize(
    ("more_flags", "seconds"),
    [
        ("--sglang-quantization fp8 --sglang-kv-cache-dtype fp8_e4m3", 22.5),
        ("--train-backend fsdp", 28.6),
    ],
    ids=["fp8", "fsdp"],
)
def test_the_long_benchmarks_other_sides_take_as_long_as_measured(more_flags, seconds):
    step = forecast_step(benchmark_job(2048, LONG_LENGTHS, more_flags), H200)
    assert step.seconds == pytest.approx(seconds, rel=0.1)


@pytest.mark.parametrize(("prompt", "prefills"), [(128, 8), (2048, 4), (16384, 1)])
def test_a_groups_requests_share_a_prompt_only_after_its_prefill_pass(prompt, prefills):
    job = replace(benchmark_job(1024, [1]), lengths=Lengths([1], prompt))
    times = step_times(job, H200)
    expected = times.prefill_pass + 16 * prefills * prompt * times.per_prefilled_token
    decode_step = times.step(128, 128 * prompt, prompt)
    rollout = forecast_step(job, H200).parts["rollout"]
    assert rollout == pytest.approx(expected + decode_step, rel=0.05)
