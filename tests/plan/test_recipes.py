"""Real command lines of Miles and slime, other publishers' models, and their flags."""

import json
import shlex

import pytest
import torch
import transformers

from rocm_rl.cli.plan import plan_command
from rocm_rl.config.errors import UsageError
from rocm_rl.models.parameters import ALSO_COUNTED, known_parameters
from rocm_rl.plan.build import make_plan
from rocm_rl.plan.serve import plan_serve
from rocm_rl.rocm.host import GIB, target_host
from tests import jobs

# In billions, from each model's card.
PUBLISHED = {
    "gpt-oss-20b": 21,
    "gpt-oss-120b": 117,
    "Llama-4-Maverick-17B-128E-Instruct": 400,
    "Mixtral-8x7B-v0.1": 46.7,
    "MiniMax-M2.5": 229,
    "Kimi-K2.5": 1000,
    "MiMo-V2-Flash": 309,
    "DeepSeek-V4-Flash-FP8": 284,
    "Qwen3-235B-A22B": 235,
}
BY_CARD = {
    "gpt_oss",
    "llama4",
    "minimax_m2",
    "kimi_k25",
    "mimo_v2_flash",
    "deepseek_v4",
    "deepseek_ref",
}


def test_most_recipes_plan_unchanged(monkeypatch):
    folder = jobs.public_data("recipes")
    monkeypatch.chdir(folder)
    accepted = []
    for recipe in map(json.loads, (folder / "recipes.jsonl").read_text().splitlines()):
        argv = (
            ["--async", *recipe["argv"]] if recipe["entry"] == "train_async.py" else recipe["argv"]
        )
        try:
            plan = make_plan(argv, target_host("mi355x:8"), env={})
        except UsageError as refusal:
            assert "Unknown flag" not in str(refusal)
            continue
        assert "placeholder" not in plan.as_json()  # the key of W&B
        if not plan.blocking:  # the two of mixed_offload name a file that is not here
            accepted.append(recipe)
    assert len(accepted) >= 60
    assert sum(recipe["amd"] for recipe in accepted) >= 32


def served(folder):
    command = ["python", "-m", "sglang.launch_server", "--model-path", str(folder), "--tp", "8"]
    return plan_command(command, target_host("mi355x:8"), [])


@pytest.mark.parametrize("name", PUBLISHED)
def test_other_publishers_models_are_counted(name):
    plan = served(jobs.public_data("recipes") / "models" / name)
    assert plan.model.parameters == pytest.approx(PUBLISHED[name] * 1e9, rel=0.1)
    assert "does-not-fit" not in [fault.id for fault in plan.faults]


@pytest.mark.parametrize("family", sorted(set(ALSO_COUNTED) - BY_CARD))
def test_counted_families_agree_with_transformers(family):
    config = transformers.AutoConfig.for_model(
        family, **{"deepseek_v2": {"num_experts_per_tok": 6}}.get(family, {})
    )
    kind = (
        transformers.AutoModelForImageTextToText
        if "_vl" in family
        else transformers.AutoModelForCausalLM
    )
    with torch.device("meta"):
        model = kind.from_config(config)
    assert known_parameters(config.to_dict()) == pytest.approx(model.num_parameters(), rel=0.1)


def test_an_unknown_size_is_said_and_faults_are_still_named(tmp_path):
    config = {"model_type": "novel", "n_layer": 4, "n_embd": 96, "n_head": 12, "vocab_size": 1000}
    (tmp_path / "config.json").write_text(json.dumps(config))
    plan = served(tmp_path)
    assert json.loads(plan.as_json())["model"]["parameters"] is None
    assert "size of a novel model is unknown" in plan.notes[0]
    assert "heads-not-divisible" in [fault.id for fault in plan.faults]


def test_engine_groups_become_flags_or_are_refused(tmp_path):
    file = tmp_path / "engines.yaml"
    group = {
        "worker_type": "regular",
        "num_gpus": 2,
        "num_gpus_per_engine": 2,
        "overrides": {"page_size": 4},
    }
    model = {
        "name": "default",
        "server_groups": [group, group, {"worker_type": "placeholder", "num_gpus": 1}],
    }
    assert "there is no" in jobs.plan(f"--sglang-config {file}", "mi355x:8").warnings[0]
    file.write_text(json.dumps({"sglang": [model]}))
    run = jobs.plan(f"--sglang-config {file}", "mi355x:8").runs[0]
    assert run.placement.engines == [[1, 2], [3, 4]]
    assert "--page-size 4" in shlex.join(run.engine.args)
    file.write_text(
        json.dumps({"sglang": [model, model | {"name": "ref", "update_weights": False}]})
    )
    with pytest.raises(UsageError, match="a model that is not trained"):
        jobs.plan(f"--sglang-config {file}", "mi355x:8")


def test_lora_fits_qwen35_9b_on_one_80_gb_gpu_with_its_optimizer():
    flags = "--colocate --recompute-granularity full --rollout-max-response-len 8192 --use-kl-loss"
    assert jobs.plan(flags, "h100:1", jobs.QWEN35).blocking
    plan = jobs.plan(f"{flags} --lora-rank 32 --offload-rollout", "h100:1", jobs.QWEN35)
    trainer = plan.runs[0].memory.trainer
    assert not plan.blocking
    assert trainer["optimizer"]
    assert not trainer["reference"]
    assert sum(trainer.values()) < 30 * GIB
    assert any("without it" in note for note in plan.notes)
    assert "--enable-weights-cpu-backup" in plan.runs[0].engine.args


def test_serve_takes_the_workarounds_and_patches_at_its_start():
    plan = plan_serve(
        jobs.GLM47,
        "mine",
        ["--tp", "2"],
        target_host("mi355x:8"),
        [],
        env={"SGLANG_USE_AITER": "0"},
    )
    [run] = plan.runs
    assert run.argv[2] == "rocm_rl.engine.compat.launch"
    assert "sglang_expert_scale" in run.env["ROCM_RL_SGLANG_PATCHES"]
    assert {fault.id: fault.action for fault in plan.faults}["moe-scaled-twice-on-hip"] == "applied"
    with pytest.raises(UsageError, match="cannot be passed through"):
        plan_serve(jobs.GLM47, "mine", ["--host", "0.0.0.0"], target_host("mi355x:8"), [])
