"""AMD's constants are fitted to one published run on eight MI300X, and tested on others."""

from dataclasses import replace

import pytest

from rocm_rl.config import flags
from rocm_rl.models.shape import read_config
from rocm_rl.plan.forecast.hardware import Hardware
from rocm_rl.plan.layout import Layout, evaluate
from rocm_rl.rocm.host import target_host
from rocm_rl.rocm.speeds import AMD
from tests import jobs
from tests.plan.forecast import scripts

fitting = scripts.load("fit_forecast")

HOST = target_host("mi300x:8")
FITTED = ("layer_latency", "collective_stall")
# Neither source gives its prompts' length. Both use DAPO-Math, whose prompts are short.
BOTH = f"""
    {jobs.JOB} --colocate --actor-num-gpus-per-node 8 --n-samples-per-prompt 8
    --tensor-model-parallel-size 4 --sequence-parallel --use-dynamic-batch-size
    --forecast-prompt-len 150
"""


def observed(name, config, job_flags, measured, host=HOST):
    words = f"--hf-checkpoint {name} {BOTH} {job_flags}".split()
    job = evaluate(Layout(flags.parse(words), config, host)).forecast_job
    return fitting.Observation(name, job, Hardware.of_host(host), measured)


def dense_run():
    """RL-Align/RL-Kernel #400, the native run."""
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "tie_word_embeddings": False}
    job_flags = """
        --rollout-batch-size 1 --rollout-max-response-len 7168 --forecast-response-len 6820
        --context-parallel-size 2 --max-tokens-per-gpu 4096 --rollout-num-gpus-per-engine 4
        --use-kl-loss
    """
    measured = {"rollout": 73.8, "training": 4.9, "reference": 1.6}
    return observed("Qwen3-8B", read_config(jobs.QWEN3) | sizes, job_flags, measured)


def moe_run():
    """The blog post of LMSYS on Miles and ROCm, 2026-03-17. Its mean length is derived."""
    job_flags = """
        --rollout-batch-size 32 --rollout-max-response-len 8192 --forecast-response-len 5750
        --expert-model-parallel-size 8 --expert-tensor-parallel-size 1 --max-tokens-per-gpu 20480
        --recompute-granularity full --optimizer-cpu-offload --score-first
        --rollout-num-gpus-per-engine 8 --sglang-mem-fraction-static 0.7
    """
    measured = {"rollout": 152.8, "training": 95.3, "log_probs": 31.5}
    return observed("Qwen3-30B-A3B", read_config(jobs.QWEN3_MOE), job_flags, measured)


@pytest.fixture(scope="module")
def fitted():
    """The fit sees only the dense run. It starts far from the constants that we ship."""
    run = dense_run()
    start = replace(AMD, layer_latency=120e-6, collective_stall=0.4e-3)
    return fitting.fit([replace(run, hardware=replace(run.hardware, efficiency=start))], FITTED)


@pytest.mark.parametrize("constant", FITTED)
def test_the_constants_are_those_of_the_fit(fitted, constant):
    assert getattr(AMD, constant) == pytest.approx(getattr(fitted, constant), rel=0.03)


@pytest.mark.parametrize("phase", ["rollout", "training", "reference"])
def test_the_fitted_run_is_reproduced(phase):
    run = dense_run()
    assert run.forecast(AMD)[phase] == pytest.approx(run.measured[phase], rel=0.05)


@pytest.mark.parametrize(
    ("phase", "error"), [("rollout", -0.05), ("training", -0.34), ("log_probs", -0.49)]
)
def test_the_other_run_is_missed_by_what_the_docs_say(fitted, phase, error):
    """Update docs/forecast.md if these move. Tuning on this run would leave no test."""
    run = moe_run()
    assert run.forecast(fitted)[phase] / run.measured[phase] - 1 == pytest.approx(error, abs=0.02)


@pytest.mark.parametrize("response", [200, 1000])
def test_the_trainer_alone_is_faster_than_a_whole_published_step(response):
    """AMD's blog post on verl has 3,830 tokens a second on each MI355X, but gives no lengths."""
    sizes = {
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "tie_word_embeddings": False,
    }
    job_flags = f"""
        --rollout-batch-size 1024 --n-samples-per-prompt 5 --rollout-max-response-len 1024
        --forecast-response-len {response} --tensor-model-parallel-size 1 --no-sequence-parallel
        --max-tokens-per-gpu 16384 --no-share-prompts --recompute-granularity full
        --score-first --use-kl-loss --rollout-num-gpus-per-engine 2
    """
    config = read_config(jobs.QWEN3) | sizes
    run = observed("Qwen2-7B", config, job_flags, {}, target_host("mi355x:8"))
    seconds = run.forecast(AMD)
    tokens_per_gpu = 1024 * 5 * (150 + response) / 8
    assert tokens_per_gpu / (seconds["step"] - seconds["rollout"]) > 3830
