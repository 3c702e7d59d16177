"""The workloads of `scripts/check_forecast.py`, against their steps as measured on one H200."""

import importlib
import json
import math

import pytest

from rocm_rl.plan.build import make_plan
from rocm_rl.rocm.host import target_host
from tests import jobs
from tests.plan.forecast import scripts

# Each token ends a long response with the same chance, so these are quantiles of an exponential.
LONG_LENGTHS = [min(4096, math.ceil(-1060 * math.log((i + 0.5) / 288))) for i in range(288)]
MEASURED = {  # the responses' lengths, and the seconds of a step
    "dense": ([768], 4.07),
    "moe": ([1024], 2.54),
    "lora": ([512], 2.98),
    "short": ([96], 1.65),
    "long": (LONG_LENGTHS, 9.64),
}


@pytest.mark.parametrize("workload", MEASURED)
def test_a_step_is_forecast_within_20_percent(workload, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(jobs.ROOT / "scripts")
    check_forecast = importlib.import_module("check_forecast")
    shape, _ = check_forecast.WORKLOADS[workload]
    lengths, seconds = MEASURED[workload]
    config = scripts.load("random_model").config_of(shape)
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "lengths.json").write_text(json.dumps(lengths))

    flags = check_forecast.job_flags(workload, tmp_path)
    flags += ["--forecast-from", str(tmp_path / "lengths.json"), "--forecast-prompt-len", "128"]
    [run] = make_plan(flags, target_host("h200:1"), env={}).runs
    assert run.forecast.expected_seconds == pytest.approx(seconds, rel=0.2)
