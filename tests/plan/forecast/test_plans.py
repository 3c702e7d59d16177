"""The forecast as a user meets it: in a plan, from given lengths, and beside a run."""

import json
import math
import random
import re
import sys
from dataclasses import replace
from statistics import fmean, median

import pytest

from rocm_rl.config.errors import UsageError
from rocm_rl.plan.forecast.job_lengths import lengths_of
from rocm_rl.plan.model import Plan
from rocm_rl.rocm.speeds import NVIDIA
from rocm_rl.run.report import plan_text
from rocm_rl.run.report.page.run_view import RunView
from rocm_rl.run.report.page.writer import write_page
from rocm_rl.run.report.screen import Screen
from rocm_rl.run.report.time_left import TimeLeft
from tests import jobs
from tests.plan.forecast import scripts
from tests.run.report.recorded import Launch, record

fitting = scripts.load("fit_forecast")

JOB = """
    --colocate --actor-num-gpus-per-node 8 --rollout-batch-size 16 --n-samples-per-prompt 8
    --rollout-max-response-len 8192 --num-rollout 450
"""


@pytest.fixture(autouse=True)
def no_kernel_trials(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCM_RL_CACHE", str(tmp_path / "cache"))


def planned(flags="", target="mi355x:8"):
    return jobs.plan(f"{JOB} {flags}", target)


def forecast(flags="", target="mi355x:8"):
    return planned(flags, target).runs[0].forecast


def lengths(flags):
    [run] = planned(flags).runs
    return lengths_of(run.settings, run.shape)


def write_rows(folder, rows):
    folder.mkdir(exist_ok=True)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def rollout_row(rollout_id, responses, prompt):
    return {
        "rollout/step": rollout_id,
        "rollout/response_lengths": fmean(responses),
        "rollout/total_lengths": prompt + fmean(responses),
        "rollout/response_len/mean": fmean(responses),
        "rollout/response_len/median": median(responses),
        "rollout/response_len/max": max(responses),
    }


def test_the_json_has_the_range_the_parts_and_the_gpu_hours():
    stored = json.loads(planned().as_json())["runs"][0]["forecast"]
    low, high = stored["step_seconds"]
    assert low < stored["expected_seconds"] < high
    assert sum(stored["parts"].values()) == pytest.approx(stored["expected_seconds"], rel=0.01)
    for phase, (part_low, part_high) in stored["part_ranges"].items():
        assert part_low < stored["parts"][phase] < part_high
    assert stored["gpu_hours"] == [low, high]  # 450 rollouts on 8 GPUs take an hour for a second


def test_the_text_says_that_amds_constants_are_unmeasured():
    on_amd = plan_text.full_text(planned())
    assert re.search(r"\nForecast\n  a step takes about \d+ s \(\d+ to \d+\), and the job", on_amd)
    assert "bound by rollout: the longest response" in on_amd
    assert "AMD's constants are unmeasured" in on_amd
    assert "AMD's" not in " ".join(forecast(target="h200:8").basis)
    assert any(line.startswith("forecast: a step") for line in plan_text.brief_lines(planned()))


@pytest.mark.parametrize(
    ("flags", "target"),
    [("--rehearse", "mi355x:8"), ("--engine transformers", "h200:8"), ("", "mi355x:2")],
)
def test_a_job_that_it_cannot_speak_for_has_none(flags, target):
    assert forecast(flags, target) is None


def test_epochs_leave_the_gpu_hours_open():
    job = jobs.JOB.replace("--num-rollout 4", "--num-epoch 2")
    argv = f"--hf-checkpoint {jobs.QWEN3} {job}".split()
    plan = jobs.make_plan(argv, jobs.target_host("h200:8"), env={})
    assert plan.runs[0].forecast.gpu_hours is None
    assert "GPU hours" not in plan_text.full_text(plan)


def test_a_stored_plan_without_a_forecast_opens():
    stored = json.loads(planned().as_json())
    del stored["runs"][0]["forecast"], stored["runs"][0]["settings"]["forecast"]
    assert Plan.model_validate(stored).runs[0].forecast is None


@pytest.mark.parametrize("mean", [2048, 4096, 8192])
def test_known_lengths_narrow_the_range(mean):
    wide_low, wide_high = forecast().step_seconds
    low, high = forecast(f"--forecast-response-len {mean}").step_seconds
    assert wide_low <= low
    assert high <= wide_high
    assert high / low < wide_high / wide_low


def test_a_mean_prompt_is_cut_at_the_prompts_limit():
    assert lengths("--forecast-prompt-len 9999999 --rollout-max-prompt-len 700").prompt == 700
    assert lengths("--forecast-prompt-len 9999999").prompt == 40960  # the model's positions


def test_a_file_gives_the_lengths_themselves(tmp_path):
    file = tmp_path / "lengths.json"
    file.write_text("[300, 0, 100000]")
    assert lengths(f"--forecast-from {file}").responses == [1, 300, 8192]


@pytest.mark.parametrize("spread", [0.3, 1.0])
def test_an_earlier_run_gives_its_recent_lengths(tmp_path, spread):
    rng = random.Random(0)
    old = [[50] * 128] * 30
    recent = [[min(8192, rng.lognormvariate(7, spread)) for _ in range(128)] for _ in range(10)]
    write_rows(tmp_path, [rollout_row(*numbered, 90) for numbered in enumerate(old + recent)])
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"rollout/response_lengths": 1')  # the run is still writing

    found = lengths(f"--forecast-from {tmp_path}")
    responses = [length for rollout in recent for length in rollout]
    assert found.prompt == pytest.approx(90)
    assert found.mean == pytest.approx(fmean(responses), rel=0.01)
    assert found.mean_square == pytest.approx(fmean(n**2 for n in responses), rel=0.1)
    assert found.longest_of(128) == pytest.approx(fmean(map(max, recent)), rel=0.15)
    assert lengths(f"--forecast-from {tmp_path} --forecast-prompt-len 7").prompt == 7


@pytest.mark.parametrize("text", ["", "[]", "[-1]", '["7"]', "[NaN]", '{"a": 1}', None])
def test_what_holds_no_lengths_is_refused(tmp_path, text):
    path = tmp_path  # a folder that is no run's
    if text is not None:
        path = tmp_path / "lengths.json"
        path.write_text(text)
    with pytest.raises(UsageError, match="gives no lengths"):
        planned(f"--forecast-from {path}")


def test_a_missing_path_is_a_warning_since_the_plan_may_be_for_another_machine():
    plan = planned("--forecast-from /no/such/run")
    assert any("--forecast-from: there is no /no/such/run" in text for text in plan.warnings)
    assert "are assumed" in plan.runs[0].forecast.basis[0]


def test_the_report_sets_the_forecast_beside_the_measurement(tmp_path):
    plan = planned()
    record(tmp_path, Launch(until=3), plan=plan)
    rows = {row[0]: row[1:] for row in RunView(tmp_path, "run").forecast_table()}
    expected = plan.runs[0].forecast.parts["rollout"]
    assert float(rows["rollout"][0]) == pytest.approx(expected, rel=0.05)
    assert rows["rollout"][2] == "61"
    assert rows["training"][2] == "27"
    assert rows["whole step"][2] == "95"  # without the evaluation's 5 s
    write_page([tmp_path], tmp_path / "page.html")
    assert "<td>whole step</td>" in (tmp_path / "page.html").read_text()


def test_the_time_left_follows_the_steps_after_the_first(capfd):
    time_left = TimeLeft(num_rollouts=100, screen=Screen(sys.stdout))
    assert time_left.after_rollout(0, seconds=900) is None
    estimates = [time_left.after_rollout(rollout_id, 100) for rollout_id in range(1, 6)]
    assert estimates == [9800, 9700, 9600, 9500, 9400]
    first, second = capfd.readouterr().out.splitlines()
    assert first.endswith("time left  2.7 h, at 100 s each. 2 of 100 rollouts are done")
    assert "5 of 100" in second


def test_the_report_of_a_running_job_has_its_time_left(tmp_path):
    write_rows(tmp_path, [{"perf/step": 1, "perf/step_time": 60, "perf/seconds_left": 1800}])
    write_page([tmp_path], tmp_path / "page.html")
    assert "<dt>Time left</dt><dd>30 min</dd>" in (tmp_path / "page.html").read_text()


def test_the_script_finds_the_constants_that_made_a_runs_times(tmp_path):
    slower = replace(NVIDIA, layer_latency=90e-6, trainer_flops=0.2)
    (tmp_path / "plan.json").write_text(planned(target="h200:8").as_json())
    rollout = rollout_row(0, [2000] * 128, prompt=100)
    write_rows(tmp_path, [rollout, {"perf/step": 0, "perf/step_time": 1}])
    seconds = fitting.Observation.of_folder(tmp_path).forecast(slower)
    timers = {
        "perf/step": 0,
        "perf/step_time": seconds["step"],
        "perf/rollout_time": seconds["rollout"],
        "perf/actor_train_time": seconds["training"],
    }
    write_rows(tmp_path, [rollout, timers])

    observations = [fitting.Observation.of_folder(tmp_path)]
    found = fitting.fit(observations, ["layer_latency", "trainer_flops"])
    assert math.isclose(found.layer_latency, slower.layer_latency, rel_tol=0.1)
    assert math.isclose(found.trainer_flops, slower.trainer_flops, rel_tol=0.1)
