import json
import os
import shlex
import subprocess
import sys

import pytest

from rocm_rl.cli.plan import plan_command
from rocm_rl.rocm.host import target_host
from rocm_rl.run.report.plan_text import full_text
from tests import jobs

MILES, SERVER = "python train.py --hf-checkpoint", "python -m sglang.launch_server --model-path"
GLM5 = "zai-org/GLM-5.1-FP8"


def planned(command, target="mi355x", stack=None, skipped=()):
    return plan_command(shlex.split(command), target_host(target, stack), list(skipped))


def actions(command, *where):
    return {fault.id: fault.action for fault in planned(command, *where).faults}


def test_the_corrected_command_keeps_what_we_do_not_know_and_is_safely_quoted(monkeypatch):
    monkeypatch.setenv("NVTE_FLASH_ATTN", "0")
    odd = ["--wandb-note", "a b; $(touch x) 'c'", "--advantage-estimator", "gspo"]
    plan = planned(f"{MILES} /root/models/GLM-Z1-9B-0414 {shlex.join(odd)}")
    run = plan.runs[0]
    assert run.argv[:8] == [*MILES.split(), "/root/models/GLM-Z1-9B-0414", *odd]
    assert "--no-gradient-accumulation-fusion" in run.argv
    assert run.env["TORCHDYNAMO_DISABLE"] == "1"
    shown = shlex.split(full_text(plan).split("Command\n")[1].splitlines()[0])
    assert shown[:3] == ["env", "-u", "NVTE_FLASH_ATTN"]
    assert shown[-len(run.argv) :] == run.argv

    again = planned(
        shlex.join([*(f"{name}={value}" for name, value in run.env.items()), *run.argv])
    )
    assert again.runs[0].argv == run.argv


def test_an_images_preset_yields_and_the_users_own_variable_wins(monkeypatch):
    monkeypatch.setenv("SGLANG_USE_AITER", "1")
    assert planned(f"{SERVER} {jobs.GLM47}").runs[0].env == {"SGLANG_USE_AITER": "0"}
    own = planned(f"SGLANG_USE_AITER=1 {SERVER} {jobs.GLM47}")
    assert own.runs[0].env == {"SGLANG_USE_AITER": "1"}
    assert "is kept" in own.warnings[0]
    assert not planned(f"{SERVER} {jobs.GLM47}", skipped=["aiter-breaks-graph-capture"]).runs[0].env
    assert not actions(f"{SERVER} {jobs.GLM47}", "h100")


def test_a_job_on_an_unpatched_sglang_is_told_of_the_lost_log_prob():
    fault = "first-log-prob-lost-on-retraction"
    assert actions(f"{MILES} {jobs.QWEN3}", "h100")[fault] == "advised"
    assert fault not in actions(f"{MILES} {jobs.QWEN3}", "h100", {"sglang": "1.0.1"})


def test_a_hybrid_model_on_an_unpatched_sglang_is_told_of_the_stale_state():
    fault = "stale-recurrent-state-cached"
    hybrid = f"{MILES} {jobs.QWEN35}"
    assert actions(hybrid, "h100")[fault] == "advised"
    assert fault not in actions(hybrid, "h100", {"sglang": "1.0.1"})
    assert fault not in actions(f"{hybrid} --sglang-disable-radix-cache", "h100")
    assert fault not in actions(f"{MILES} {jobs.QWEN3}", "h100")


@pytest.mark.parametrize(
    ("command", "fault", "action", "harmless"),
    [
        (
            f"{SERVER} {GLM5} --tp 8 --ep-size 8",
            "ep-without-a2a-backend",
            "blocking",
            "--moe-a2a-backend mori",
        ),
        (f"{SERVER} {GLM5} --tp 6", "heads-not-divisible", "blocking", "--tp 8"),
        (f"{SERVER} {GLM5} --tp 16", "too-few-gpus", "blocking", "--nnodes 2"),
        (f"{SERVER} {GLM5} --tp 2", "does-not-fit", "blocking", "--tp 4"),
        (
            f"{SERVER} {GLM5} --tp 8 --kv-cache-dtype fp8_e4m3",
            "shared-expert-fusion-fp8-kv",
            "advised",
            "--disable-shared-experts-fusion",
        ),
        (
            f"{SERVER} {GLM5} --tp 8 --moe-a2a-backend mori",
            "mori-dispatch-tokens-below-prefill",
            "advised",
            "--chunked-prefill-size 4096",
        ),
        (
            f"{SERVER} {jobs.QWEN3} --enable-deterministic-inference",
            "deterministic-inference-picks-fa3",
            "applied",
            "--attention-backend aiter",
        ),
        (
            f"{MILES} {jobs.QWEN3} --tensor-model-parallel-size 3",
            "heads-not-divisible",
            "blocking",
            "--tensor-model-parallel-size 4",
        ),
        (
            f"{MILES} {jobs.QWEN3} --actor-num-gpus-per-node 8",
            "too-few-gpus",
            "blocking",
            "--colocate",
        ),
        (
            f"HIP_VISIBLE_DEVICES=2,3 {SERVER} {jobs.QWEN3} --tp 4",
            "too-few-gpus",
            "blocking",
            "--tp 2",
        ),
        (f"sglang serve {jobs.QWEN3} --tp 8 --base-gpu-id 4", "too-few-gpus", "blocking", "--tp 4"),
        (
            f"{MILES} {jobs.GLM4} --tensor-model-parallel-size 4 --actor-num-gpus-per-node 2",
            "layout-not-divisible",
            "blocking",
            "--actor-num-gpus-per-node 4",
        ),
        (
            f"{MILES} {jobs.QWEN3} --colocate",
            "rocm72-pause-frees-nothing",
            "advised",
            "--no-offload-rollout",
        ),
        (
            f"{MILES} {jobs.MIMO} --colocate --actor-num-gpus-per-node 8",
            "rccl-8-rank-param-groups-hang",
            "advised",
            "--actor-num-gpus-per-node 4",
        ),
    ],
)
def test_conditions_hold_for_the_job_and_not_for_its_neighbour(command, fault, action, harmless):
    assert actions(command)[fault] == action
    assert fault not in actions(f"{command} {harmless}")


def test_corrections_go_into_a_submitted_jobs_runtime_env():
    given = json.dumps({"working_dir": ".", "env_vars": {"SGLANG_USE_AITER": "1"}})
    plan = planned(
        f"ray job submit --runtime-env-json={shlex.quote(given)} -- {MILES} {jobs.GLM47}"
    )
    corrected = json.loads(plan.runs[0].argv[3].partition("=")[2])
    assert corrected["working_dir"] == "."
    assert "SGLANG_USE_AITER=1 is kept" in plan.warnings[0]
    assert {"SGLANG_USE_AITER": "1", "TORCHDYNAMO_DISABLE": "1"}.items() <= corrected[
        "env_vars"
    ].items()
    assert (
        "TORCHDYNAMO_DISABLE" in planned(f"ray job submit -- {MILES} {jobs.GLM47}").runs[0].argv[3]
    )


def test_packed_input_stays_packed():
    assert "--qkv-format" not in planned(f"{MILES} {jobs.QWEN3}").runs[0].argv


def test_ray_gets_a_mask_numbered_within_rocrs(monkeypatch):
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "0,3,4,7")
    assert planned(f"{MILES} {jobs.QWEN3}").runs[0].env["HIP_VISIBLE_DEVICES"] == "0,1,2,3"


def test_a_blocked_plan_exits_1_with_its_json_and_planning_imports_no_torch():
    script = (
        "import sys; from rocm_rl.cli import main; code = main(); "
        "assert 'torch' not in sys.modules; sys.exit(code)"
    )
    flags = [
        "rocm-rl",
        "train",
        "--hf-checkpoint",
        jobs.QWEN3,
        *jobs.JOB.split(),
        "--tensor-model-parallel-size",
        "3",
    ]
    command = [sys.executable, "-c", script, "plan", "--target", "mi300x:8", "--json", "--", *flags]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ)
    assert (done.returncode, done.stderr) == (1, "")
    assert [
        fault["fix"] for fault in json.loads(done.stdout)["faults"] if fault["action"] == "blocking"
    ] == ["These do: 1, 2, 4, 8."]


def test_keys_and_tokens_are_in_no_plan():
    plan = planned(
        f"HF_TOKEN=first-secret {MILES} {jobs.QWEN3} --wandb-key second-secret --input-key prompt"
    )
    assert "secret" not in full_text(plan) + plan.as_json()
    assert "--input-key prompt" in full_text(plan)


def test_a_jobs_flags_without_the_dashes_get_the_form_that_works():
    done = jobs.cli("plan", "--target", "mi300x:8", "--hf-checkpoint", jobs.QWEN3)
    assert done.returncode == 2
    assert "--hf-checkpoint is no option" in done.stderr
    assert "-- rocm-rl train" in done.stderr
