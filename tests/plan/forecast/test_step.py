"""What each choice of a layout does to the step. Closed forms check the large terms."""

import math
import random
from dataclasses import replace

import pytest

from rocm_rl.config import flags
from rocm_rl.config.errors import UsageError
from rocm_rl.models.parameters import training_flops
from rocm_rl.models.shape import read_config
from rocm_rl.plan.draft_lengths import TABLE
from rocm_rl.plan.forecast.decode import step_times
from rocm_rl.plan.forecast.hardware import Hardware
from rocm_rl.plan.forecast.training import TrainerTimes
from rocm_rl.plan.layout import Layout, evaluate
from rocm_rl.rocm.host import target_host
from tests import jobs

HOST = target_host("h200:8")
JOB = f"""
    {jobs.JOB} --rollout-batch-size 32 --n-samples-per-prompt 8 --rollout-max-response-len 4096
    --actor-num-gpus-per-node 4 --rollout-num-gpus 4 --use-dynamic-batch-size
    --engine sglang --max-tokens-per-gpu 32768
"""
TWO_NODES = "--ray-address auto --actor-num-nodes 2 --actor-num-gpus-per-node 2"
EXPERTS = "--expert-model-parallel-size 4"


def evaluated(more="", model=jobs.QWEN3):
    words = f"--hf-checkpoint {model} {JOB} {more}".split()
    return evaluate(Layout(flags.parse(words), read_config(model), HOST))


def forecast(more="", model=jobs.QWEN3):
    return evaluated(more, model).forecast


def trainer_on_free_links(more):
    """Return the job and its trainer's times, with equal lengths and collectives at no cost."""
    job = evaluated(f"--forecast-response-len 4096 --no-share-prompts {more}").forecast_job
    hardware = Hardware.of_host(HOST)
    efficiency = replace(hardware.efficiency, link_bandwidth=1e9, collective_latency=0)
    return job, TrainerTimes(job, replace(hardware, efficiency=efficiency))


@pytest.mark.parametrize(
    "layout", ["", "--tensor-model-parallel-size 2", "--context-parallel-size 4"]
)
def test_training_is_its_flops_over_the_rate(layout):
    job, trainer = trainer_on_free_links(layout)
    flops = training_flops(job.shape, [(512 + 4096, 4096)] * 256)
    rate = 4 * 989.4e12 * Hardware.of_host(HOST).efficiency.trainer_flops
    assert trainer.forward_backward() == pytest.approx(flops / rate, rel=1e-3)
    assert trainer.forward() == pytest.approx(flops / 3 / rate, rel=1e-3)


@pytest.mark.parametrize(("tp", "kib"), [(1, 144), (4, 36)])
def test_a_decode_step_reads_each_tokens_kv_cache(tp, kib):
    """Qwen3-4B keeps keys and values of 8 heads x 128 in 36 layers, which is 144 KiB a token."""
    hardware = Hardware.of_host(HOST)
    times = step_times(evaluated(f"--rollout-num-gpus-per-engine {tp}").forecast_job, hardware)
    rate = 4.8e12 * hardware.efficiency.kv_bandwidth
    assert times.per_cached_token == pytest.approx(kib * 1024 / rate)


@pytest.mark.parametrize(("requests", "parameters"), [(1, 3.04e9), (128, 30.2e9)])
def test_a_decode_step_reads_the_experts_that_it_touches(requests, parameters):
    """Qwen3-30B-A3B has 30.5B parameters and 3.35B active ones. Its embedding's are not read."""
    hardware = Hardware.of_host(HOST)
    times = step_times(evaluated(model=jobs.QWEN3_MOE).forecast_job, hardware)
    assert times.weights(requests) == pytest.approx(2 * parameters / hardware.memory_rate, rel=0.01)


def test_a_pipeline_waits_for_its_bubble():
    _, trainer = trainer_on_free_links("--pipeline-model-parallel-size 4")
    with_bubble = trainer._pipeline(layer=1, head=0)
    assert with_bubble == pytest.approx(36 / 4 * (trainer.micro_batches + 4 - 1))


@pytest.mark.parametrize(
    ("phase", "faster", "slower"),
    [
        ("training", "", "--recompute-granularity full"),
        ("training", "", "--tensor-model-parallel-size 4"),
        ("training", "", "--pipeline-model-parallel-size 4"),
        ("training", "", "--optimizer-cpu-offload"),
        ("training", "", "--max-tokens-per-gpu 1024 --context-parallel-size 4"),
        ("training", "--balance-data", ""),
        ("training", "--lora-rank 32", ""),
        (
            "training",
            "--tensor-model-parallel-size 4",
            f"--tensor-model-parallel-size 4 {TWO_NODES}",
        ),
        ("rollout", "", "--lora-rank 32"),
        ("rollout", "", "--rollout-num-gpus 2"),
        ("rollout", "", "--sglang-max-total-tokens 20000"),
        ("rollout", "", "--sglang-max-running-requests 8"),
        ("rollout", "--sglang-kv-cache-dtype fp8_e4m3", ""),
        ("rollout", "--sglang-speculative-algorithm EAGLE", ""),
        ("rollout", "--forecast-response-len 500", ""),
        ("rollout", "--forecast-response-len 500 --partial-rollout", "--forecast-response-len 500"),
        ("rollout", "--fully-async --pause-generation-mode in_place", "--fully-async"),
        ("weight_update", "--colocate", ""),
        ("weight_update", "", TWO_NODES),
        ("weight_update", "--async --update-weights-interval 2", "--async"),
        ("offload", "--colocate --no-offload-train", "--colocate"),
    ],
)
def test_a_choice_costs_time_in_its_phase(phase, faster, slower):
    assert 1.02 * forecast(faster).parts[phase] < forecast(slower).parts[phase]


def test_experts_across_nodes_are_slower_than_within_one():
    within = forecast(EXPERTS, jobs.QWEN3_MOE).parts["training"]
    across = forecast(f"{EXPERTS} {TWO_NODES}", jobs.QWEN3_MOE).parts["training"]
    assert across > 1.2 * within


def test_many_experts_on_a_rank_cost_more_the_smaller_the_micro_batch():
    def seconds(ep, tokens):
        more = f"--expert-model-parallel-size {ep} --max-tokens-per-gpu {tokens}"
        job = evaluated(f"--forecast-response-len 500 {more}", jobs.QWEN3_MOE).forecast_job
        hardware = Hardware.of_host(HOST)
        only_gpu_work = replace(
            hardware.efficiency, link_bandwidth=1e9, collective_latency=0, layer_launch=0
        )
        return TrainerTimes(job, replace(hardware, efficiency=only_gpu_work)).forward_backward()

    assert seconds(ep=1, tokens=2048) > 1.3 * seconds(ep=4, tokens=2048)
    assert seconds(ep=1, tokens=32768) < seconds(ep=4, tokens=32768)


@pytest.mark.parametrize(("requests", "length"), [(1, 3), (31, 3), (32, 1), (200, 1)])
def test_an_adaptive_draft_costs_what_its_length_at_that_batch_size_does(requests, length):
    def step(more):
        job = evaluated(f"--sglang-speculative-algorithm EAGLE {more}", jobs.MIMO).forecast_job
        return step_times(job, Hardware.of_host(HOST)).decode_step([2000] * requests)

    adaptive = f"--sglang-speculative-adaptive --sglang-speculative-adaptive-config {TABLE}"
    fixed = f"--sglang-speculative-num-steps {length}"
    assert step(adaptive) == step(f"{fixed} --sglang-speculative-num-draft-tokens {length + 1}")


def test_a_wide_engine_shortens_the_tail():
    tail = "--rollout-batch-size 1"
    wide = forecast(f"{tail} --rollout-num-gpus-per-engine 4", jobs.MIMO)
    assert wide.parts["rollout"] < forecast(tail, jobs.MIMO).parts["rollout"]


@pytest.mark.parametrize(
    ("more", "phases"),
    [
        ("", "rollout training weight_update"),
        ("--use-kl-loss", "rollout reference training weight_update"),
        ("--num-steps-per-rollout 2", "rollout log_probs training weight_update"),
        ("--colocate", "rollout training weight_update offload"),
        ("--loss-type sft_loss", "training"),
        ("--debug-rollout-only", "rollout"),
    ],
)
def test_a_synchronous_step_is_the_sum_of_its_phases(more, phases):
    step = forecast(more)
    assert list(step.parts) == phases.split()
    assert step.seconds == pytest.approx(sum(step.parts.values()))


@pytest.mark.parametrize("loop", ["--async", "--fully-async"])
def test_an_asynchronous_step_is_its_slower_side(loop):
    step = forecast(loop)
    slower = max(step.parts["rollout"], step.parts["training"])
    assert step.seconds == pytest.approx(slower + step.parts["weight_update"])


def test_training_during_the_rollout_hides_in_its_tail():
    skewed = forecast("--forecast-response-len 1000 --train-during-rollout")
    assert max(skewed.parts.values()) < skewed.seconds < 0.9 * sum(skewed.parts.values())
    without_tail = forecast("--forecast-response-len 4096 --train-during-rollout")
    assert without_tail.seconds == pytest.approx(sum(without_tail.parts.values()))


def test_every_layout_that_can_be_placed_has_a_finite_forecast():
    """The search asks for layouts that break the rules, or do not fit, too."""
    sizes = [1, 2, 3, 4, 8]
    choices = {
        "--tensor-model-parallel-size": sizes,
        "--pipeline-model-parallel-size": [*sizes, 64],
        "--context-parallel-size": sizes,
        "--expert-model-parallel-size": sizes,
        "--actor-num-gpus-per-node": sizes,
        "--rollout-num-gpus-per-engine": [1, 2, 4],
        "--rollout-batch-size": [1, 3, 512],
        "--n-samples-per-prompt": [1, 16],
        "--rollout-max-response-len": [1, 2, 100_000],
        "--rollout-max-context-len": [1, 600, 32768],
        "--forecast-prompt-len": [1, 10**6],
        "--forecast-response-len": [1, 10**6],
        "--sglang-max-total-tokens": [1, 10**6],
        "--sglang-mem-fraction-static": [0.01],
        "--loss-type": ["sft_loss"],
        "--lora-rank": [8],
        "--colocate": [""],
        "--partial-rollout": [""],
        "--train-during-rollout": [""],
        "--no-use-dynamic-batch-size": [""],
    }
    rng = random.Random(0)
    checked = 0
    for _ in range(300):
        chosen = rng.sample(list(choices), k=6)
        more = " ".join(f"{flag} {rng.choice(choices[flag])}" for flag in chosen)
        try:
            evaluation = evaluated(more, rng.choice(list(jobs.MODELS.values())))
        except UsageError:
            continue
        assert 0 < evaluation.forecast.seconds < math.inf, more
        assert min(evaluation.forecast.parts.values()) >= 0, more
        checked += 1
    assert checked > 200


def test_virtual_stages_divide_the_bubble():
    def seconds(more):
        _, times = trainer_on_free_links(f"--pipeline-model-parallel-size 4 {more}")
        times.micro_batches = 8
        return times._pipeline(layer=1, head=0)

    # Each of 8 micro-batches takes 9 seconds on a stage, and the bubble is that of 3 more.
    assert seconds("") == pytest.approx(72 + 27)
    assert seconds("--num-virtual-stages-per-pipeline-rank 3") == pytest.approx(72 + 27 / 3)
