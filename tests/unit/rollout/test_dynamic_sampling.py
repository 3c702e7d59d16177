from types import SimpleNamespace

import pytest

from rocm_rl.data.prompts import Prompt
from rocm_rl.rewards.grader import Grader
from rocm_rl.rollout.sample import Completion
from rocm_rl.rollout.sampler import Sampler
from rocm_rl.trainer.batching import worth_training
from tests import jobs


@pytest.mark.parametrize(
    ("advantages", "unit", "kept"),
    [([0, 1, 0, -1], 1, [1, 3]), ([0, 0, 0, 1, 1, -2], 2, [0, 3, 4, 5]), ([0, 0, 0, 0], 2, [0, 1])],
)
def test_idle_samples_are_left_out_as_far_as_the_ranks_allow(advantages, unit, kept):
    assert worth_training(advantages, unit) == kept


def test_uniform_groups_are_refused_and_the_rest_aborted_once_enough_have_passed():
    def generate(requests, count):
        try:
            for index in range(len(requests)):
                yield index, [Completion([answer], [0.0], False, 0) for answer in (1, 1 + index % 2)]
        except GeneratorExit:
            aborted.append(index)

    settings, aborted = jobs.plan("--dynamic-sampling-filter-path a.check_reward_nonzero_std").runs[0].settings, []
    tokenizer = SimpleNamespace(decode=lambda tokens: f"\\boxed{{{tokens[0]}}}")
    with Grader(settings.reward) as grader:
        sampler, prompts = (
            Sampler(settings, tokenizer, (), 99, grader),
            [Prompt(str(n), "1", {}, [0]) for n in range(9)],
        )
        passed, refused = sampler.sample_until(SimpleNamespace(generate=generate), prompts, 2, 2, lambda: None)
    assert [[group[0].prompt for group in groups] for groups in (passed, refused)] == [["1", "3"], ["0", "2"]]
    assert aborted == [3]
