import json

import pytest

from rocm_rl.config.errors import UsageError
from rocm_rl.qualify.suites.options import Options
from rocm_rl.qualify.suites.planning import plan_suite
from rocm_rl.qualify.suites.registry import all_suites, find_suites
from rocm_rl.rocm.host import target_host
from tests import jobs

SUITES = {name: suite for name, suite in all_suites().items() if suite.kind == "training"}


def plan(name, target="mi355x", host=None, **options):
    return plan_suite(
        SUITES[name], target_host(host or target), target_host(target), Options(**options)
    )


def test_the_list():
    listed = json.loads(jobs.cli("suite", "list", "--json").stdout)
    assert {row["name"]: row["gpus"] for row in listed if row["kind"] == "training"} == {
        "default-kernels": 2,
        "glm4-9b": 8,
        "glm47-flash-ckpt": 8,
        "mimo-7b-mtp": 8,
        "qwen3-30b-a3b-smoke": 8,
        "qwen3-4b-fp8": 2,
        "qwen3-4b-fsdp": 2,
        "qwen3-4b-ppo": 4,
        "qwen3-4b-smoke": 2,
        "qwen35-9b-lora": 1,
        "qwen35-9b-smoke": 6,
        "tool-use": 2,
        "vision": 4,
    }
    with pytest.raises(UsageError, match="The nearest is glm4-9b"):
        find_suites(["glm-9b"])


@pytest.mark.parametrize("target", ["mi300x", "mi355x", "h100"])
@pytest.mark.parametrize("name", SUITES)
def test_each_takes_the_gpus_that_it_declares_and_nvidia_gets_no_workaround(name, target):
    planned = plan(name, target)
    assert planned.scale == "full"
    assert not planned.blocking
    assert not planned.warnings
    assert {run.placement.slots for run in planned.runs} == {
        SUITES[name].gpus_on(planned.host.platform)
    }
    assert (
        bool({fault.id for fault in planned.faults} - {"glm-router-cache-stale"})
        == planned.host.is_amd
    )


def test_the_rocm_changes():
    for run in plan("glm47-flash-ckpt").runs:
        assert run.env["SGLANG_USE_AITER"] == "0"
        assert "--ci-disable-logprobs-checker" in run.argv
    assert "--no-gradient-accumulation-fusion" in plan("glm4-9b").runs[0].argv
    (mimo,) = plan("mimo-7b-mtp").runs
    assert (mimo.placement.trainer, mimo.placement.engines) == ([0, 1, 2, 3], [[4, 5], [6, 7]])
    assert mimo.settings.parallel.tensor_model_parallel_size == 1
    assert mimo.settings.optimizer.optimizer_cpu_offload
    assert mimo.settings.loop.async_
    assert mimo.settings.loop.update_weights_interval == 2
    assert "--disable-custom-all-reduce" in mimo.engine.args
    assert mimo.env["SGLANG_SET_CPU_AFFINITY"] == "0"
    assert mimo.env["HIP_VISIBLE_DEVICES"] == "0,1,2,3,4,5,6,7"
    assert plan("mimo-7b-mtp", "h100").runs[0].settings.resources.colocate


@pytest.mark.parametrize("name", SUITES)
def test_one_suite_leaves_attention_to_the_trial_and_the_others_test_transformer_engines(name):
    for run in plan(name, "mi300x").runs:
        is_open = name == "default-kernels" or run.settings.uses_fsdp
        assert run.settings.layers.attention_backend == (None if is_open else "auto")


def test_a_rehearsal_runs_the_rocm_variant():
    (run,) = plan("mimo-7b-mtp", host="cpu").runs
    assert run.scale == "rehearsal"
    assert run.settings.loop.async_
    assert run.settings.trains_mtp_only
    assert not plan("glm47-flash-ckpt", host="cpu").runs[0].settings.trains_mtp_only


def test_switches(monkeypatch):
    def flags(name):
        return " ".join(plan(name, "h100").runs[0].argv)

    assert all(
        part in flags("glm47-flash-ckpt")
        for part in ("--eval-prompt-data", "--exp-avg-dtype fp16", "alltoall")
    )
    for name in ("ENABLE_EVAL", "TIGHT_HOST_MEMORY", "TIGHT_DEVICE_MEMORY"):
        monkeypatch.setenv(f"MILES_TEST_{name}", "0")
    assert not any(
        part in flags("glm47-flash-ckpt") for part in ("--eval-prompt-data", "--exp-avg-dtype")
    )
    assert "--max-tokens-per-gpu 4608" in flags("glm4-9b")
    monkeypatch.setenv("MILES_TEST_USE_DEEPEP", "true")
    assert [fault.id for fault in plan("glm47-flash-ckpt").blocking] == [
        "flex-dispatcher-needs-deep-ep"
    ]
    monkeypatch.setenv("MILES_TEST_USE_DEEPEP", "maybe")
    with pytest.raises(UsageError, match="is 1 or 0"):
        flags("glm47-flash-ckpt")


@pytest.mark.parametrize("name", ["qwen3-4b-smoke", "mimo-7b-mtp"])
def test_local_models_and_data_are_used(tmp_path, name):
    from rocm_rl.models.shape import read_config

    model, data = tmp_path / SUITES[name].model.partition("/")[2], tmp_path / "dapo-math-17k.jsonl"
    model.mkdir()
    (model / "config.json").write_text(json.dumps(read_config(SUITES[name].model)))
    data.touch()
    settings = (
        plan(name, model_dir=tmp_path, data_dir=tmp_path, flags=["--lr", "0.5"]).runs[0].settings
    )
    assert (settings.model.hf_checkpoint, settings.data.prompt_data, settings.optimizer.lr) == (
        str(model),
        str(data),
        0.5,
    )


def test_a_required_gpu_fails_every_suite_and_still_writes_junit(tmp_path):
    done = jobs.cli(
        "suite",
        "run",
        "--require-gpu",
        "glm4-9b",
        "--run-dir",
        tmp_path,
        "--seed",
        "3",
        "mimo-7b-mtp",
    )
    assert done.returncode == 1
    assert 'tests="2" failures="2"' in (tmp_path / "junit.xml").read_text()
