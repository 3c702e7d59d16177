"""What the plan chooses for speed."""

import pytest

from rocm_rl.rocm.host import GIB
from tests import jobs

JOB = "--rollout-batch-size 32 --n-samples-per-prompt 8 --actor-num-gpus-per-node 4"
SHORT, LONG = f"{JOB} --rollout-max-response-len 512", f"{JOB} --rollout-max-response-len 30000"


def chosen(flags, target="mi300x", model=jobs.QWEN3):
    settings = jobs.plan(flags, target, model).runs[0].settings
    tokens = (
        settings.batching.max_tokens_per_gpu if settings.batching.use_dynamic_batch_size else None
    )
    return tokens, settings.layers.recompute_granularity


def test_short_samples_share_a_micro_batch_and_long_ones_are_recomputed():
    tokens, recomputed = chosen(SHORT)
    assert tokens >= 8 * 1024
    assert recomputed is None
    assert chosen(LONG) == (30512, "full")
    assert chosen(f"{LONG} --context-parallel-size 2") == (15256, "full")


@pytest.mark.parametrize("model", [jobs.MIMO, jobs.GLM4])
def test_the_trainer_does_not_starve_an_engine_that_shares_its_memory(model):
    flags = "--colocate --actor-num-gpus-per-node 2 --use-kl-loss"
    flags += " --rollout-batch-size 128 --rollout-max-response-len 2048"
    tuned, careful = (
        jobs.plan(f"{flags} {more}", "mi300x", model).runs[0].memory
        for more in ("", "--micro-batch-size 1 --recompute-granularity full")
    )
    assert tuned.requests_that_fit >= 0.8 * careful.requests_that_fit > 0


def test_gpus_that_a_job_leaves_idle_by_default_are_named():
    assert "The job takes 1 of the 8 free GPUs" in " ".join(jobs.plan("--colocate", "mi300x").notes)
    assert "free GPUs" not in " ".join(
        jobs.plan("--colocate --actor-num-gpus-per-node 1", "mi300x").notes
    )


def test_a_pipeline_gets_enough_micro_batches():
    tokens, _ = chosen(f"{SHORT} --global-batch-size 32 --pipeline-model-parallel-size 4")
    assert 32 * 1024 / tokens >= 16


@pytest.mark.parametrize("target", ["h100", "h200", "mi300x", "mi355x"])
@pytest.mark.parametrize("model", [jobs.QWEN3, jobs.MIMO, jobs.QWEN35, jobs.QWEN3_MOE])
@pytest.mark.parametrize("flags", [SHORT, LONG, f"{SHORT} --colocate"])
def test_its_choice_never_blocks_a_job_that_one_sample_at_a_time_would_fit(target, model, flags):
    careful = jobs.plan(f"{flags} --micro-batch-size 1 --recompute-granularity full", target, model)
    assert jobs.plan(flags, target, model).runs[0].memory.fits == careful.runs[0].memory.fits


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--micro-batch-size 2", (None, None)),
        ("--no-use-dynamic-batch-size", (None, None)),
        ("--max-tokens-per-gpu 999 --recompute-granularity full", (999, "full")),
        ("--max-tokens-per-gpu 9999999", (None, None)),  # it would not fit
        ("--use-dynamic-batch-size --max-tokens-per-gpu 999", (999, None)),
        ("--use-dynamic-batch-size", (30512, "full")),
        ("--recompute-num-layers 5", (30512, None)),
        ("--recompute-granularity selective", (30512, "selective")),
    ],
)
def test_a_users_flag_wins(flags, expected):
    assert chosen(f"{LONG} {flags}") == expected


def test_the_weight_update_buffer_grows_only_into_spare_memory():
    def buffer(flags):
        return (
            jobs.plan(f"{SHORT} {flags}", "mi300x")
            .runs[0]
            .settings.resources.update_weight_buffer_size
        )

    assert buffer("") == 2 * GIB - 16 * 2**20
    assert buffer("--sglang-mem-fraction-static 0.96") == 0.5 * GIB
    assert buffer("--update-weight-buffer-size 1000") == 1000


def test_the_plan_says_what_it_chose_and_those_flags_give_the_same_job():
    plan = jobs.plan(LONG, "mi300x")
    [note] = [note for note in plan.notes if note.startswith("The plan chose ")]
    named = jobs.plan(
        f"{LONG} {note.removeprefix('The plan chose ').removesuffix('. A flag of your own wins.')}",
        "mi300x",
    )
    assert named.runs[0].memory == plan.runs[0].memory
    assert named.runs[0].engine == plan.runs[0].engine
    assert named.runs[0].settings.batching == plan.runs[0].settings.batching
    assert not [note for note in named.notes if note.startswith("The plan chose ")]


def test_a_cpu_takes_one_sample_at_a_time_unless_asked():
    assert chosen(SHORT, "cpu") == (None, None)
    assert chosen(f"{SHORT} --use-dynamic-batch-size", "cpu") == (1024, None)
