"""A step that was accumulated in chunks has the plain step's gradients, metrics and columns."""

import numpy as np
import pytest

from tests import jobs
from tests.early_ranks import FAILED_GROUP, TIED_GROUP, Case, gradient_error
from tests.trainer.integration.ranks import run_ranks

TP = "--tensor-model-parallel-size 2 --sequence-parallel"
PP = "--pipeline-model-parallel-size 2"
EP = "--expert-model-parallel-size 2 --expert-tensor-parallel-size 1"
PER_TOKEN = "--calculate-per-token-loss"
DYNAMIC = "--use-dynamic-batch-size --max-tokens-per-gpu 64"
KL_LOSS = "--use-kl-loss --kl-loss-coef 0.1 --kl-loss-type k2"
MIS = "--use-tis --custom-tis-function-path mis.compute_mis_weights_with_cp"
OVERLAP = "--overlap-grad-reduce --overlap-param-gather --ddp-bucket-size 20000"
# There are two ranks. Data parallelism takes them if the flags do not.
CASES = {
    "dp": Case("qwen3"),
    "dp, per token": Case("qwen3", f"{PER_TOKEN} {DYNAMIC} --use-rollout-logprobs"),
    "dp, overlap": Case("qwen3", OVERLAP),
    "the last group failed": Case("qwen3", arrivals=([0, 2, 4], [5, TIED_GROUP])),
    "the last group is tied": Case("qwen3", arrivals=([0, 2, 4], [5], [FAILED_GROUP])),
    "shaped": Case("qwen3", f"--kl-coef 0.1 {MIS} --overlong-buffer-len 16 --pg-loss-divisor 20"),
    "distilled": Case("qwen3", "--use-opd --opd-type megatron --rollout-temperature 0.7"),
    "tp, lora": Case("qwen3", f"{TP} --lora-rank 4 {KL_LOSS} --micro-batch-size 2"),
    "pp, tied embeddings": Case("llama", f"{PP} {PER_TOKEN} --entropy-coef 0.05"),
    "virtual stages, lora": Case(
        "qwen3/4", f"{PP} --num-virtual-stages-per-pipeline-rank 2 --lora-rank 4 {KL_LOSS}"
    ),
    "cp, gspo": Case("qwen3", "--context-parallel-size 2 --advantage-estimator gspo --use-tis"),
    "tp, mtp": Case("mimo", f"{TP} --enable-mtp-training {PER_TOKEN}"),
    "ep, replayed": Case("glm4_moe_lite", f"{EP} {DYNAMIC} --use-routing-replay --score-first"),
    "ep, the engine's routes": Case(
        "glm4_moe_lite", f"{EP} {DYNAMIC} --use-rollout-routing-replay"
    ),
}
BUGS = {bug: Case("qwen3", bug=bug) for bug in ("reduced twice", "not rescaled")}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    cases = CASES | BUGS
    for family in {case.family for case in cases.values()}:
        jobs.miniature(family)
    fields = {name: vars(case) for name, case in cases.items()}
    return run_ranks("tests.early_ranks", tmp_path_factory.mktemp("early"), 2, fields)


@pytest.mark.parametrize("name", CASES)
def test_the_gradient_is_the_plain_loops(results, name):
    whole, chunked = results[name]
    assert whole.chunk_count == 0
    assert chunked.chunk_count >= 2
    assert whole.metrics["train/grad_norm"] > 1e-3
    assert gradient_error(whole, chunked) < 1e-4


@pytest.mark.parametrize("name", CASES)
def test_the_metrics_and_columns_are_the_plain_loops(results, name):
    whole, chunked = results[name]
    assert chunked.metrics == pytest.approx(whole.metrics, rel=1e-4, abs=1e-5)
    for expected, columns in zip(whole.columns, chunked.columns, strict=True):
        assert columns.keys() == expected.keys()
        for column, values in expected.items():
            np.testing.assert_allclose(columns[column], values, 1e-4, 1e-4, err_msg=column)


@pytest.mark.parametrize("bug", BUGS)
def test_an_injected_bug_shows(results, bug):
    assert gradient_error(*results[bug]) > 0.05
