"""The order of a weight update, with stand-ins for the trainer and the engines."""

from contextlib import contextmanager
from unittest.mock import MagicMock

import pytest
import torch

from rocm_rl.run.checks.record import CheckFailed, CheckRecord
from rocm_rl.run.weight_sync.offload import GpuHandover
from rocm_rl.run.weight_sync.update import WeightUpdater
from rocm_rl.run.weight_sync.verification import WeightVerifier
from rocm_rl.trainer.weight_update import transforms
from tests import jobs


class FakeRoles:
    """Stands in for the trainer, the engines and the rollouts, and lists the calls to them."""

    def __init__(self):
        self.calls = []
        self.actors = []

    def run(self, method, *args):
        tags = [arg for arg in args if isinstance(arg, str)]
        self.calls.append(" ".join([method.__name__, *tags]))
        if method.__name__ == "end_update":
            return list(args)
        return [[{"weight": "checksum"}]]

    run_on_living = run

    def __getattr__(self, name):
        return lambda *args: self.calls.append(name)

    @contextmanager
    def timer(self):
        self.calls.append("start timer")
        yield
        self.calls.append("stop timer")


def new_updater(flags):
    plan = jobs.plan(flags, "mi300x")
    engine = plan.runs[0].engine.model_copy(update={"version": "0.5.17"})
    run = plan.runs[0].model_copy(update={"engine": engine})
    roles = FakeRoles()
    starter = MagicMock(replace_dead_engines=lambda: False)
    handover = GpuHandover(run, roles, roles)
    verifier = WeightVerifier(run, roles, CheckRecord())
    return WeightUpdater(run, roles, roles, starter, handover, verifier, None), roles


def test_shared_gpus_hold_the_optimizer_or_the_kv_cache_but_never_beside_both_weights():
    updater, roles = new_updater("--colocate --offload-train --offload-rollout")
    updater.handover.make_room_for_training()
    metrics = updater.update(0, roles, roles.timer())
    assert metrics == {"weights/step": 0, "weights/weight_version": 0}
    assert roles.calls == [
        "release",
        "thaw",
        "pause",
        "start timer",
        "offload_optimizer",
        "resume weights",
        "send_weights",
        "end_update",
        "offload_weights",
        "resume kv_cache",
        "admit_replaced",
        "stop timer",
    ]


def test_only_the_first_update_with_trained_weights_is_sent_again_over_scrambled_ones():
    updater, roles = new_updater("")
    scrambled = []
    for version in (0, 0, 1, 2):
        roles.calls.clear()
        updater.update(version)
        scrambled.append("scramble" in roles.calls)
    assert scrambled == [False, False, True, False]
    assert updater.verifier.record.checks["push_verified"].status == "passed"


def test_requests_are_frozen_in_place_from_the_second_update_on():
    updater, roles = new_updater("--fully-async --pause-generation-mode in_place")
    updater.update(0, roles)
    assert roles.calls[:2] == ["thaw", "pause"]
    roles.calls.clear()
    updater.update(1, roles)
    assert roles.calls[:2] == ["hold", "freeze"]
    assert roles.calls[-1] == "thaw"


def test_an_engine_that_reports_another_version_fails_the_check():
    verifier = new_updater("")[0].verifier
    verifier.check_versions([1, 1], 1)
    with pytest.raises(CheckFailed) as failure:
        verifier.check_versions([1, 0], 1)
    assert failure.value.check == "weight_version"


def test_each_bucket_passes_through_the_transforms_in_order(monkeypatch):
    def record_contiguity(bucket):
        return [(name, tensor.is_contiguous()) for name, tensor in bucket]

    usual = transforms.transforms_for(jobs.plan().runs[0])
    monkeypatch.setattr(transforms, "transforms_for", lambda run: [*usual, record_contiguity])
    buckets = [[("a", torch.ones(2, 3).T)], [("b", torch.ones(2))]]
    assert list(transforms.apply_transforms(buckets, None)) == [[("a", True)], [("b", True)]]
