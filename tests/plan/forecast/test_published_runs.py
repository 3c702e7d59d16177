"""AMD's constants are fitted to one published run on eight MI300X, and tested on another."""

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
FITTED = ("layer_latency", "trainer_flops")
# Neither source gives its prompts' length. Both use DAPO-Math, whose prompts are short.
BOTH = f"""
    {jobs.JOB} --colocate --actor-num-gpus-per-node 8 --n-samples-per-prompt 8
    --tensor-model-parallel-size 4 --sequence-parallel --use-dynamic-batch-size
    --forecast-prompt-len 150
"""


def observed(name, config, job_flags, measured):
    words = f"--hf-checkpoint {name} {BOTH} {job_flags}".split()
    job = evaluate(Layout(flags.parse(words), config, HOST)).forecast_job
    return fitting.Observation(name, job, Hardware.of_host(HOST), measured)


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
    start = replace(AMD, layer_latency=120e-6, trainer_flops=0.1)
    return fitting.fit([replace(run, hardware=replace(run.hardware, efficiency=start))], FITTED)


@pytest.mark.parametrize("constant", FITTED)
def test_the_constants_are_those_of_the_fit(fitted, constant):
    assert getattr(AMD, constant) == pytest.approx(getattr(fitted, constant), rel=0.03)


@pytest.mark.parametrize("phase", ["rollout", "training", "reference"])
def test_the_fitted_run_is_reproduced(phase):
    run = dense_run()
    assert run.forecast(AMD)[phase] == pytest.approx(run.measured[phase], rel=0.05)


@pytest.mark.parametrize("phase", ["rollout", "log_probs"])
def test_the_other_run_is_forecast_within_35_percent(fitted, phase):
    run = moe_run()
    assert run.forecast(fitted)[phase] == pytest.approx(run.measured[phase], rel=0.35)


def test_the_other_runs_training_is_overestimated_as_the_docs_say(fitted):
    """It misses the 35%. docs/forecast.md says why. Tuning on this run would leave no test."""
    run = moe_run()
    assert run.forecast(fitted)["training"] / run.measured["training"] == pytest.approx(
        1.4, abs=0.03
    )
