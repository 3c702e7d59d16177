from rocm_rl.qualify.suites.suite import ADAM, DATA, TRAINER, Suite

SUITE = Suite(
    name="qwen3-4b-ppo",
    proves="PPO with a critic that first trains alone, under pipeline and context parallelism",
    model="Qwen/Qwen3-4B",
    gpus=4,
    flags=f"""
        {DATA} {ADAM} {TRAINER} --ci-test --rm-type deepscaler --balance-data
        --advantage-estimator ppo --critic-lr 1e-5 --num-critic-only-steps 1
        --normalize-advantages --lambd 0.95 --kl-coef 0.001
        --colocate --actor-num-gpus-per-node 4 --rollout-num-gpus-per-engine 2
        --pipeline-model-parallel-size 2 --context-parallel-size 2 --max-tokens-per-gpu 16384
        --num-rollout 3 --rollout-batch-size 8 --n-samples-per-prompt 8 --global-batch-size 32
        --rollout-max-response-len 8192 --rollout-temperature 0.8 --save {{run_dir}}/checkpoints
    """,
)


def test_suite(run_suite):
    row = run_suite(SUITE)
    assert row.status == "passed", row.error
