from rocm_rl.qualify.suites.suite import COMMON, Suite

SUITE = Suite(
    name="qwen3-4b-fp8",
    proves="FP8 rollouts: a weight update gives the engines the bytes of a fresh load",
    model="Qwen/Qwen3-4B",
    gpus=2,
    flags=f"""
        {COMMON} --sglang-quantization fp8 --no-save
        --colocate --actor-num-gpus-per-node 2 --rollout-num-gpus-per-engine 2
        --max-tokens-per-gpu 8192
        --num-rollout 2 --rollout-batch-size 4 --n-samples-per-prompt 8
        --rollout-max-response-len 4096
    """,
)


def test_suite(run_suite):
    row = run_suite(SUITE)
    assert row.status == "passed", row.error
