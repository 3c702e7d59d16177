"""Kernel trials: the runner on real child processes, the choice, the cache, and what a resume
keeps.
"""

import json
import sys

import psutil
import pytest

from rocm_rl.cluster.candidate_processes import Measurement, measure_all
from rocm_rl.config.errors import RunError
from rocm_rl.run.report.run_folder import RunFolder
from rocm_rl.run.report.screen import Screen
from rocm_rl.run.trials import choice, placing
from rocm_rl.trainer.checkpoint import store
from tests import jobs

PROGRAM = "tests.run.scripted_candidates"
TE, TORCH, OURS = "Transformer Engine", "torch's flash kernel", "our Triton kernel"


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCM_RL_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(jobs.ROOT)


@pytest.fixture
def choose(tmp_path, capfd):
    """Return a function from a plan to the plan with its kernels.

    Its `folder` is the run folder.
    """

    def chosen(plan):
        with RunFolder.open(chosen.folder) as folder:
            return choice.with_chosen_kernels(plan, folder, Screen(sys.stdout))

    chosen.folder = tmp_path / "run"
    return chosen


@pytest.fixture
def outcomes(monkeypatch):
    """Give each candidate's time or failure here, and no process is started.

    `calls` counts the trials that ran.
    """

    class Outcomes(dict):
        calls = 0

    given = Outcomes({TE: 3.0, TORCH: 2.0, OURS: 1.0})

    def measured(name):
        outcome = given[name]
        return (
            outcome
            if isinstance(outcome, Measurement)
            else Measurement(status="correct", seconds=outcome)
        )

    def measure(trials, run, logs, screen):
        given.calls += len(trials)
        return {trial.kind: {name: measured(name) for name in trial.candidates} for trial in trials}

    monkeypatch.setattr(choice, "measure_on_trainer_gpu", measure)
    return given


def backend(plan):
    return plan.runs[0].settings.layers.attention_backend


def has_ended(pid):
    try:
        psutil.Process(pid).wait(0)
    except psutil.TimeoutExpired:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        pass
    return True


def test_each_kind_of_failure_costs_only_its_own_candidate(tmp_path):
    script = {
        "a": "no import",
        "b": "raise",
        "c": "out of memory",
        "d": "crash",
        "e": "hang",
        "f": 0.25,
    }
    env = {"SCRIPT": json.dumps(script), "PID_FILE": str(tmp_path / "pids")}
    measured = measure_all(PROGRAM, {name: [name] for name in script}, env, seconds=1.5)

    assert [one.status for one in measured.values()] == [
        "failed",
        "failed",
        "failed",
        "crashed",
        "hung",
        "correct",
    ]
    assert [name for name, one in measured.items() if one.is_transient] == ["a", "c"]
    assert measured["b"].detail == "ValueError: No dot product attention backend is available"
    assert "Memory access fault" in measured["d"].output
    assert measured["f"].seconds == 0.25
    assert [has_ended(int(pid)) for pid in (tmp_path / "pids").read_text().split()] == [True, True]


def test_the_job_and_its_self_test_get_the_candidate_that_survives(choose, monkeypatch, capfd):
    monkeypatch.setattr(placing, "PROGRAM", PROGRAM)
    monkeypatch.setenv("SCRIPT", json.dumps({TE: "wrong", TORCH: 0.004, OURS: "crash"}))
    plan = choose(jobs.plan("", "mi300x"))

    assert backend(plan) == "torch"
    assert plan.self_test.settings.layers.attention_backend == "torch"
    stored = json.loads((choose.folder / "kernels.json").read_text())["trials"]["attention"]
    assert stored["flags"] == "--attention-backend torch"
    assert [one["status"] for one in stored["candidates"].values()] == [
        "wrong",
        "correct",
        "crashed",
    ]
    assert (
        "torch's flash kernel 4.00 ms; our Triton kernel crashed (Aborted)"
        in capfd.readouterr().out
    )


@pytest.mark.parametrize(
    ("times", "winner"),
    [
        ((3, 2, 1), "triton"),
        ((3, 1, 2), "torch"),
        ((1, 2, 3), "auto"),
        ((1.01, 1, 1), "auto"),
        ((1.1, 1, 1), "torch"),
    ],
)
def test_the_fastest_wins_and_the_vendors_wins_a_tie(times, winner, choose, outcomes):
    outcomes.update(zip((TE, TORCH, OURS), times, strict=True))
    assert backend(choose(jobs.plan("", "mi300x"))) == winner


@pytest.mark.parametrize(("te_seconds", "on_te"), [(0.5, True), (2.0, False)])
def test_experts_have_a_trial_of_their_own(te_seconds, on_te, choose, outcomes):
    outcomes[TE] = te_seconds
    plan = choose(jobs.plan("--attention-backend fused", "mi300x", jobs.QWEN3_MOE))
    assert plan.runs[0].settings.layers.moe_grouped_gemm is on_te
    assert plan.self_test.settings.layers.moe_grouped_gemm is on_te
    assert backend(plan) == "fused"


def test_timings_decide_nothing_in_deterministic_mode(choose, outcomes):
    outcomes[TE] = Measurement(status="wrong")
    assert backend(choose(jobs.plan("--deterministic-mode", "mi300x"))) == "torch"


@pytest.mark.parametrize(
    ("gib", "winner"), [((64, 0, 0), "torch"), ((0, 64, 64), "auto"), ((64, 64, 64), "auto")]
)
def test_a_kernel_that_takes_far_more_memory_than_planned_loses_if_another_fits(
    gib, winner, choose, outcomes
):
    for seconds, (name, peak) in enumerate(zip((TE, TORCH, OURS), gib, strict=True), 1):
        outcomes[name] = Measurement(status="correct", seconds=seconds, peak_bytes=peak << 30)
    assert backend(choose(jobs.plan("", "mi300x"))) == winner


def test_a_cpu_job_starts_no_trial(choose, outcomes):
    choose(jobs.plan("", "cpu", jobs.QWEN3_MOE))
    assert outcomes.calls == 0
    assert not (choose.folder / "kernels.json").exists()


def test_a_second_job_reads_the_cache_whatever_its_learning_rate(choose, outcomes):
    choose(jobs.plan("", "mi300x"))
    outcomes[TE] = 0.1
    assert backend(choose(jobs.plan("--lr 3e-6 --seed 7", "mi300x"))) == "triton"
    assert outcomes.calls == 1


@pytest.mark.parametrize(
    "change",
    [
        {"target": "mi325x"},
        {"stack": {"te": "2.6.0"}},
        {"model": jobs.MIMO},
        {"flags": "--rollout-max-response-len 9000"},
        {"flags": "--lora-rank 8"},
        {"flags": """--train-env-vars '{"NVTE_CK_USES_BWD_V3": "0"}'"""},
    ],
)
def test_another_gpu_version_or_shape_is_measured_anew(change, choose, outcomes):
    choose(jobs.plan("", "mi300x"))
    choose(jobs.plan(**{"target": "mi300x"} | change))
    assert outcomes.calls == 2


def test_a_damaged_cache_file_and_a_passing_failure_are_measured_anew(choose, outcomes, tmp_path):
    plan = jobs.plan("", "mi300x")
    choose(plan)
    [file] = (tmp_path / "cache/trials").glob("attention-*")
    file.write_text("{")
    outcomes[OURS] = Measurement(status="failed", is_transient=True)
    assert backend(choose(plan)) == "torch"
    outcomes[OURS] = 1.0
    assert backend(choose(plan)) == "triton"


def test_with_no_correct_candidate_sdpa_serves_and_if_that_fails_too_the_job_stops(
    choose, outcomes
):
    hung = Measurement(status="hung", detail="no result after 120 s")
    outcomes.update(dict.fromkeys([*outcomes, "torch's SDPA"], hung))
    assert backend(choose(jobs.plan("", "mi300x"))) == "sdpa"
    with pytest.raises(RunError, match=r"Transformer Engine hung \(no result after 120 s\)"):
        choose(jobs.plan("--qkv-format bshd", "mi300x"))
    assert (choose.folder / "kernels.json").exists()


@pytest.mark.parametrize(
    ("te", "flags", "winner"),
    [
        (3.0, "", "auto"),
        (Measurement(status="wrong"), "", "triton"),
        (3.0, "--attention-backend local", "triton"),
    ],
    ids=["it is slower here", "it is wrong here", "a flag wins"],
)
def test_a_resume_keeps_its_checkpoints_kernel(te, flags, winner, choose, outcomes, tmp_path):
    checkpoint = tmp_path / "iter_0000000"
    checkpoint.mkdir()
    (checkpoint / store.MANIFEST).touch()
    (checkpoint / "run.json").write_text(
        '{"kernels": {"attention_backend": "auto", "moe_grouped_gemm": null}}'
    )
    outcomes[TE] = te
    assert backend(choose(jobs.plan(f"--load {checkpoint} {flags}", "mi300x"))) == winner


def test_a_trials_rate_refines_the_forecasts_of_later_plans(choose, outcomes):
    flags = """--colocate --actor-num-gpus-per-node 1 --rollout-batch-size 8 --no-share-prompts
        --rollout-max-response-len 3584 --forecast-response-len 3584 --max-tokens-per-gpu 16384
        --recompute-granularity full"""

    def planned(target="mi300x:1"):
        return jobs.plan(flags, target)

    before = planned()
    outcomes.update({TE: 0.09, TORCH: 0.12, OURS: 0.15})
    choose(before)
    after = planned()
    # A step takes 32 samples through 36 layers, and the trial timed 4 samples in one layer.
    layers_seconds = 32 / 4 * 36 * 0.09
    assert layers_seconds < after.runs[0].forecast.parts["training"] < 1.15 * layers_seconds
    assert before.runs[0].forecast.parts["training"] < layers_seconds / 2
    assert "kernel trials" in " ".join(after.runs[0].forecast.basis)
    assert after.runs[0].argv == before.runs[0].argv
    assert "kernel trials" not in " ".join(planned("mi355x:1").runs[0].forecast.basis)
