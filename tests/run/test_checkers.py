"""Each checker passes on healthy metrics, and fails on the value that it guards against."""

import math

import numpy as np
import pytest

from rocm_rl.rollout.sample import Sample
from rocm_rl.run.checks.checkers import IDENTICAL_SAMPLES, Checkers
from rocm_rl.run.checks.record import CheckFailed, CheckRecord
from tests import jobs

FLAGS = (
    "--rehearse --ci-test --enable-mtp-training --rollout-max-response-len 128 --eval-interval 1 "
    "--use-rollout-entropy --eval-prompt-data aime f --ci-metric-checker-key eval/aime "
    "--ci-metric-checker-threshold 0.5"
)
HEALTHY = {
    "rollout/log_probs": -0.3,
    "rollout/ref_log_probs": -0.3,
    "rollout/rollout_log_probs": -0.29,
    "rollout/entropy": 0.3,
    "rollout/mixed_groups": 0,
    "rollout/staleness": 0,
    "train/step": 0,
    "train/grad_norm": 1,
    "train/ppo_kl": 0,
    "train/pg_clipfrac": 0,
    "train/kl_loss": 0,
    "train/mtp_loss": 0.5,
    "train/max_grad_outside_mtp": 0,
    "train/max_grad_in_mtp": 0.1,
    "eval/aime": 0.5,
    "gap": 1e-4,
}


def sample(tokens, log_probs, version):
    scored = Sample()
    scored.append(tokens, [-1] * len(tokens), version)
    scored.log_probs = np.array(log_probs)
    return scored


def check_all(changes=(), flags="", model=jobs.MIMO, target="cpu"):
    metrics = HEALTHY | dict(changes)
    record = CheckRecord()
    warnings = []
    checkers = Checkers(
        jobs.plan(f"{FLAGS} {flags}", target, model).runs[0], record, warnings.append
    )
    log_probs = np.array([-1 + metrics["gap"], -1 - metrics["gap"]])  # the means are equal
    group = [sample([1, 2], log_probs, metrics["train/step"])] * 2
    checkers.rollout(metrics["train/step"], [group], metrics)
    checkers.step(metrics, first_of_rollout=True)
    checkers.evaluation(metrics)
    checkers.finish()
    return record.checks, warnings


def test_healthy_metrics_pass_and_identical_samples_warn():
    checks, warnings = check_all()
    assert {check.status for check in checks.values()} == {"passed"}
    assert warnings == [IDENTICAL_SAMPLES]


@pytest.mark.parametrize(
    ("name", "changes", "flags"),
    [
        ("log_prob_gap", {"gap": 2e-3}, ""),
        ("log_prob_gap", {"gap": math.nan}, ""),
        ("log_prob_gap", {"gap": 2e-3}, "--ci-disable-logprobs-checker"),
        ("log_probs_vs_reference", {"rollout/ref_log_probs": -0.3000001}, ""),
        ("log_probs_vs_engine", {"rollout/rollout_log_probs": -0.34}, ""),
        ("entropy_floor", {"rollout/entropy": 0}, ""),
        ("entropy_ceiling", {"rollout/entropy": 0.7}, ""),
        ("ppo_kl", {"train/ppo_kl": -1e-8}, ""),
        ("pg_clipfrac", {"train/pg_clipfrac": 1e-3}, ""),
        ("initial_kl_loss", {"train/kl_loss": 1e-8}, ""),
        ("mtp_loss", {"train/mtp_loss": 1.0}, "--ci-disable-kl-checker"),
        ("mtp_only_gradient", {"train/max_grad_outside_mtp": 1e-20}, ""),
        ("mtp_gradient", {"train/max_grad_in_mtp": 0}, ""),
        ("eval_metric", {"eval/aime": 0.49}, ""),
        ("eval_metric_key", {}, "--ci-metric-checker-key eval/other"),
        ("mixed_rewards", {"rollout/mixed_groups": 0}, "--rollout-max-response-len 512"),
        ("gradient_norm", {"train/grad_norm": 0}, ""),
        ("gradient_norm", {"train/grad_norm": 0, "train/step": 3, "rollout/mixed_groups": 0.5}, ""),
    ],
)
def test_a_wrong_value_fails_its_check(name, changes, flags):
    with pytest.raises(CheckFailed, match=f"Check {name} failed"):
        check_all(changes, flags)


def test_a_disabled_check_keeps_its_value_and_bound():
    check = check_all({"rollout/rollout_log_probs": -0.58}, "--ci-disable-logprobs-checker")[0][
        "log_probs_vs_engine"
    ]
    assert (check.status, check.value, check.bound) == ("disabled", pytest.approx(0.28), 0.03)


def test_the_exceptions():
    assert check_all({"gap": 0.28}, "--full", target="h100")[0]["log_prob_gap"].status == "reported"
    assert check_all({"train/ppo_kl": -1e-3}, model=jobs.GLM47)[0]["ppo_kl"].status == "passed"
    to_engine = {"train/ppo_kl": 1e-3, "train/ppo_kl_to_trainer": 0}
    assert check_all(to_engine, "--use-rollout-logprobs")[0]["ppo_kl"].status == "passed"
    resumed = check_all({"train/step": 3, "train/kl_loss": 0.1, "rollout/ref_log_probs": -1})[0]
    assert not {"initial_kl_loss", "log_probs_vs_reference"} & resumed.keys()


def test_a_resumed_miniature_may_have_learned_its_sums():
    all_right = {"train/step": 3, "rollout/mixed_groups": 0, "train/grad_norm": 0}
    checks, _ = check_all(all_right, "--rollout-max-response-len 512")
    assert checks["mixed_rewards"].status == checks["gradient_norm"].status == "disabled"


def test_the_entropy_ceiling_is_enforced_as_in_miles():
    check = check_all({"rollout/entropy": 0.9}, "--no-use-rollout-entropy")[0]["entropy_ceiling"]
    assert (check.status, check.value) == ("disabled", 0.9)


@pytest.mark.parametrize(
    ("changes", "flags"),
    [
        ({"rollout/mixed_groups": 0.5}, ""),
        ({}, "--entropy-coef 0.01"),
        ({}, "--kl-coef 0.1"),
        # Under these, a group of equal rewards still has advantages.
        ({}, "--advantage-estimator reinforce_plus_plus --normalize-advantages"),
        ({}, "--advantage-estimator ppo"),
        ({}, "--disable-rewards-normalization"),
        ({}, "--use-opd --rm-url http://127.0.0.1:1/generate"),
    ],
)
def test_short_responses_may_train_the_policy_beside_the_mtp_layer(changes, flags):
    checks, _ = check_all(changes | {"train/max_grad_outside_mtp": 0.3}, flags)
    assert "mtp_only_gradient" not in checks
    assert checks["mtp_gradient"].status == "passed"


def gap_warnings(gaps, model=jobs.QWEN3, stale=False):
    warnings = []
    checkers = Checkers(jobs.plan("", "mi355x", model).runs[0], CheckRecord(), warnings.append)
    for gap in gaps:
        group = [sample([n], [gap - 1], 0 if stale else 1) for n in (1, 2)]
        checkers.rollout(1, [group], HEALTHY)
    return warnings


def test_a_gap_that_is_high_for_the_kind_of_model_warns_once_and_points_to_parity():
    assert not gap_warnings([0.01] * 20)
    assert not gap_warnings([0.05] * 20, jobs.GLM47)
    assert not gap_warnings([0.05] * 20, stale=True)
    for warnings in (
        gap_warnings([0.05] * 3),
        gap_warnings([0.28], jobs.GLM47),
        gap_warnings([0.1], stale=True),
    ):
        [warning] = warnings
        assert "stays below" in warning
        assert "rocm-rl parity" in warning


def test_a_gap_over_stale_tokens_is_not_blamed_on_the_kernels_alone():
    assert "older weights" in gap_warnings([0.1], stale=True)[0]
    assert "older weights" not in gap_warnings([0.1])[0]


def test_a_model_that_has_learned_one_answer_is_not_taken_for_a_greedy_engine():
    warnings = []
    checkers = Checkers(jobs.plan("", "mi355x").runs[0], CheckRecord(), warnings.append)
    for tokens in ((1, 2), (1, 1)):
        checkers.rollout(1, [[sample([token], [-1], 1) for token in tokens]], HEALTHY)
    assert not warnings


def test_a_growing_gap_warns_before_it_is_high():
    [warning] = gap_warnings(np.linspace(0.005, 0.025, 30))
    assert "has grown" in warning
    assert "rocm-rl parity" in warning
    assert not gap_warnings(np.linspace(0.001, 0.005, 30))
