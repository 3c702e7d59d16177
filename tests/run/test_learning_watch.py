"""A run that is learning gets no warning."""

import pytest

from rocm_rl.rollout.sample import Sample
from rocm_rl.run.checks.learning_watch import LearningWatch
from tests import jobs


def warnings_of(
    rollouts, status="completed", best_reward=1.0, worst_reward=0.0, mixed=1.0, flags=""
):
    """Return the warnings. Each rollout is an entropy, and how many of ten samples are right."""
    warnings = []
    watch = LearningWatch(
        jobs.plan(f"--num-rollout 20 {flags}", target="mi300x:8").runs[0], 0, warnings.append
    )
    for number, (entropy, right) in enumerate(rollouts):
        rewards = [best_reward] * right + [worst_reward] * (10 - right)
        group = [Sample(response=r"\boxed{1}", status=status, reward=reward) for reward in rewards]
        metrics = {
            "rollout/mixed_groups": mixed,
            "rollout/truncated_ratio": float(status == "truncated"),
            "rollout/raw_reward": sum(rewards) / 10,
            "rollout/entropy": entropy,
        }
        watch.rollout(number, [group], metrics)
    return " ".join(warnings)


@pytest.mark.parametrize(("best_reward", "warns"), [(1.0, False), (0.1, True)])
def test_cut_responses_get_no_warning_if_they_pass(best_reward, warns):
    assert ("cut off" in warnings_of([(1.0, 3)] * 5, "truncated", best_reward)) == warns


@pytest.mark.parametrize(("right_at_last", "warns"), [(9, False), (3, True)])
def test_a_collapse_of_entropy_gets_no_warning_if_the_task_is_solved(right_at_last, warns):
    assert (
        "entropy has collapsed" in warnings_of([(1.0, 2)] * 3 + [(0.01, right_at_last)] * 3)
    ) == warns


@pytest.mark.parametrize(("right", "warns"), [(9, False), (1, True)])
def test_where_few_groups_are_mixed_most_cut_responses_must_pass(right, warns):
    assert ("cut off" in warnings_of([(1.0, right)] * 5, "truncated", mixed=0.3)) == warns


@pytest.mark.parametrize(
    ("worst_reward", "best_reward", "warns"), [(0.0, 1.0, False), (1.0, 10.0, True)]
)
def test_a_task_may_be_solved_from_the_start_as_after_a_resume(worst_reward, best_reward, warns):
    rollouts = [(1.0, 9)] * 3 + [(0.01, 9)] * 3
    warnings = warnings_of(rollouts, best_reward=best_reward, worst_reward=worst_reward)
    assert ("entropy has collapsed" in warnings) == warns


@pytest.mark.parametrize(("right", "warns"), [(3, False), (0, True)])
def test_ppo_learns_from_cut_responses_without_mixed_groups(right, warns):
    flags = "--advantage-estimator ppo --n-samples-per-prompt 1"
    warnings = warnings_of([(1.0, right)] * 5, "truncated", mixed=0.0, flags=flags)
    assert ("cut off" in warnings) == warns
