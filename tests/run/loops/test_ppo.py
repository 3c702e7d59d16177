"""Real runs of PPO: resumes, the streaming loops, and a model that learns."""

from statistics import fmean

import pytest

from rocm_rl.trainer.checkpoint import store
from tests import jobs
from tests.run.loops.test_streaming import HOT

pytestmark = pytest.mark.slow

PPO = "--advantage-estimator ppo --normalize-advantages --num-critic-only-steps 1"
ONE_SAMPLE = "--n-samples-per-prompt 1 --rollout-batch-size 32"
LEARNING = (
    f"{ONE_SAMPLE} --advantage-estimator ppo --normalize-advantages --critic-lr 2e-5 "
    "--num-rollout 15 --no-save"
)


def train(folder, flags, status=0):
    """Train the miniature on greedy samples, since a resume reseeds the engine."""
    model = jobs.miniature("qwen3")
    job = f"""
        --prompt-data {model}/prompts.jsonl --apply-chat-template --engine transformers
        --num-rollout 3 --rollout-max-response-len 16 --global-batch-size 8 --lr 1e-4
        --rollout-top-k 1 --lr-decay-style linear --save-interval 1 --ci-save-model-hash
    """
    return jobs.train(folder, f"{job} {flags}", model, status)


def last_hashes(run):
    return store.read_manifest(store.find(run.folder)).hashes


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return train(tmp_path_factory.mktemp("ppo"), f"{PPO} --kl-coef 0.1 --lambd 0.9")


def test_the_critic_trains_from_the_first_rollout_and_the_actor_from_the_second(whole):
    assert whole.series("critic/step") == [0, 1, 2, 3, 4, 5]
    assert whole.series("train/lr-pg_0") == pytest.approx([1e-4, 0.75e-4, 0.5e-4, 0.25e-4])
    assert len(whole.series("rollout/explained_variance")) == 3
    assert "Explained variance" in (whole.folder / "report.html").read_text()


def test_a_resume_before_the_actors_first_step_is_exact(whole, tmp_path):
    resume = f"--load {whole.folder} --ckpt-step 0 --ci-check-model-hash"
    resumed = train(tmp_path, f"{PPO} --kl-coef 0.1 --lambd 0.9 {resume}")
    assert resumed.series("critic/value_loss") == whole.series("critic/value_loss")[2:]
    assert last_hashes(resumed) == last_hashes(whole)


def test_a_job_starts_from_another_jobs_critic(whole, tmp_path):
    run = train(tmp_path, f"{PPO} --num-rollout 1 --critic-lr 0 --critic-load {whole.folder}")
    assert last_hashes(run)["critic/non_layer"] == last_hashes(whole)["critic/non_layer"]
    assert last_hashes(run)["non_layer"] != last_hashes(whole)["non_layer"]


@pytest.mark.parametrize(
    "loop", ["--fully-async --lora-rank 4 --self-test", f"--partial-rollout --colocate {HOT}"]
)
def test_the_streaming_loops(tmp_path, loop):
    run = jobs.train(tmp_path, f"--rehearse {PPO} --kl-coef 0.01 {loop}")
    assert max(run.series("rollout/staleness")) >= 1
    assert run.series("critic/step") == [0, 1, 2, 3]
    assert min(run.series("train/grad_norm")) > 0
    assert run.checks["log_prob_gap_after_push"]["status"] == "passed"


def demo(folder, flags):
    jobs.cli("demo", *flags.split(), "--run-dir", folder)
    return jobs.Finished(folder)


@pytest.mark.timeout(2400)
def test_smollm2_learns_with_one_sample_a_prompt_and_only_with_a_critic(tmp_path):
    ppo = demo(tmp_path / "ppo", LEARNING)
    assert ppo.checks["reward_rise"]["status"] == "passed"
    assert fmean(ppo.series("rollout/explained_variance")[5:]) > 0.1

    grpo = demo(tmp_path / "grpo", f"{ONE_SAMPLE} --num-rollout 10 --no-save")
    assert grpo.checks["reward_rise"]["status"] == "failed"
    assert not any(grpo.series("train/grad_norm"))
