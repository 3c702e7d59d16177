import re

import pytest

from rocm_rl.config.errors import RunError, UsageError
from tests import jobs

TP = "--tensor-model-parallel-size"


@pytest.mark.parametrize(
    "flags",
    [
        "--rollout-batch-size 1 --n-samples-per-prompt 2 --global-batch-size 4",
        "--global-batch-size 5",
        "--actor-num-gpus-per-node 3",
        "--actor-num-gpus-per-node 2 --micro-batch-size 4 --global-batch-size 4",
    ],
)
def test_impossible_batches_are_refused_with_values_that_work(flags):
    with pytest.raises(UsageError, match="These would work") as refusal:
        jobs.plan(flags)
    offers = re.findall(
        r"(--[a-z-]+) ([\d, ]*\d)", str(refusal.value).partition("These would work")[2]
    )
    assert offers
    for flag, values in offers:
        for value in values.split(", "):
            jobs.plan(f"{flags} {flag} {value}")


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        (jobs.QWEN3, f"{TP} 2 --actor-num-gpus-per-node 3", "multiple of 2 trainer GPUs"),
        (jobs.QWEN3, "--async --colocate", "cannot take turns"),
        (jobs.QWEN3, "--update-weights-interval 2", "needs --async"),
        (
            jobs.QWEN3,
            "--fully-async --max-staleness 1 --update-weights-interval 3",
            "--max-staleness 2 or more",
        ),
        (jobs.QWEN3, "--num-iters-per-train-update 8", "These would work: 1, 2, 4"),
        (jobs.QWEN3, "--enable-mtp-training", "MTP layer"),
        (
            jobs.QWEN3,
            "--transformer-impl transformer_engine",
            "Transformer Engine, which is not installed",
        ),
        (jobs.QWEN3, """--resource '{"critic": [1, 1]}'""", "The roles are"),
        (
            jobs.QWEN3,
            """--resource '{"actor": [1, 2]}' --actor-num-gpus-per-node 4""",
            "Change one",
        ),
        (jobs.QWEN3, "--rollout-num-gpus 3 --rollout-num-gpus-per-engine 2", "cannot form engines"),
        (jobs.QWEN3, "--sglang-dp-size 2", "one copy of the model"),
        (
            jobs.QWEN3,
            "--recompute-granularity full --recompute-num-layers 5",
            "These do: 1, 2, 3, 4, 6",
        ),
        (jobs.QWEN3, "--rotary-interleaved", "has no such feature"),
        (jobs.QWEN3, "--normalization LayerNorm", "has RMSNorm"),
        (jobs.QWEN3, "--lora-alpha 32", "give --lora-rank too"),
        (
            jobs.QWEN3,
            "--lora-rank 8 --target-modules q_proj,lm_head",
            "lm_head names nothing .* q_proj, k_proj",
        ),
        (
            jobs.QWEN3,
            "--lora-rank 8 --target-modules layers.0.*_proj --pipeline-model-parallel-size 2",
            "no adapter",
        ),
        (jobs.MIMO, "--lora-rank 8 --enable-mtp-training", "LoRA freezes the MTP layer"),
        (jobs.QWEN3, "--use-opd", "Name one teacher"),
        (jobs.QWEN3, f"--use-opd --opd-teacher-load {jobs.MIMO}", "has 151680 tokens"),
        (jobs.QWEN3, "--loss-type sft_loss --use-tis", "Drop --use-tis"),
        (jobs.QWEN3, "--advantage-estimator reinforce_plus_plus", "Add --normalize-advantages"),
        (jobs.QWEN3, "--use-rollout-logprobs --use-tis", "Give one"),
        (
            jobs.QWEN3,
            "--skip-actor-forward-only --num-steps-per-rollout 2",
            "needs one step a rollout",
        ),
        (jobs.QWEN3, "--num-steps-per-rollout 2 --global-batch-size 16", "does not cut a rollout"),
        (jobs.QWEN3, "--offload-train-target disk", "need --offload-train-disk-dir"),
        (jobs.GLM47, f"{TP} 2", "wrong gradients under TP without --sequence-parallel"),
        (jobs.GLM47, "--pipeline-model-parallel-size 2", "can be 22, 23, 24"),
        (jobs.GLM47, "--expert-model-parallel-size 3", "does not divide 64 experts"),
    ],
)
def test_what_cannot_be_right_is_refused(model, flags, message):
    with pytest.raises(UsageError, match=message):
        jobs.plan(flags, model=model)


def test_a_refusal_lists_all_that_is_wrong():
    with pytest.raises(UsageError) as refusal:
        jobs.plan(
            "--finetune --lr fast --lor-rank 8 --hidden-size 64 "
            "--async --colocate --fp8-format e4m3"
        )
    heading, *lines = str(refusal.value).split("\n  - ")
    assert heading == "This job cannot run, for 6 reasons:"
    for text in (
        "resumes the whole state",
        "--lr 'fast'",
        "nearest is --lora-rank",
        "has 2560",
        "cannot take turns",
        "FP8 training",
    ):
        assert sum(text in line for line in lines) == 1


def test_too_few_gpus_is_a_failure_and_never_a_rehearsal():
    plan = jobs.plan(f"--scale auto {TP} 4", "mi300x:4")
    assert plan.scale == "full"
    assert "needs 5, and 4 are free" in plan.blocking[0].cause
    for target in ("cpu", "h100"):
        with pytest.raises(RunError, match="GPU"):
            jobs.plan("--scale auto --require-gpu", target)


@pytest.mark.parametrize("split", ["tensor-model", "pipeline-model", "context"])
def test_a_split_over_more_gpus_than_the_trainer_has_is_refused(split):
    with pytest.raises(UsageError, match="takes a multiple of 4 trainer GPUs, not 2"):
        jobs.plan(f"--actor-num-gpus-per-node 2 --{split}-parallel-size 4", "mi300x")


def test_a_blocked_split_is_still_planned_as_a_rehearsal():
    assert jobs.plan(
        "--rehearse --actor-num-gpus-per-node 1 --tensor-model-parallel-size 3", "mi300x"
    ).blocking
