"""What a plan does about the faults of the image's SGLang, AITER, FLA and Transformer Engine."""

import json
import shlex
from itertools import pairwise

import pytest

from rocm_rl.cli.plan import plan_command
from rocm_rl.config.settings import LoraSettings
from rocm_rl.models.shape import read_config
from rocm_rl.plan.build import make_plan
from rocm_rl.plan.serve import plan_serve
from rocm_rl.rocm.health import host_facts
from rocm_rl.rocm.host import target_host
from rocm_rl.rocm.sglang_versions import PATCHES_VARIABLE
from tests import any_models, jobs

MILES = "python train.py --colocate --hf-checkpoint"
SERVER = "python -m sglang.launch_server --model-path"
EAGLE = "--sglang-speculative-algorithm EAGLE"
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 512}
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
    assert plain.runs[0].engine.module == "rocm_rl.engine.compat.launch"
    assert patches(plain) == patches(plan)
    assert patches(jobs.plan(EAGLE, "h100", jobs.GLM47)) == {"sglang_router"}
    assert patches(jobs.plan(EAGLE, "mi355x", jobs.GLM47, {"sglang": "1.0.1"})) == {
        "sglang_rope",
        "sglang_expert_scale",
    }
    assert not patches(
        jobs.plan(f"{EAGLE} --skip-workaround eagle-silently-greedy-on-hip", "mi355x", jobs.MIMO)
    )


@pytest.mark.parametrize(
    ("state", "action", "warns"), [("patched", None, False), ("unknown", "advised", True)]
)
def test_the_installed_source_decides(state, action, warns):
    host = target_host("mi355x").model_copy(update={"facts": {"sglang_eagle": state}})
    plan = make_plan(shlex.split(f"--hf-checkpoint {jobs.MIMO} {jobs.JOB} {EAGLE}"), host, env={})
    assert (actions(plan).get("eagle-silently-greedy-on-hip"), bool(plan.warnings)) == (
        action,
        warns,
    )
    assert not patches(plan)


@pytest.mark.parametrize(
    ("command", "fault", "action"),
    [
        (
            f"{SERVER} {jobs.MIMO} --speculative-algorithm EAGLE",
            "eagle-silently-greedy-on-hip",
            "advised",
        ),
        (
            f"{SERVER} {jobs.MIMO} --speculative-algorithm EAGLE --tp 2",
            "eagle-ranks-disagree-on-hip",
            "advised",
        ),
        (
            f"{SERVER} {jobs.MIMO} --speculative-algorithm EAGLE",
            "eagle-ranks-disagree-on-hip",
            None,
        ),
        (
            f"{SERVER} {jobs.QWEN3_MOE} --lora-paths mine=/adapter",
            "expert-lora-needs-cub",
            "advised",
        ),
        (f"{MILES} {jobs.QWEN3_MOE} --lora-rank 32", "expert-lora-needs-cub", "advised"),
        (f"{SERVER} {jobs.QWEN3} --enable-lora", "expert-lora-needs-cub", None),
        (
            f"{SERVER} {jobs.QWEN3_MOE} --lora-use-virtual-experts",
            "virtual-experts-misread-up-adapter",
            "advised",
        ),
        (f"{MILES} {jobs.QWEN3}", "nextn-aiter-batch-prefill-fault", "advised"),
        (
            f"{MILES} {jobs.QWEN3} --sglang-attention-backend triton",
            "nextn-aiter-batch-prefill-fault",
            None,
        ),
        (f"{SERVER} {jobs.GLM47}", "moe-scaled-twice-on-hip", "advised"),
        (f"SGLANG_USE_AITER=0 {SERVER} {GLM5} --tp 8", "moe-scaled-twice-on-hip", "advised"),
        (f"{SERVER} {GLM5} --tp 8", "moe-scaled-twice-on-hip", None),
        (f"{MILES} {jobs.GLM47}", "glm-router-cache-stale", "advised"),
        (f"{SERVER} {jobs.GLM47}", "glm-router-cache-stale", None),
        (
            f"{MILES} {jobs.GLM47} --sglang-disable-cuda-graph",
            "aiter-moe-shuffle-lost-on-push",
            "advised",
        ),
        (
            f"{MILES} {jobs.QWEN3} --rollout-num-gpus-per-engine 2",
            "quick-reduce-quantises-rollouts",
            "applied",
        ),
        (f"{SERVER} {jobs.QWEN3} --tp 2", "quick-reduce-quantises-rollouts", None),
        (f"http_proxy=http://proxy:3128 {SERVER} {jobs.QWEN3}", "proxy-takes-loopback", "applied"),
        (
            f"http_proxy=http://proxy:3128 no_proxy=127.0.0.1 {SERVER} {jobs.QWEN3}",
            "proxy-takes-loopback",
            None,
        ),
        (
            f"{MILES} {jobs.GLM47} --tensor-model-parallel-size 2",
            "te-latent-gradients-counted-twice",
            "advised",
        ),
        (f"{MILES} {jobs.QWEN35}", "fla-tilelang-backward-on-hip", "applied"),
        (f"{MILES} {jobs.GLM47} --ci-test", "moe-unpermute-atomic-sum", "advised"),
        (
            f"{SERVER} {GLM5} --tp 8 --attention-backend triton",
            "fused-decode-mla-forward-metadata",
            "advised",
        ),
        (f"{SERVER} {jobs.GLM47} --tp 4 --ep-size 4", "ep-without-a2a-backend", None),
    ],
)
def test_others_commands_are_told(command, fault, action):
    assert actions(foreign(command)).get(fault) == action


def test_our_jobs_get_the_environment_that_they_need():
    assert (
        jobs.plan("--sglang-disable-cuda-graph", "mi300x", jobs.GLM47)
        .runs[0]
        .env["SGLANG_USE_AITER"]
        == "0"
    )
    assert "SGLANG_USE_AITER" not in jobs.plan("", "mi300x").runs[0].env
    assert jobs.plan("", "mi300x", jobs.QWEN35).runs[0].env["FLA_TILELANG"] == "0"
    wide = jobs.plan("--rollout-num-gpus-per-engine 2", "mi300x")
    assert wide.runs[0].env["ROCM_QUICK_REDUCE_QUANTIZATION"] == "NONE"


def engine_env(run):
    return run.env | run.engine.env[0]


def test_eagle_on_several_ranks_gets_one_verdict_unless_sglang_has_its_own():
    flags = f"{EAGLE} --rollout-num-gpus-per-engine 2"
    assert patches(jobs.plan(flags, "mi300x", jobs.MIMO)) == {"sglang_eagle", "sglang_eagle_ranks"}
    assert not patches(jobs.plan(flags, "mi300x", jobs.MIMO, {"sglang": "1.0.1"}))


def test_adapters_on_experts_get_their_patch_in_training_and_in_serving():
    assert patches(jobs.plan("--lora-rank 32", "mi300x", jobs.QWEN3_MOE)) == {"sglang_expert_lora"}
    assert not patches(jobs.plan("--lora-rank 32", "mi300x", jobs.QWEN3_MOE, {"sglang": "1.0.1"}))
    [server] = plan_serve(
        jobs.QWEN3_MOE,
        "mine",
        [],
        target_host("mi300x"),
        [],
        env={},
        lora=LoraSettings(lora_rank=8),
    ).runs
    assert server.env[PATCHES_VARIABLE] == "sglang_expert_lora"


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--sglang-moe-runner-backend aiter",
        "--sglang-moe-runner-backend auto",
        """--train-env-vars '{"SGLANG_USE_AITER": "0"}'""",
    ],
)
def test_an_moe_engine_keeps_aiter_and_runs_its_experts_on_triton(flags):
    [run] = jobs.plan(flags, "mi300x", jobs.QWEN3_MOE).runs
    assert "--moe-runner-backend triton" in shlex.join(run.engine.args)
    assert "SGLANG_USE_AITER" not in engine_env(run)


def test_a_glm_is_patched_to_scale_its_experts_once_only_without_aiter(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(jobs.GLM45))
    assert "sglang_expert_scale" not in patches(jobs.plan("", "mi300x", tmp_path))
    assert "sglang_expert_scale" in patches(
        jobs.plan("", "mi300x", tmp_path, env={"SGLANG_USE_AITER": "0"})
    )


def test_engines_keep_dynamo():
    [run] = jobs.plan("", "mi300x", jobs.GLM47).runs
    assert "TORCHDYNAMO_DISABLE" not in engine_env(run)
    assert run.trainer_env["TORCHDYNAMO_DISABLE"] == "1"


@pytest.mark.parametrize(
    ("vocab", "target", "is_avoided"),
    [
        (384, "mi300x", True),
        (50257, "mi300x", True),
        (16384, "mi300x", False),
        (384, "h100", False),
    ],
)
def test_only_a_small_or_unaligned_vocabulary_loses_aiters_greedy_sampler(
    tmp_path, vocab, target, is_avoided
):
    config = read_config(jobs.QWEN3) | {"vocab_size": vocab}
    (tmp_path / "config.json").write_text(json.dumps(config))
    [run] = jobs.plan("", target, tmp_path).runs
    assert ("SGLANG_DISABLE_AITER_GREEDY_SAMPLE" in engine_env(run)) == is_avoided


def test_the_self_tests_miniature_loses_aiters_greedy_sampler():
    plan = jobs.plan("--self-test", "mi300x")
    assert engine_env(plan.self_test)["SGLANG_DISABLE_AITER_GREEDY_SAMPLE"] == "1"
    assert "SGLANG_DISABLE_AITER_GREEDY_SAMPLE" not in engine_env(plan.runs[0])


@pytest.mark.parametrize(
    ("scaling", "transformers", "is_blocked"),
    [(YARN, "5.12.1", True), (YARN, "5.19.0", False), (None, "5.12.1", False)],
)
def test_olmo3_is_not_trained_with_scaled_sliding_layers(
    tmp_path, scaling, transformers, is_blocked
):
    config = any_models.config_of("olmo3").to_dict()
    del config["rope_parameters"]
    config |= {"rope_theta": 500_000, "rope_scaling": scaling}
    (tmp_path / "config.json").write_text(json.dumps(config))
    plan = jobs.plan("", "mi300x", tmp_path, stack={"transformers": transformers})
    blocking = [fault.id for fault in plan.faults if fault.action == "blocking"]
    assert ("olmo3-sliding-layers-scaled" in blocking) == is_blocked


@pytest.mark.parametrize(
    ("model_type", "target", "flags", "attention", "has_one_pool"),
    [
        ("gemma2", "mi300x", "", "triton", False),
        ("gpt_oss", "mi300x", "", "triton", True),
        ("gpt_oss", "mi300x", "--sglang-attention-backend aiter", "aiter", False),
        ("gpt_oss", "h100", "", None, True),
        ("phi3", "mi300x", "", None, False),
    ],
)
def test_sliding_windows_avoid_aiters_attention_and_their_own_pool(
    tmp_path, model_type, target, flags, attention, has_one_pool
):
    any_models.config_of(model_type).save_pretrained(tmp_path)
    args = jobs.plan(flags, target, tmp_path, stack={"sglang": "0.5.17"}).runs[0].engine.args
    assert dict(pairwise(args)).get("--attention-backend") == attention
    assert ("--disable-hybrid-swa-memory" in args) == has_one_pool


def test_only_an_engine_of_several_ranks_loses_aiters_all_gather():
    assert (
        engine_env(jobs.plan("--rollout-num-gpus-per-engine 2", "mi300x").runs[0])[
            "SGLANG_USE_AITER_AG"
        ]
        == "0"
    )
    assert "SGLANG_USE_AITER_AG" not in engine_env(jobs.plan("", "mi300x").runs[0])


@pytest.mark.parametrize(
    ("flags", "model", "attention"),
    [
        ("", jobs.QWEN3, ("thd", None)),
        ("--async", jobs.MIMO, ("thd", None)),
        ("--attention-backend auto", jobs.QWEN3, ("thd", "auto")),
        ("--attention-backend fused", jobs.QWEN3, ("thd", "fused")),
        ("--attention-backend local", jobs.QWEN35, ("thd", "local")),
        ("--qkv-format bshd --attention-backend auto", jobs.QWEN35, ("bshd", "auto")),
    ],
)
def test_no_workaround_chooses_the_trainers_attention(flags, model, attention):
    settings = jobs.plan(flags, "mi300x", model).runs[0].settings
    assert (settings.batching.qkv_format, settings.layers.attention_backend) == attention


def test_large_host_registrations_are_named_with_their_alternative():
    fault = "large-host-registration-stalls"
    assert actions(jobs.plan("--optimizer-cpu-offload", "mi300x"))[fault] == "advised"
    assert fault not in actions(
        jobs.plan("--optimizer-cpu-offload --optimizer-pinning allocate", "mi300x")
    )


@pytest.mark.parametrize(
    ("device", "nodes", "warns"),
    [("null", 2, True), ("infiniband/uverbs0", 2, False), ("null", 1, False)],
)
def test_a_job_that_spans_nodes_warns_without_rdma(tmp_path, device, nodes, warns):
    (tmp_path / "dev" / device).parent.mkdir(parents=True)
    (tmp_path / "dev" / device).touch()
    host = target_host("mi300x").model_copy(update={"facts": host_facts(tmp_path, "cpu")})
    cluster = f"--ray-address auto --colocate --actor-num-nodes {nodes} --actor-num-gpus-per-node 8"
    plan = make_plan(
        shlex.split(f"--hf-checkpoint {jobs.QWEN3} {jobs.JOB} {cluster}"), host, env={}
    )
    assert any("/dev/infiniband" in warning for warning in plan.warnings) == warns


def test_flash_is_replaced_where_nothing_could_run_with_it_and_kept_elsewhere():
    ours = jobs.plan("--attention-backend flash", "mi355x")
    assert ours.runs[0].settings.layers.attention_backend is None  # so the trial chooses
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


def test_another_model_with_a_pool_for_windows_is_only_advised_against_it(tmp_path):
    config = read_config(jobs.QWEN3) | {"model_type": "mimo_v2_flash"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    plan = plan_command([*SERVER.split(), str(tmp_path)], target_host("mi300x"), [])
    assert actions(plan)["sliding-window-slots-freed-in-use"] == "advised"
    assert "--disable-hybrid-swa-memory" not in plan.runs[0].argv
