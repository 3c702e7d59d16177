"""Compare each layout's bf16 gradients, by parameter, with transformers' in one fp32 process."""

import pytest

from tests import jobs
from tests.gpu.running import TP2
from tests.gradient_ranks import check_gradients

TP4 = "--tensor-model-parallel-size 4"
CP2 = "--context-parallel-size 2"
RECOMPUTE = "--recompute-granularity full --use-dynamic-batch-size --max-tokens-per-gpu 128"
EXPERTS = (
    "--expert-tensor-parallel-size 1 --moe-grouped-gemm --moe-permute-fusion --enable-mtp-training"
)
STAGES = "--pipeline-model-parallel-size 2 --decoder-last-pipeline-num-layers 23"
OVERLAP = "--overlap-grad-reduce --overlap-param-gather --ddp-bucket-size 20000"
QWEN35 = f"{jobs.QWEN35} --no-rope-fusion"
OWN_ATTENTION = "--attention-backend local"  # unless a layout names another
TE_ATTENTION = "--attention-backend auto"
FOUR_EXPERT_RANKS = "--expert-model-parallel-size 4 --expert-tensor-parallel-size 1"
EXPERTS_ON_TWO = "--expert-model-parallel-size 2 --expert-tensor-parallel-size 1"
# By the number of ranks. Data parallelism takes those that a layout leaves.
LAYOUTS = {
    8: {
        "glm47": (
            f"{jobs.GLM47} {TP2} {STAGES} {CP2} "
            f"--expert-model-parallel-size 4 {EXPERTS} {RECOMPUTE}"
        )
    },
    4: {
        "glm4": f"{jobs.GLM4} {TP2} {CP2} {RECOMPUTE} --calculate-per-token-loss",
        "glm4-own-layers": f"{jobs.GLM4} {TP2} {CP2} {RECOMPUTE} --transformer-impl local",
        "mimo": f"{jobs.MIMO} {RECOMPUTE} --enable-mtp-training",
        "mimo-te-attention": f"{jobs.MIMO} {TP2} {RECOMPUTE} --enable-mtp-training {TE_ATTENTION}",
        "qwen35-te-attention": f"{QWEN35} {TP2} {TE_ATTENTION}",
        "qwen3-moe": f"{jobs.QWEN3_MOE} {TP2} {CP2} {FOUR_EXPERT_RANKS} {RECOMPUTE}",
        "qwen3-moe-own-layers": (
            f"{jobs.QWEN3_MOE} {TP2} {FOUR_EXPERT_RANKS} --transformer-impl local"
        ),
        "qwen35-moe": (
            f"{jobs.QWEN35_MOE} {TP2} {CP2} {FOUR_EXPERT_RANKS} "
            "--no-rope-fusion --enable-mtp-training"
        ),
        "qwen3": f"{jobs.QWEN3} --pipeline-model-parallel-size 2",
        "qwen3-moe-overlap": f"{jobs.QWEN3_MOE} {TP2} {EXPERTS_ON_TWO} {OVERLAP}",
        "qwen3-virtual-stages": (
            f"{jobs.QWEN3} --pipeline-model-parallel-size 2 "
            f"--num-virtual-stages-per-pipeline-rank 2 {OVERLAP}"
        ),
        "qwen35": f"{QWEN35} {TP4} --sequence-parallel --recompute-granularity full",
        "qwen35-bf16-gradients": f"{QWEN35} {TP4} --no-accumulate-allreduce-grads-in-fp32",
    },
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    done = {}

    def on(ranks):
        if ranks not in done:
            cases = {
                name: f"{OWN_ATTENTION} --hf-checkpoint {flags}"
                for name, flags in LAYOUTS[ranks].items()
            }
            done[ranks] = None  # so that ranks which have failed are not started again
            done[ranks] = check_gradients(tmp_path_factory.mktemp("ranks"), ranks, cases)
        return done[ranks]

    return on


@pytest.mark.parametrize(
    ("ranks", "name"), [(ranks, name) for ranks, cases in LAYOUTS.items() for name in cases]
)
def test_matches_one_process(results, ranks, name):
    checks = results(ranks)[name]
    assert [check.status for check in checks.values()] == ["passed"] * 3, checks
