"""The order of phases, and each source's rollouts on fake engines."""

import threading
import time

import pytest

from rocm_rl.rollout.filters import TOO_FEW_PASSED
from rocm_rl.rollout.snapshot import Cursor, Entry, Snapshot
from rocm_rl.rollout.sources.generated import GeneratedSource
from rocm_rl.rollout.sources.streamed import StreamedSource
from rocm_rl.run.loop import run_loop
from rocm_rl.run.state import LoopState
from tests.rollout.fakes import (
    STOP,
    FakeEngines,
    generation,
    group_at,
    no_reward,
    settings_of,
)
from tests.rollout.source_fakes import source_context

FILTER = "--dynamic-sampling-filter-path check_reward_nonzero_std"


class FakePhases:
    stopped_before_evaluation = None

    def __init__(self, settings, source, engines, first, training):
        self.settings = settings
        self.source = source
        self.engines = engines
        self.state = LoopState.starting_at(first)
        self.training = training
        self.events = []
        self.rollouts = []
        self.running_while_training = 0

    def generate(self, rollout_id):
        return self.source.take(rollout_id, self.engines.version)

    def train(self, rollout_id, rollout):
        self.running_while_training += self.engines.running
        time.sleep(self.training)
        self.source.mark_trained(rollout_id)
        self.rollouts.append(rollout.groups)
        self.events.append(f"train{rollout_id}")

    def update_weights(self, version):
        self._pause()
        self.engines.version = version
        self.events.append(f"sync{version}")

    def save(self, rollout_id, temporary):
        self.events.append(f"save{rollout_id}")

    def evaluate(self, rollout_id):
        self._pause()
        self.events.append(f"eval{rollout_id}")

    def lacks_evaluation(self, rollout_id):
        return rollout_id == self.stopped_before_evaluation

    def _pause(self):
        self.source.pause()
        time.sleep(0.002)
        assert not self.engines.running

    log_timings = run_final_checks = raise_if_terminated = lambda *args: None
    update_eval_weights = collect_evaluation = lambda *args, **options: None

    @property
    def lags(self):
        oldest = [
            min(sample.weight_versions[0] for group in groups for sample in group)
            for groups in self.rollouts
        ]
        return [rollout_id - version for rollout_id, version in enumerate(oldest)]

    @property
    def indices(self):
        return [group[0].group_index for groups in self.rollouts for group in groups]


def ran(
    flags,
    length=lambda index: 3,
    token=0.0,
    training=0.0,
    first=0,
    keeps=bool,
    saved=None,
    grade=no_reward,
    slow_until=0,
):
    settings = settings_of(flags)
    engines = FakeEngines(length, token, slow_until)
    with generation(settings, engines, grade) as running:
        context = source_context(settings, running, first_rollout=first, saved=saved)
        source_class = StreamedSource if settings.loop.streams else GeneratedSource
        phases = FakePhases(settings, source_class(context, keeps), engines, first, training)
        run_loop(phases)
    phases.warnings = context.display.warnings
    return phases


def test_the_synchronous_order():
    flags = "--num-rollout 3 --save d --save-interval 2 --eval-interval 2 --eval-prompt-data a f"
    assert (
        " ".join(ran(flags).events)
        == "sync0 eval0 train0 sync1 train1 save1 sync2 eval1 train2 save2 sync3"
    )
    assert " ".join(ran(flags, first=2).events) == "sync2 train2 save2 sync3"
    assert ran(flags, first=3).events == ["sync3"]


@pytest.mark.parametrize(("first", "events"), [(2, "sync2 eval1 train2"), (1, "sync1 train1")])
def test_a_resume_makes_up_for_an_evaluation_that_was_due(monkeypatch, first, events):
    monkeypatch.setattr(FakePhases, "stopped_before_evaluation", first - 1)
    phases = ran("--num-rollout 3 --eval-interval 2 --eval-prompt-data a f", first=first)
    assert " ".join(phases.events).startswith(events)


@pytest.mark.parametrize("times", [{}, {"token": 0.01}, {"training": 0.03}])
@pytest.mark.parametrize(
    ("flags", "lags"),
    [
        ("", [0] * 5),
        ("--async", [0, 1, 1, 1, 1]),
        ("--async --update-weights-interval 2", [0, 1, 2, 1, 2]),
    ],
)
def test_the_lags_of_whole_rollouts_do_not_depend_on_timing(flags, lags, times):
    phases = ran(f"--num-rollout 5 {flags}", **times)
    assert phases.lags == lags
    assert phases.indices == list(range(10))


@pytest.mark.parametrize("token", [0, 0.01])
def test_postponed_rollouts_come_again_in_order(token):
    phases = ran("--num-rollout 8 --async --max-staleness 3", token=token, training=0.01)
    assert max(phases.lags) <= 3
    assert phases.indices == list(range(16))


def test_rejected_groups_are_replaced_and_the_surplus_aborted():
    flags = f"--num-rollout 2 --over-sampling-batch-size 6 {FILTER}"
    phases = ran(
        flags, lambda index: 2 + 10 * (index % 6), keeps=lambda group: group[0].group_index % 2
    )
    assert phases.indices == [1, 3, 5, 7]


@pytest.mark.parametrize(
    "loop", ["--over-sampling-batch-size 3", "--partial-rollout", "--fully-async"]
)
def test_a_filter_that_rejects_everything_warns_and_does_not_hang(loop):
    phases = ran(f"--num-rollout 2 {loop} {FILTER}", keeps=lambda group: False)
    assert len(phases.indices) == 4
    assert set(phases.warnings) == {TOO_FEW_PASSED}


@pytest.mark.parametrize("loop", ["--partial-rollout", "--fully-async"])
@pytest.mark.parametrize("bound", [1, 3])
def test_a_long_response_continues_across_weight_updates_and_is_awaited_at_the_bound(loop, bound):
    def length(index):
        return 50 if index % 5 == 0 else 3

    phases = ran(
        f"--num-rollout 8 {loop} --max-staleness {bound}", length, token=0.0005, slow_until=bound
    )
    assert max(phases.lags) == bound
    assert len(set(phases.indices)) == 16
    for sample in (sample for groups in phases.rollouts for group in groups for sample in group):
        assert sample.response_tokens == [*range(1, length(sample.group_index)), STOP]
        assert sample.routed_experts[:, 0, 0].tolist() == sample.weight_versions.tolist()
    slowest = phases.rollouts[bound][0][0]
    assert slowest.group_index == 0
    assert slowest.weight_versions[[0, -1]].tolist() == [0, bound]
    assert bool(phases.running_while_training) == (loop == "--fully-async")


@pytest.mark.parametrize("bound", [1, 3])
def test_skipped_weight_updates_count_against_the_bound(bound):
    flags = f"--num-rollout 8 --fully-async --update-weights-interval 2 --max-staleness {bound}"
    assert 1 <= max(ran(flags, training=0.01).lags) <= bound


def test_whole_rollouts_start_the_unfinished_groups_of_a_streaming_checkpoint_first():
    saved = Snapshot(Cursor(9, [7]), [Entry(4, group_at(4), 0)])
    assert ran("--num-rollout 3", first=1, saved=saved).indices == [4, 7, 9, 10]


def test_a_failure_in_the_background_ends_the_loop():
    async def grade(sample):
        raise LookupError("injected")

    with pytest.raises(LookupError, match="injected"):
        ran("--fully-async", grade=grade)


def test_ten_thousand_samples_are_in_flight_on_one_thread():
    async def grade(sample):
        threads.append(threading.active_count())

    threads, before = [], threading.active_count()
    phases = ran("--num-rollout 1 --partial-rollout --rollout-batch-size 2500", grade=grade)
    assert phases.engines.most_running == 10_000
    assert max(threads) <= before + 1
