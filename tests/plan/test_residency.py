"""When a colocated job keeps both roles in GPU memory, and how --partial-rollout then pauses."""

import json
import math
import random

import pytest

from rocm_rl.models.shape import read_config
from rocm_rl.plan.build import make_plan
from rocm_rl.rocm.host import GIB, target_host
from tests import jobs
from tests.plan.test_launchers import launch

LONG = (
    "--colocate --rollout-batch-size 16 --n-samples-per-prompt 8 "
    "--rollout-max-prompt-len 128 --rollout-max-response-len 8192"
)
OFFLOADING = "--offload-train --offload-rollout"
KV_BYTES_PER_TOKEN = 28 * 2 * 8 * 128 * 2  # layers, key and value, heads, their width, bf16
OLDER_ROCM = {"rocm": "7.0"}  # ROCm 7.2 never offloads


@pytest.fixture(scope="module")
def qwen3_1_7b(tmp_path_factory):
    sizes = {
        "num_hidden_layers": 28,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_attention_heads": 16,
    }
    folder = tmp_path_factory.mktemp("model")
    (folder / "config.json").write_text(json.dumps(read_config(jobs.QWEN3) | sizes))
    return folder


@pytest.fixture
def run_of(qwen3_1_7b):
    def plan(flags="", target="h200"):
        return jobs.plan(f"--full {LONG} {flags}", target, qwen3_1_7b).runs[0]

    return plan


def offloads(run):
    return run.placement.offload_trainer, run.placement.offload_engines


def test_long_responses_stay_resident_with_the_same_micro_batch_and_a_margin(run_of):
    run = run_of()
    offloading = run_of(OFFLOADING)

    assert offloads(run) == (False, False)
    assert "--enable-memory-saver" not in run.engine.args
    assert run.settings.batching == offloading.settings.batching
    assert run.settings.layers.recompute_granularity is None
    assert run.memory.capacity - run.memory.peak > 6 * GIB


def test_the_pool_holds_a_rollout_whose_lengths_are_spread_up_to_the_limit(run_of):
    rng = random.Random(0)
    lengths = [rng.randint(1, 8192) for _ in range(128)]
    peak_tokens = max(sum(128 + step for other in lengths if other >= step) for step in lengths)
    for prompts in range(16, 64, 4):
        run = run_of(f"--rollout-batch-size {prompts}")
        holds_it = run.memory.engine["kv_pool"] > prompts / 16 * peak_tokens * KV_BYTES_PER_TOKEN
        assert holds_it or offloads(run) == (True, True)


@pytest.mark.parametrize(
    ("flags", "target", "expected"),
    [
        ("", "h100", (True, True)),
        ("--rollout-batch-size 64", "h200", (True, True)),
        ("--rollout-batch-size 64 --actor-num-gpus-per-node 4", "h200", (False, False)),
        ("--sglang-max-running-requests 128", "h200", (True, True)),  # all at their full length
        ("--offload-train", "h200", (True, True)),
        ("--no-offload-train", "h200", (False, True)),
        ("--no-offload-rollout", "h200", (True, False)),
        ("--offload-train-target disk --offload-train-disk-dir /x", "h200", (True, True)),
        ("--sglang-mem-fraction-static 0.4", "h200", (False, False)),
        ("--sglang-mem-fraction-static 0.49", "h200", (True, True)),  # it leaves no margin
    ],
)
def test_a_job_offloads_if_it_needs_the_room_or_its_user_says_so(run_of, flags, target, expected):
    assert offloads(run_of(flags, target)) == expected


@pytest.mark.parametrize("target", ["h200", "mi300x", "mi355x"])
@pytest.mark.parametrize("model", [jobs.QWEN3, jobs.QWEN35, jobs.QWEN3_MOE])
@pytest.mark.parametrize("gpus", [2, 8])
def test_a_resident_job_fits_and_can_restart_an_engine(target, model, gpus):
    flags = f"--full --colocate --actor-num-gpus-per-node {gpus} --rollout-max-response-len 512"
    stack = OLDER_ROCM if target.startswith("mi") else None
    run = jobs.plan(flags, target, model, stack).runs[0]
    offloading = jobs.plan(f"{flags} {OFFLOADING}", target, model, stack).runs[0]

    memory = run.memory
    assert memory.fits == offloading.memory.fits
    if offloads(run) == (False, False):
        free = memory.capacity - sum(memory.trainer.values())
        assert memory.peak <= math.ceil(0.95 * memory.capacity)
        assert memory.mem_fraction_static * free > memory.engine["weights"]


def test_a_resident_job_gets_no_workaround_for_offloading():
    def faults(flags):
        layout = "--colocate --actor-num-gpus-per-node 2 --rollout-num-gpus-per-engine 2"
        plan = jobs.plan(f"{layout} {flags}", "mi300x", stack=OLDER_ROCM)
        has_flag = "--disable-custom-all-reduce" in plan.runs[0].engine.args
        return has_flag, "aiter-allreduce-offload-deadlock" in [fault.id for fault in plan.faults]

    assert faults(OFFLOADING) == (True, True)
    assert faults("") == (False, False)


def test_suites_and_launchers_keep_their_offloading():
    host = target_host("mi355x:8", OLDER_ROCM)
    words = f"--hf-checkpoint {jobs.QWEN3} {jobs.JOB} --colocate".split()
    assert offloads(make_plan(words, host, env={}).runs[0]) == (False, False)
    assert offloads(make_plan([], host, recipe=words, env={}).runs[0]) == (True, True)

    flags = ["--dry-run", "--json", "--target", "mi355x:8", "--stack", "rocm=7.0"]
    [run] = json.loads(launch("qwen3-30b-a3b", *flags).stdout)["runs"]
    assert run["placement"]["offload_engines"]


@pytest.mark.parametrize(
    ("flags", "pause", "groups"),
    [
        ("", "in_place", 48),
        ("--no-colocate", "in_place", 48),
        ("--rollout-max-response-len 1024", "in_place", 32),
        ("--max-staleness 2", "in_place", 32),
        ("--sglang-server-concurrency 256", "in_place", 32),
        (
            "--no-offload-rollout --no-offload-train --sglang-mem-fraction-static 0.2",
            "in_place",
            32,
        ),
        ("--over-sampling-batch-size 20", "in_place", 20),
        ("--pause-generation-mode abort", "abort", 32),
        (OFFLOADING, "abort", 32),
        ("--lora-rank 8", "abort", 32),
        ("--mask-offpolicy-in-partial-rollout", "abort", 32),
        ("--balance-engines", "abort", 32),
        ("--sglang-watchdog-timeout 600", "abort", 32),  # it would end a frozen engine
        ("--engine transformers", "abort", 32),
    ],
)
def test_partial_rollouts_keep_their_kv_cache_where_they_can(run_of, flags, pause, groups):
    settings = run_of(f"--partial-rollout {flags}").settings
    assert settings.loop.pause_generation_mode == pause
    assert settings.started_prompts == groups
    assert settings.loop.staleness <= 4
    assert settings.algorithm.use_tis
