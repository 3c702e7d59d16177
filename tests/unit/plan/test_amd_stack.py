"""What a plan does about the faults of the image's SGLang, AITER, FLA and Transformer Engine."""

import shlex

import pytest

from rocm_rl.cli.plan import plan_command
from rocm_rl.config.sglang_versions import PATCHES_VARIABLE
from rocm_rl.plan.build import make_plan
from rocm_rl.rocm.host import target_host
from tests import jobs

MILES = "python train.py --colocate --hf-checkpoint"
SERVER = "python -m sglang.launch_server --model-path"
EAGLE = "--sglang-speculative-algorithm EAGLE"
GLM5 = "zai-org/GLM-5.1-FP8"


def foreign(command, target="mi355x", stack=None):
    return plan_command(shlex.split(command), target_host(target, stack), [])


def actions(plan):
    return {fault.id: fault.action for fault in plan.faults}


def patches(plan):
    runs = [plan.runs[0], plan.self_test]
    [listed] = {env.get(PATCHES_VARIABLE, "") for run in runs for env in run.engine.env}
    return set(filter(None, listed.split(",")))


def test_our_engines_patch_what_the_job_meets():
    plan = jobs.plan(EAGLE, "mi355x", jobs.GLM47)
    assert patches(plan) == {"sglang_rope", "sglang_eagle", "sglang_expert_scale", "sglang_router"}
    plain = jobs.plan(f"{EAGLE} --no-fast-engine", "mi355x", jobs.GLM47)
    assert plain.runs[0].engine.module == "rocm_rl.compat.sglang_launch" and patches(plain) == patches(plan)
    assert patches(jobs.plan(EAGLE, "h100", jobs.GLM47)) == {"sglang_router"}
    assert patches(jobs.plan(EAGLE, "mi355x", jobs.GLM47, {"sglang": "1.0.1"})) == {
        "sglang_rope",
        "sglang_expert_scale",
    }
    assert not patches(jobs.plan(f"{EAGLE} --skip-workaround eagle-silently-greedy-on-hip", "mi355x", jobs.MIMO))


@pytest.mark.parametrize(("state", "action", "warns"), [("patched", None, False), ("unknown", "advised", True)])
def test_the_installed_source_decides(state, action, warns):
    host = target_host("mi355x").model_copy(update={"facts": {"sglang_eagle": state}})
    plan = make_plan(shlex.split(f"--hf-checkpoint {jobs.MIMO} {jobs.JOB} {EAGLE}"), host, env={})
    assert (actions(plan).get("eagle-silently-greedy-on-hip"), bool(plan.warnings)) == (action, warns)
    assert not patches(plan)


@pytest.mark.parametrize(
    ("command", "fault", "action"),
    [
        (f"{SERVER} {jobs.MIMO} --speculative-algorithm EAGLE", "eagle-silently-greedy-on-hip", "advised"),
        (f"{SERVER} {jobs.GLM47}", "moe-scaled-twice-on-hip", "advised"),
        (f"SGLANG_USE_AITER=0 {SERVER} {GLM5} --tp 8", "moe-scaled-twice-on-hip", "advised"),
        (f"{SERVER} {GLM5} --tp 8", "moe-scaled-twice-on-hip", None),
        (f"{MILES} {jobs.GLM47}", "glm-router-cache-stale", "advised"),
        (f"{SERVER} {jobs.GLM47}", "glm-router-cache-stale", None),
        (f"{MILES} {jobs.GLM47} --sglang-disable-cuda-graph", "aiter-moe-shuffle-lost-on-push", "advised"),
        (f"{MILES} {jobs.QWEN3} --rollout-num-gpus-per-engine 2", "quick-reduce-quantises-rollouts", "applied"),
        (f"{SERVER} {jobs.QWEN3} --tp 2", "quick-reduce-quantises-rollouts", None),
        (f"http_proxy=http://proxy:3128 {SERVER} {jobs.QWEN3}", "proxy-takes-loopback", "applied"),
        (f"http_proxy=http://proxy:3128 no_proxy=127.0.0.1 {SERVER} {jobs.QWEN3}", "proxy-takes-loopback", None),
        (f"{MILES} {jobs.GLM47} --tensor-model-parallel-size 2", "te-latent-gradients-counted-twice", "advised"),
        (f"{MILES} {jobs.QWEN35}", "fla-tilelang-backward-on-hip", "applied"),
        (f"{MILES} {jobs.GLM47} --ci-test", "moe-unpermute-atomic-sum", "advised"),
        (f"{SERVER} {GLM5} --tp 8 --attention-backend triton", "fused-decode-mla-forward-metadata", "advised"),
        (f"{SERVER} {jobs.GLM47} --tp 4 --ep-size 4", "ep-without-a2a-backend", None),
    ],
)
def test_others_commands_are_told(command, fault, action):
    assert actions(foreign(command)).get(fault) == action


def test_our_jobs_get_the_environment_that_they_need():
    assert jobs.plan("--sglang-disable-cuda-graph", "mi300x", jobs.GLM47).runs[0].env["SGLANG_USE_AITER"] == "0"
    assert "SGLANG_USE_AITER" not in jobs.plan("", "mi300x").runs[0].env
    assert jobs.plan("", "mi300x", jobs.QWEN35).runs[0].env["FLA_TILELANG"] == "0"
    wide = jobs.plan("--rollout-num-gpus-per-engine 2", "mi300x")
    assert wide.runs[0].env["ROCM_QUICK_REDUCE_QUANTIZATION"] == "NONE"


def test_flash_is_replaced_where_nothing_could_run_with_it_and_kept_elsewhere():
    ours = jobs.plan("--attention-backend flash", "mi355x")
    assert ours.runs[0].settings.layers.attention_backend == "local"
    [warning] = ours.warnings
    assert "--attention-backend flash is replaced" in warning
    theirs = foreign(f"{MILES} {jobs.QWEN3} --attention-backend flash").runs[0].argv
    assert "--attention-backend auto" in shlex.join(theirs).partition("flash")[2]
    installed = jobs.plan("--attention-backend flash", "mi355x", stack={"flash_attn": "2.8.3"})
    assert installed.runs[0].settings.layers.attention_backend == "flash"


@pytest.mark.parametrize("model", jobs.MODELS.values())
def test_the_self_tests_miniature_keeps_what_picks_a_kernel(model):
    plan = jobs.plan("--rollout-num-gpus-per-engine 4", "mi355x", model)
    real, small = plan.runs[0].shape, plan.self_test.shape
    if real.latent:
        assert small.latent == real.latent.model_copy(update={"q_lora_rank": 128})
    else:
        assert small.head_dim == real.head_dim
    if real.delta_net:
        assert small.delta_net.linear_key_head_dim == real.delta_net.linear_key_head_dim
    if real.experts:
        assert small.experts.num_experts_per_tok == real.experts.num_experts_per_tok
        assert small.experts.moe_intermediate_size % (4 * 128) == 0
