import pytest

from rocm_rl.qualify.suites.suite import ADAM, GRPO, Suite

SUITE = Suite(
    name="vision",
    proves="prompts with images on FSDP, colocated: engine and trainer agree on their log-probs",
    model="Qwen/Qwen3.5-9B",
    gpus=4,
    flags=f"""
        {GRPO} {ADAM} --ci-test --rm-type math --no-save
        --prompt-data {{geo3k}} --input-key problem --label-key answer --rollout-shuffle
        --multimodal-keys '{{"image": "images"}}'
        --apply-chat-template-kwargs '{{"enable_thinking": false}}'
        --colocate --actor-num-gpus-per-node 4 --gradient-checkpointing
        --use-dynamic-batch-size --max-tokens-per-gpu 8192
        --num-rollout 2 --rollout-batch-size 16 --n-samples-per-prompt 8
        --rollout-max-response-len 4096
    """,
)


@pytest.mark.slow
def test_suite(run_suite):
    row = run_suite(SUITE)
    assert row.status == "passed", row.error
