"""The kernel trials on real candidates: healthy, with injected bugs, and in a job that is then
resumed.
"""

import json
import sys

from rocm_rl.plan.build import make_plan
from rocm_rl.run.report.run_folder import RunFolder
from rocm_rl.run.report.screen import Screen
from rocm_rl.run.trials import placing
from rocm_rl.run.trials.choice import with_chosen_kernels
from tests import jobs
from tests.gpu.running import FOLDER, run

MOE = f"--hf-checkpoint {jobs.QWEN3_MOE} --colocate"
INJECTED = {
    "attention/Transformer Engine": "crash",
    "attention/our Triton kernel": "wrong",
    "experts/our Triton kernel": "hang",
}


def stored_trials(folder):
    return json.loads((folder / "kernels.json").read_text())["trials"]


def statuses(trial):
    """Return each candidate's status.

    Its process's output is printed, so that a failure shows why.
    """
    for name, candidate in trial["candidates"].items():
        print(name, candidate["status"], candidate["detail"], candidate["output"])
    return [candidate["status"] for candidate in trial["candidates"].values()]


def test_a_job_and_its_resume_train_on_the_winners():
    save = FOLDER / "trials-checkpoints"
    job = run("train", "trials", f"{MOE} --self-test --num-rollout 1 --save {save}")
    first = stored_trials(job.folder)
    assert statuses(first["attention"]) == ["correct"] * 3
    assert statuses(first["experts"]) == ["correct"] * 2
    on_te = first["attention"]["chosen"] == "Transformer Engine"
    # Transformer Engine names its kernel only if it ran.
    assert bool(job.result["attention"]) == on_te
    assert job.checks["self_test/gradient"]["status"] == "passed"

    resumed = stored_trials(run("train", "trials-resumed", f"{MOE} --load {save}").folder)
    for kind, trial in resumed.items():
        assert trial["from_cache"]
        assert trial["reason"] == "as in the checkpoint"
        assert trial["chosen"] == first[kind]["chosen"]


def test_with_a_wrong_a_crashing_and_a_hanging_candidate_another_is_picked(
    host, tmp_path, monkeypatch
):
    monkeypatch.setenv("ROCM_RL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("INJECTED", json.dumps(INJECTED))
    monkeypatch.setattr(placing, "PROGRAM", "tests.injected_candidates")
    monkeypatch.setattr(placing, "CANDIDATE_SECONDS", 45)
    lengths = "--rollout-max-prompt-len 128 --rollout-max-response-len 256"
    # Without Dynamo, as on ROCm, no healthy candidate compiles for long enough to pass for a hung
    # one.
    flags = f"{jobs.JOB} {MOE} {lengths} --full --disable-jit-fuser --no-layout-search"
    plan = make_plan(flags.split(), host)
    with RunFolder.open(FOLDER / "trials-injected") as folder:
        layers = with_chosen_kernels(plan, folder, Screen(sys.stdout)).runs[0].settings.layers

    trials = stored_trials(folder.path)
    assert statuses(trials["attention"]) == ["crashed", "correct", "wrong"]
    assert statuses(trials["experts"]) == ["correct", "hung"]
    assert layers.attention_backend == "torch"
    assert layers.moe_grouped_gemm
