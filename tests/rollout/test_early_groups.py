"""A source hands out groups as they finish, and the early trainer cuts them into chunks."""

import asyncio
from types import SimpleNamespace

import pytest

from rocm_rl.rollout.sources.generated import GeneratedSource
from rocm_rl.run.early_training import EarlyTrainer
from rocm_rl.run.report.timings import Timings
from tests.rollout import fakes
from tests.rollout.source_fakes import source_context

FLAGS = "--train-during-rollout --rollout-batch-size 3"
FILTER = "--dynamic-sampling-filter-path check_reward_nonzero_std"


def indices(groups):
    return [group[0].group_index for group in groups]


def early_and_all(flags, order, passes=bool, failing=None):
    """Let each group of `order` finish once the one before it has been handed out."""
    settings = fakes.settings_of(f"{FLAGS} {flags}")
    early = []

    async def grade(sample):
        if sample.group_index not in order:
            return
        while len(early) < order.index(sample.group_index):
            await asyncio.sleep(0.001)
        if sample.group_index == failing:
            raise OSError("broken")

    with fakes.generation(settings, fakes.FakeEngines(lambda index: 3), grade) as generation:
        source = GeneratedSource(source_context(settings, generation), passes)
        for groups in source.early_groups(0):
            early += groups
        return early, source.take(0, version=0).groups


def test_all_groups_but_the_last_come_early_and_the_rollout_keeps_its_order():
    early, groups = early_and_all("", order=[2, 0, 1])
    assert early == [groups[2], groups[0]]
    assert indices(groups) == [0, 1, 2]


def test_a_rejected_group_never_comes_early():
    early, groups = early_and_all(FILTER, [0, 2, 3], lambda group: group[0].group_index != 1)
    assert indices(early) == [0, 2]
    assert indices(groups) == [0, 2, 3]


def test_a_rollout_that_fails_ends_the_wait():
    with pytest.raises(OSError, match="broken"):
        early_and_all("", order=[2, 0, 1], failing=0)


def test_chunks_are_full_at_first_and_shrink_towards_the_end():
    flags = "--rollout-batch-size 32 --use-dynamic-batch-size --max-tokens-per-gpu 4"
    trainers = SimpleNamespace(dp_size=1, sample_multiple=1)
    trainer = EarlyTrainer(fakes.settings_of(flags), trainers, Timings(run=None))
    sizes = []
    trainer._train_chunk = lambda groups: sizes.append(len(groups))
    for index in range(31):
        trainer.add([fakes.group_at(index)])  # it has two tokens
    assert sizes == [8, 8, 8, 4, 2, 1]
