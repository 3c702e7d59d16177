import subprocess
import sys

import pytest

from rocm_rl.config.errors import UsageError
from rocm_rl.plan.build import make_plan
from rocm_rl.rocm.host import target_host
from tests import jobs

WIDE = (
    "--tensor-model-parallel-size 2 --actor-num-gpus-per-node 4 "
    "--rollout-num-gpus 4 --rollout-num-gpus-per-engine 2"
)


def actions(plan):
    return {fault.id: fault.action for fault in plan.faults}


def test_rocm_gets_its_workarounds_and_nvidia_none():
    amd, nvidia = (jobs.plan("--fully-async", target) for target in ("mi355x", "h100"))
    settings = amd.runs[0].settings
    assert settings.layers.disable_jit_fuser
    assert amd.runs[0].trainer_env["TORCHDYNAMO_DISABLE"] == "1"
    assert not nvidia.faults
    assert nvidia.runs[0].settings.batching.qkv_format == "thd"
    assert not [name for name in nvidia.runs[0].env if "HIP" in name or "DYNAMO" in name]


def test_a_users_flag_wins_with_a_warning_and_a_recipes_does_not():
    own = jobs.plan("--gradient-accumulation-fusion", "mi355x", jobs.GLM4)
    assert own.runs[0].settings.layers.gradient_accumulation_fusion
    assert "--gradient-accumulation-fusion is kept" in own.warnings[0]
    assert actions(own)["te-fused-wgrad-no-algorithm"] == "advised"
    recipe = jobs.plan("", "mi355x", jobs.GLM4, recipe=["--gradient-accumulation-fusion"])
    assert not recipe.runs[0].settings.layers.gradient_accumulation_fusion
    assert not recipe.warnings


def test_a_workaround_follows_the_stack_and_can_be_skipped():
    assert "rocm72-pause-frees-nothing" in actions(jobs.plan("--colocate", "mi355x"))
    assert "rocm72-pause-frees-nothing" not in actions(
        jobs.plan("--colocate", "mi355x", stack={"rocm": "7.0.2"})
    )
    skipped = jobs.plan("--skip-workaround dynamo-fused-cross-entropy", "mi355x")
    assert "TORCHDYNAMO_DISABLE" not in skipped.runs[0].env | skipped.runs[0].trainer_env
    with pytest.raises(UsageError, match="The nearest is dynamo-fused-cross-entropy"):
        jobs.plan("--skip-workaround dynamo-fused", "mi355x")


def test_missing_fla_blocks_on_a_gpu_alone():
    assert [
        fault.id
        for fault in jobs.plan("--optimizer-cpu-offload", "h200", jobs.QWEN35, {"fla": ""}).blocking
    ] == ["fla-not-installed"]
    assert not jobs.plan("", "cpu", jobs.QWEN35).blocking


@pytest.mark.parametrize("target", ["mi300x", "mi355x", "h200"])
@pytest.mark.parametrize("model", jobs.MODELS.values())
def test_a_gpu_plan_has_no_cpu_shim(target, model):
    plan = jobs.plan("", target, model)
    for run in (plan.runs[0], plan.self_test):
        assert run.shims == []
        assert run.engine.module == "rocm_rl.engine.fast_server"
    assert not any(
        word in plan.model_dump_json()
        for word in ('_cpu"', "CPU_ENGINE", "PYTHONPATH", "torch_native")
    )
    assert len(jobs.plan("", "cpu", model).runs[0].shims) == 2


def test_no_import_or_entry_point_brings_a_shim_in():
    """Only a plan's `shims` can. With every other module imported, torch and SGLang are intact."""
    script = """
import importlib, importlib.metadata, pkgutil, sys, torch, rocm_rl
real = torch.zeros, torch.Tensor.to, torch.cuda.current_device
for module in pkgutil.walk_packages(rocm_rl.__path__, "rocm_rl."):
    if "_cpu" not in module.name:
        importlib.import_module(module.name)
assert real == (torch.zeros, torch.Tensor.to, torch.cuda.current_device)
assert not [name for name in sys.modules if name.startswith(("sgl_kernel", "torchvision"))]
assert not [name for name in sys.modules if "rocm_rl.cluster.compat" in name and "_cpu" in name]
entry_points = importlib.metadata.distribution("rocm-rl").entry_points
assert [point.group for point in entry_points] == ["console_scripts"]
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", script], check=True)


def test_roles_get_their_own_gpus_and_engines_see_theirs_first():
    run = jobs.plan(WIDE, "mi300x").runs[0]
    assert (run.placement.trainer, run.placement.engines) == ([0, 1, 2, 3], [[4, 5], [6, 7]])
    assert run.placement.transfer == "broadcast"
    assert not run.placement.offload_trainer
    assert run.engine.env[1]["HIP_VISIBLE_DEVICES"] == "6,7,0,1,2,3,4,5"
    shared = jobs.plan(f"{WIDE} --colocate --offload-train", "h100").runs[0]
    assert (shared.placement.engines, shared.placement.transfer) == ([[0, 1], [2, 3]], "ipc")
    assert shared.placement.offload_trainer
    assert "--enable-memory-saver" in shared.engine.args


def test_the_plan_names_what_has_no_effect_and_who_shares():
    plan = jobs.plan(
        "--use-clearml --swiglu --use-kl-loss "
        """--resource '{"actor": [1, 1], "reference": [1, 1]}'"""
    )
    assert list(plan.without_effect) == ["--swiglu", "--use-clearml"]
    assert "share the trainer's GPUs" in plan.notes[0]


def test_the_self_test_keeps_the_layout_and_none_of_the_outputs():
    plan = jobs.plan(f"{WIDE} --save ckpt --use-wandb --global-batch-size 4", "mi355x")
    test, run = plan.self_test, plan.runs[0]
    assert (test.placement, test.settings.layers, test.settings.parallel) == (
        run.placement,
        run.settings.layers,
        run.settings.parallel,
    )
    assert test.miniature
    assert test.settings.rollout.num_rollout * test.settings.steps_per_rollout == 2
    assert not test.settings.checkpoints.save
    assert not test.settings.tracking.use_wandb
    assert jobs.plan("--skip-self-test", "mi355x").self_test is None


def test_a_rehearsal_keeps_the_loop_and_lists_what_it_drops():
    plan = jobs.plan(
        f"{WIDE} --rehearse --async --use-tis --sglang-speculative-algorithm EAGLE", "cpu"
    )
    settings = plan.runs[0].settings
    assert plan.scale == "rehearsal"
    assert settings.loop.max_rollouts_ahead == 1
    assert settings.algorithm.use_tis
    assert settings.parallel.tensor_model_parallel_size == 2
    assert "--sglang-speculative-algorithm EAGLE: left out" in plan.dropped
    on_one_gpu = jobs.plan(f"{WIDE} --rehearse --async", "h100:1")
    assert on_one_gpu.runs[0].placement.transfer == "broadcast"
    assert on_one_gpu.runs[0].settings.model.dtype == "bf16"


def test_a_converted_reference_gives_way_to_the_original(tmp_path):
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("release")
    plan = jobs.plan(f"--ref-load {tmp_path}")
    assert plan.runs[0].settings.model.ref_load is None
    assert "converted copy" in plan.notes[0]


def test_roles_are_laid_over_nodes():
    nodes = "--ray-address auto --actor-num-nodes 2 --rollout-num-gpus-per-engine 4"
    nodes += " --actor-num-gpus-per-node"
    run = jobs.plan(f"{nodes} 4 --rollout-num-gpus 12", "mi300x").runs[0]
    assert run.placement.trainer == [0, 1, 2, 3, 8, 9, 10, 11]
    assert run.placement.nodes == 3
    assert [engine[0] for engine in run.placement.engines] == [4, 12, 16]
    assert run.engine.env[1]["HIP_VISIBLE_DEVICES"] == "4,5,6,7,0,1,2,3"
    assert "GLOO_SOCKET_IFNAME" not in run.env
    assert len(jobs.plan(f"{nodes} 8 --colocate", "mi300x").runs[0].placement.engines) == 4
    with pytest.raises(UsageError, match="--ray-address"):
        jobs.plan("--actor-num-nodes 2", "mi300x")


def test_an_engine_has_room_for_one_request_more_than_a_rollout():
    assert (
        jobs.plan("--rollout-batch-size 16 --n-samples-per-prompt 8", "h200")
        .runs[0]
        .memory.max_running_requests
        == 129
    )


def test_the_trainers_threads_leave_cores_for_a_gpu_engine():
    host = target_host("h200:1").model_copy(update={"cores": 16})
    plan = make_plan(["--hf-checkpoint", jobs.QWEN3, *jobs.JOB.split(), "--colocate"], host, env={})
    assert plan.runs[0].trainer_env["OMP_NUM_THREADS"] == "13"


def test_the_fast_engine_is_planned_only_where_it_holds():
    def module(flags, version, target="mi355x"):
        return jobs.plan(flags, target, stack={"sglang": version}).runs[0].engine.module

    for flags in (
        "--no-fast-engine",
        "--sglang-enable-deterministic-inference",
        "--sglang-rl-on-policy-target fsdp",
    ):
        assert module(flags, "0.5.17") == "rocm_rl.engine.compat.launch"
    assert module("", "0.5.170") == "rocm_rl.engine.compat.launch"
    for flags in ("--lora-rank 8", "--lora-rank 8 --fast-engine"):
        assert module(flags, "0.5.17") == "rocm_rl.engine.fast_server"
    assert module("", "0.5.17.dev20261201+g1a2b") == "rocm_rl.engine.fast_server"
    assert "--fast-engine" in jobs.plan("--fast-engine").without_effect
    with pytest.raises(
        UsageError, match=r"needs SGLang 0\.5\.17 or 1\.0\.1, and this is 0\.5\.170"
    ):
        module("--fast-engine", "0.5.170")
    with pytest.raises(UsageError, match="deterministic"):
        module("--fast-engine --sglang-enable-deterministic-inference", "0.5.17")


def test_layers_that_a_block_leaves_out_keep_their_activations():
    def activations(flags):
        return jobs.plan(flags, "h200").runs[0].memory.trainer["activations"]

    full = "--recompute-granularity full"
    half = activations(f"{full} --recompute-method block --recompute-num-layers 18")
    assert half == pytest.approx((activations(full) + activations("")) / 2)
