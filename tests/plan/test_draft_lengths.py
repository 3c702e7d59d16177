"""When the plan lets an MTP draft's length adapt, and what that takes of the GPU."""

import json
from pathlib import Path

import pytest

from rocm_rl.rocm.host import GIB
from tests import jobs

MTP = "--sglang-speculative-algorithm EAGLE"
FIXED = (
    f"{MTP} --sglang-speculative-num-steps 3 --sglang-speculative-eagle-topk 1 "
    "--sglang-speculative-num-draft-tokens 4"
)


def planned(flags, model=jobs.MIMO, sglang="0.5.17"):
    job = f"--rollout-batch-size 64 {flags}"
    return jobs.plan(job, "mi300x", model, stack={"sglang": sglang}).runs[0]


@pytest.mark.parametrize("sglang", ["0.5.17", "1.0.1"])
@pytest.mark.parametrize("model", [jobs.MIMO, jobs.GLM47])
def test_an_open_length_adapts_and_starts_at_its_longest(model, sglang):
    args = planned(MTP, model, sglang).engine.args
    assert "--speculative-adaptive" in args
    table = json.loads(Path(args[args.index("--speculative-adaptive-config") + 1]).read_text())
    lengths = [length for entry in table.values() for length in entry["candidate_steps"]]
    assert int(args[args.index("--speculative-num-steps") + 1]) == max(lengths)
    assert min(lengths) > 0  # SGLang 1.0.1 on ROCm cannot verify an empty draft


@pytest.mark.parametrize(
    ("flags", "model", "sglang"),
    [
        ("", jobs.MIMO, "0.5.17"),
        (FIXED, jobs.MIMO, "0.5.17"),
        ("--sglang-speculative-algorithm NGRAM", jobs.MIMO, "0.5.17"),
        (f"{MTP} --lora-rank 8", jobs.MIMO, "1.0.1"),
        (f"{MTP} --use-rollout-routing-replay", jobs.GLM47, "0.5.17"),
        (MTP, jobs.QWEN35, "0.5.17"),
        (MTP, jobs.MIMO, "0.5.18"),
    ],
)
def test_other_jobs_keep_their_draft(flags, model, sglang):
    assert "--speculative-adaptive" not in planned(flags, model, sglang).engine.args


def test_each_further_length_takes_memory():
    fixed = planned(FIXED).memory.engine
    ours = planned(MTP).memory.engine
    sglangs = planned(f"{MTP} --sglang-speculative-adaptive").memory.engine

    assert "draft_lengths" not in fixed
    # AITER's two further workspaces: requests, heads, partitions of the context, width, fp32.
    workspaces = 2 * 257 * 32 * (32768 // 256) * 128 * 4
    assert workspaces < ours["draft_lengths"] < workspaces + GIB
    assert ours["logits"] == fixed["logits"]
    assert sglangs["draft_lengths"] > 4 * ours["draft_lengths"]
    assert sglangs["logits"] == 2 * fixed["logits"]
