"""Whole jobs on the FSDP backend, with two trainer ranks and a real engine."""

import json
import shlex
from statistics import mean

import pytest

from tests import any_models, jobs

pytestmark = pytest.mark.slow

TWO_RANKS = "--actor-num-gpus-per-node 2 --rollout-num-gpus 1"
TINY_JOB = (
    "--rm-type random --num-rollout 2 --rollout-batch-size 2 --n-samples-per-prompt 4 "
    f"--rollout-max-response-len 32 --lr 1e-3 --no-save --ci-test {TWO_RANKS}"
)
REWARD = """
def says_happy(sample):
    return float(any(word in sample.response for word in (" good", " great", " happy", " love")))
"""


def write_prompts(folder, texts):
    rows = [json.dumps({"input": text, "label": "2"}) for text in texts]
    (folder / "prompts.jsonl").write_text("\n".join(rows))
    return folder / "prompts.jsonl"


def train(model, folder, flags):
    done = jobs.cli("train", "--hf-checkpoint", model, *shlex.split(flags), "--run-dir", folder)
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    return jobs.Finished(folder)


def train_tiny(model, tmp_path, flags=""):
    prompts = write_prompts(tmp_path, [f"What is {number}+1, do you think?" for number in range(8)])
    run = train(model, tmp_path / "run", f"--prompt-data {prompts} {TINY_JOB} {flags}")
    assert max(run.series("train/train_rollout_logprob_abs_diff")) < 1e-3
    # A step whose random rewards all tie has no gradient.
    steps = zip(run.series("train/grad_norm"), run.series("rollout/mixed_groups"), strict=True)
    assert min(grad_norm for grad_norm, mixed_groups in steps if mixed_groups) > 0
    assert run.checks["weight_update_equal"]["status"] == "passed"
    assert run.checks["push_verified"]["status"] == "passed"
    return run


@pytest.mark.parametrize(
    "model_type", ["gemma2", "olmo3", "qwen3_next", "gpt_oss", "phi3", "granite"]
)
def test_unrelated_architectures_train_against_sglang(model_type, tmp_path):
    if model_type == "gpt_oss":
        model = any_models.save_as_mxfp4(tmp_path / "model")
    else:
        model = any_models.save(tmp_path / "model", model_type)
    assert train_tiny(model, tmp_path).result["engine"] == "sglang"


def test_ppo_with_lora_trains_against_sglang(tmp_path):
    model = any_models.save(tmp_path / "model", "gpt2")
    run = train_tiny(model, tmp_path, "--lora-rank 4 --advantage-estimator ppo --use-kl-loss")
    assert len(run.series("critic/value_loss")) == 2


def test_remote_code_trains_against_the_transformers_engine(tmp_path):
    model = any_models.save_with_own_code(tmp_path / "model")
    flags = f"--trust-remote-code --engine transformers --save {tmp_path}/saved"
    train_tiny(model, tmp_path, f"{flags} --save-hf {tmp_path}/exported")
    assert (tmp_path / "exported/novel.py").exists()


def test_a_miniature_passes_the_self_test_and_plays_episodes(tmp_path):
    any_models.config_of("gemma2").save_pretrained(tmp_path / "model")
    tools = f"--tools {jobs.ROOT}/examples/agents/calculator.py:calculator --max-turns 3"
    flags = f"{jobs.JOB} --num-rollout 2 --rehearse --self-test {tools} {TWO_RANKS}"
    run = train(tmp_path / "model", tmp_path / "run", flags)
    for check in ("self_test/gradient", "self_test/trainer_after_push", "sampled_tokens"):
        assert run.checks[check]["status"] == "passed"


@pytest.mark.parametrize(
    "flags",
    [
        "--loss-type sft_loss --n-samples-per-prompt 1",
        "--fully-async --use-opd --opd-type megatron --opd-teacher-load {model} --use-kl-loss",
        "--train-during-rollout --advantage-estimator gspo --lora-rank 4",
    ],
)
def test_other_loops_and_algorithms_rehearse(flags, tmp_path):
    model = tmp_path / "model"
    any_models.config_of("granite").save_pretrained(model)
    job = f"{jobs.JOB} --num-rollout 2 --rehearse {TWO_RANKS} {flags.format(model=model)}"
    run = train(model, tmp_path / "run", job)
    assert len(run.series("train/grad_norm")) == 2
    assert max(run.series("train/grad_norm")) > 0


def test_gpt2_raises_its_reward(tmp_path):
    (tmp_path / "reward.py").write_text(REWARD)
    starts = ["The movie was", "I think this is", "Today I feel", "The food here is"]
    flags = (
        f"--prompt-data {write_prompts(tmp_path, starts)} "
        f"--custom-rm-path {tmp_path}/reward.py:says_happy "
        "--num-rollout 10 --rollout-batch-size 4 --n-samples-per-prompt 8 --lr 3e-5 "
        "--rollout-max-response-len 6 --use-dynamic-batch-size --max-tokens-per-gpu 512 --no-save"
    )
    run = train("openai-community/gpt2", tmp_path / "run", flags)
    rewards = run.series("rollout/raw_reward")
    assert mean(rewards[-3:]) > mean(rewards[:3]) + 0.3
    assert max(run.series("train/train_rollout_logprob_abs_diff")) < 1e-3
