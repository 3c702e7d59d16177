"""Our sides: their plans, and how their runs are read."""

import json
import runpy
import shlex
import sys

import pytest

from benchmarks import ours, runner
from benchmarks.job import Job, Step
from benchmarks.workloads import LEARNING, LONG, SHORT, WORKLOADS
from tests import jobs

config_of = runpy.run_path(str(jobs.ROOT / "scripts/random_model.py"))["config_of"]
EVERY_SIDE = [(workload, side) for workload, sides in ours.SIDES.items() for side in sides]


def job_of(folder, workload, side="ours"):
    return Job(folder, workload, side, seed=1, model=folder, prompts=folder / "prompts.jsonl")


def plan_of(job, target):
    config = config_of(job.workload.shape or SHORT.shape)
    (job.model / "config.json").write_text(json.dumps(config))
    stack = {"sglang": "0.5.17", "torch_memory_saver": "0.0.10"}
    return jobs.plan(shlex.join(ours.train_flags(job)), target, job.model, stack=stack)


@pytest.mark.parametrize(("workload", "side"), EVERY_SIDE)
def test_each_side_fits_an_80_gb_gpu(workload, side, tmp_path):
    plan = plan_of(job_of(tmp_path, WORKLOADS[workload], side), "h100:1")
    assert plan.runs[0].memory.fits
    assert not plan.warnings


def test_forcing_the_lengths_does_not_change_the_plan(tmp_path):
    forced = plan_of(job_of(tmp_path, LONG), "h200:1").runs[0]
    ordinary = plan_of(job_of(tmp_path, WORKLOADS["long-random"]), "h200:1").runs[0]
    assert forced.memory == ordinary.memory
    assert forced.settings.batching == ordinary.settings.batching
    assert forced.settings.resources == ordinary.settings.resources
    assert forced.engine == ordinary.engine


def test_the_short_side_has_the_choices_of_an_mi300x(tmp_path, monkeypatch):
    job = job_of(tmp_path, SHORT)
    measured = plan_of(job, "h200:1").runs[0]
    flags = ours.SIDES["short"]["ours"].replace(ours.MI300X_WORKAROUNDS, "")
    monkeypatch.setitem(ours.SIDES["short"], "ours", flags)
    amd = plan_of(job, "mi300x:1").runs[0]

    layers = measured.settings.layers
    assert layers.model_copy(update={"train_env_vars": {}}) == amd.settings.layers
    assert layers.train_env_vars.items() <= amd.trainer_env.items()
    assert measured.settings.batching == amd.settings.batching
    assert measured.settings.resources == amd.settings.resources
    assert measured.engine.module == amd.engine.module


def test_only_steps_that_have_ended_are_read(tmp_path):
    job = job_of(tmp_path, SHORT)
    rows = [
        {"rollout/step": 0, "rollout/response_lengths": 256, "rollout/raw_reward": 0.5},
        {"perf/step": 0, "perf/step_time": 3, "perf/rollout_time": 2},
        {"rollout/step": 1, "rollout/response_lengths": 256, "rollout/raw_reward": 0.7},
    ]
    text = "".join(json.dumps(row) + "\n" for row in rows) + '{"perf/step": 1, "perf/st'
    ours.run_folder(job).mkdir()
    (ours.run_folder(job) / "metrics.jsonl").write_text(text)
    assert ours.read_steps(job) == [Step(3, 128 * 256, 0.5, {"generation": 2})]


def test_a_side_is_stopped_at_the_target_reward(tmp_path):
    steps = [Step(2, 1000, 0.5), Step(3, 1000, 0.7)]
    never_ends = [sys.executable, "-c", "import signal; signal.pause()"]
    job = job_of(tmp_path, LEARNING)
    figures = runner.run_command(job, never_ends, lambda: steps, stop_at_target=True)
    assert figures["time_to_reward"] == 5


def test_a_side_that_fails_gives_no_figures(tmp_path):
    with pytest.raises(SystemExit, match="The side 'ours' failed"):
        runner.run_command(job_of(tmp_path, SHORT), ["false"], list)
