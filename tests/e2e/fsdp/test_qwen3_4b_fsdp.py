from rocm_rl.qualify.suites.suite import ADAM, DATA, GRPO, Suite

SUITE = Suite(
    name="qwen3-4b-fsdp",
    proves="FSDP: sharded training with a reference model, its weight updates, and an exact resume",
    model="Qwen/Qwen3-4B",
    gpus=2,
    flags=f"""
        {DATA} {GRPO} {ADAM} --ci-test --train-backend fsdp --gradient-checkpointing --use-kl-loss
        --colocate --actor-num-gpus-per-node 2 --use-dynamic-batch-size --max-tokens-per-gpu 8192
        --rollout-batch-size 4 --n-samples-per-prompt 8 --rollout-max-response-len 4096
        --save {{run_dir}}/checkpoints --async-save
    """,
    runs={
        "save": "--num-rollout 2 --ci-save-model-hash",
        "load": "--num-rollout 3 --load {run_dir}/checkpoints --ci-check-model-hash",
    },
)


def test_suite(run_suite):
    row = run_suite(SUITE)
    assert row.status == "passed", row.error
