"""The order of phases, and how stale a sample can be."""

import time
from types import SimpleNamespace

import pytest

from rocm_rl.loop import run_loop
from tests import jobs


class FakePhases:
    def __init__(self, flags, first=0, generating=0.0, training=0.0):
        self.settings, self.inputs = jobs.plan(flags).runs[0].settings, SimpleNamespace(first_rollout=first)
        self.generating, self.training, self.busy = generating, training, False
        self.events, self.lags, self.version = [], [], None

    def generate(self, rollout_id):
        self.busy, version = True, self.version
        time.sleep(self.generating)
        self.busy = False
        return rollout_id, version

    def train(self, rollout_id, rollout):
        time.sleep(self.training)
        assert rollout[0] == rollout_id
        self.lags.append(rollout_id - rollout[1])
        self.events.append(f"train{rollout_id}")

    def push(self, version):
        assert not self.busy
        self.version = version
        self.events.append(f"push{version}")

    def save(self, rollout_id):
        self.events.append(f"save{rollout_id}")

    def evaluate(self, rollout_id):
        assert not self.busy
        self.events.append(f"eval{rollout_id}")

    def surviving(self, work):
        return work()

    start_round = end_round = finish = obey_termination = lambda *args: None


def ran(*args, **options):
    phases = FakePhases(*args, **options)
    run_loop(phases)
    return phases


def test_the_synchronous_order():
    flags = "--num-rollout 3 --save d --save-interval 2 --eval-interval 2 --eval-prompt-data a f"
    assert " ".join(ran(flags).events) == "push0 eval0 train0 push1 train1 save1 push2 eval1 train2 save2 push3"
    assert " ".join(ran(flags, first=2).events) == "push2 train2 save2 push3"
    assert ran(flags, first=3).events == ["push3"]


@pytest.mark.parametrize("times", [{}, {"generating": 0.03}, {"training": 0.03}])
@pytest.mark.parametrize(
    ("flags", "lags"),
    [("", [0] * 5), ("--async", [0, 1, 1, 1, 1]), ("--async --update-weights-interval 2", [0, 1, 2, 1, 2])],
)
def test_lags_do_not_depend_on_timing(flags, lags, times):
    assert ran(f"--num-rollout 5 {flags}", **times).lags == lags


@pytest.mark.parametrize("interval", [1, 2])
def test_generation_leads_up_to_the_staleness_limit_and_only_when_it_is_faster(interval):
    flags = f"--num-rollout 8 --fully-async --max-staleness 3 --update-weights-interval {interval}"
    assert max(ran(flags, training=0.05).lags) == 3
    assert max(ran(flags, generating=0.1, training=0.01).lags) == interval
