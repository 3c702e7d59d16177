"""Planning FP8 rollouts."""

import json

import pytest

from rocm_rl.config.errors import UsageError
from rocm_rl.config.flags import parse, without
from rocm_rl.config.server_flags import ServerFlags
from rocm_rl.models.fp8 import Fp8Format
from rocm_rl.models.shape import read_config
from rocm_rl.plan.build import make_plan
from rocm_rl.plan.fp8_rollouts import partial_blocks
from rocm_rl.plan.layout import Layout
from rocm_rl.plan.search.space import LAYOUT_FLAGS, Gpus, engine_choices
from rocm_rl.rocm.host import target_host
from rocm_rl.rocm.sglang_versions import PATCHED_SERVER_MODULE
from rocm_rl.run.checks.gap_watch import GapWatch
from tests import fp8_models, jobs, tiny_models

FP8 = "--sglang-quantization fp8"
WIDTH = "--rollout-num-gpus-per-engine"


def folder_with(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


def test_a_flag_and_a_checkpoint_give_the_same_engines(tmp_path):
    checkpoint = folder_with(tmp_path, Fp8Format().added_to(read_config(jobs.QWEN3)))
    by_flag = jobs.plan(FP8, "mi300x")
    by_checkpoint = jobs.plan("", "mi300x", checkpoint)
    for plan in (by_flag, by_checkpoint):
        assert plan.runs[0].settings.algorithm.use_tis
        assert plan.runs[0].engine.fp8.block == 128
        assert plan.self_test.engine.fp8.block == 128
        assert "fp8-update-cast-by-value" in plan.avoided
    assert by_flag.runs[0].engine.args == by_checkpoint.runs[0].engine.args
    assert by_flag.runs[0].memory == by_checkpoint.runs[0].memory
    assert any("starts from the FP8 weights" in note for note in by_checkpoint.notes)
    assert not jobs.plan(f"{FP8} --no-use-tis").runs[0].settings.algorithm.use_tis


@pytest.mark.parametrize("flag", ["--no-fast-engine", "--sglang-enable-deterministic-inference"])
def test_sglangs_own_kernels_still_get_the_hooks_that_quantise(flag):
    plan = jobs.plan(f"{FP8} {flag}", "mi300x")
    assert plan.runs[0].engine.module == PATCHED_SERVER_MODULE
    assert plan.self_test.engine.module == PATCHED_SERVER_MODULE


def test_an_fp8_checkpoint_gets_the_hooks_even_without_a_trainer(tmp_path):
    checkpoint = folder_with(tmp_path, Fp8Format().added_to(read_config(jobs.QWEN3)))
    plan = jobs.plan("--no-fast-engine --debug-rollout-only", "mi300x", checkpoint)
    assert plan.runs[0].engine.module == PATCHED_SERVER_MODULE


def test_the_layers_take_half_the_memory_and_decoding_is_faster():
    bf16, fp8 = (jobs.plan(flags, "mi300x").runs[0] for flags in ("", FP8))
    embedding = 2 * 151936 * 2560
    in_layers = bf16.memory.engine["weights"] - embedding
    assert fp8.memory.engine["weights"] == pytest.approx(in_layers / 2 + embedding, rel=1e-3)
    assert fp8.memory.trainer == bf16.memory.trainer
    assert fp8.forecast.parts["rollout"] < bf16.forecast.parts["rollout"]


def test_partial_blocks_are_refused_and_each_named_fix_works():
    job = f"{FP8} --colocate --actor-num-gpus-per-node 8"
    with pytest.raises(UsageError, match="rank's experts is 192") as refusal:
        jobs.plan(f"{job} {WIDTH} 4", "mi300x:8", jobs.QWEN3_MOE)
    fixes = str(refusal.value).rpartition("Use ")[2].removesuffix(".").split(" or ")
    assert fixes == ["--sglang-ep-size 2", f"{WIDTH} 2", "--rollout-fp8-block-size 64"]
    for fix in fixes:
        assert jobs.plan(f"{job} {WIDTH} 4 {fix}", "mi300x:8", jobs.QWEN3_MOE).runs[0].engine.fp8


def test_engines_for_evaluation_need_whole_blocks_too():
    flags = (
        f"{FP8} --eval-prompt-data a a.jsonl --eval-interval 1 "
        "--eval-num-gpus 4 --eval-num-gpus-per-engine 4"
    )
    with pytest.raises(UsageError, match="Use --eval-num-gpus-per-engine 2"):
        jobs.plan(flags, "mi300x:8", jobs.QWEN3_MOE)


def test_the_search_avoids_partial_blocks():
    def widths(flags):
        run = jobs.plan(f"--colocate {flags}", "mi300x:8", jobs.QWEN3_MOE, search=True).runs[0]
        open_flags = without(parse(run.argv[2:]), LAYOUT_FLAGS)
        layout = Layout(open_flags, read_config(jobs.QWEN3_MOE), target_host("mi300x:8"))
        choices = engine_choices(layout, available=Gpus(1, 8), trainer=Gpus(1, 8))
        return [choice["rollout_num_gpus_per_engine"] for choice in choices]

    assert widths("") == [1, 2, 4, 8]
    assert widths(FP8) == [1, 2]
    assert widths(f"{FP8} --sglang-ep-size 4") == [4, 8]


def test_smollm2s_sizes_get_blocks_of_64_and_tritons_kernels(tmp_path):
    sizes = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64}
    model = folder_with(tmp_path, read_config(jobs.QWEN3) | sizes)
    plan = jobs.plan(FP8, "mi300x", model)
    for run in (plan.runs[0], plan.self_test):
        assert run.engine.fp8.block == 64
        assert "--fp8-gemm-backend triton" in " ".join(run.engine.args)


@pytest.mark.parametrize("family", jobs.MODELS)
def test_the_self_tests_miniature_has_whole_blocks_at_the_jobs_width(family):
    width = {"glm4": 1, "mimo": 2, "glm4_moe_lite": 2}.get(family, 4)  # the widest that works
    flags = f"{FP8} --colocate --actor-num-gpus-per-node 4 {WIDTH} {width}"
    if "moe" in family:
        flags += f" --sglang-ep-size {width}"
    run = jobs.plan(flags, "mi355x:8", jobs.MODELS[family]).self_test
    assert not partial_blocks(run.shape, ServerFlags.of_job(run.settings), run.engine.fp8.block)


def test_aiters_experts_are_kept_only_if_asked_for():
    def runner(flags):
        run = jobs.plan(f"{FP8} {flags}", "mi355x:8", jobs.QWEN3_MOE).runs[0]
        return run.settings.engine.passthrough.get("moe_runner_backend")

    assert runner("") == ["triton"]
    assert runner("--sglang-moe-runner-backend aiter") == ["aiter"]


@pytest.mark.parametrize(
    ("flags", "stack", "words"),
    [
        ("--fp8-format e4m3", None, "FP8 training is not supported"),
        (f"{FP8} --rollout-fp8-block-size 32", None, "is 128 or 64"),
        (FP8 + " --no-fast-engine", {"sglang": "0.5.12"}, "FP8 rollouts need SGLang 0.5.17 or"),
        (f"{FP8} --sglang-load-format dummy", None, "usual loader"),
        ("--plant-fault fp8-cast-by-value", None, "needs FP8 rollouts"),
    ],
)
def test_refusals(flags, stack, words):
    with pytest.raises(UsageError, match=words):
        jobs.plan(flags, "mi300x", stack=stack)


def test_a_checkpoint_whose_scales_do_not_fit_its_config_is_refused(tmp_path):
    bf16 = tiny_models.qwen3(tmp_path / "bf16")
    fp8 = fp8_models.fp8_copy(bf16, tmp_path / "fp8", block=64)
    assert jobs.plan(f"--ref-load {bf16}", model=fp8).runs[0].engine.fp8.block == 64

    name = "model.layers.1.mlp.up_proj.weight_scale_inv"
    tiny_models.change_tensors(fp8, lambda tensors: tensors.update({name: tensors[name][:1]}))
    with pytest.raises(UsageError, match=f"no {name} with a factor for each block of 64"):
        jobs.plan(model=fp8)


@pytest.mark.parametrize(("bf16_rounding", "healthy_gap"), [(0.035, 0.15), (0.021, 0.19)])
def test_the_limit_on_the_gap_allows_for_fp8(bf16_rounding, healthy_gap):
    """The gaps are of SmolLM2 with FP8 activations too, and of a Qwen3-1.7B with random weights."""

    def warnings(flags, gap):
        watch = GapWatch(jobs.plan(flags, "mi300x").runs[0])
        return watch.warnings(gap, stale=False, measure_rounding=lambda: bf16_rounding)

    assert warnings("", healthy_gap)
    assert not warnings(FP8, healthy_gap)
    assert warnings(FP8, 0.5)


@pytest.mark.parametrize("name", ["run-qwen3-4b-fp8", "test_amd_moriep_fp8_bridge"])
def test_miles_recipes_plan_unchanged(name, monkeypatch):
    folder = jobs.public_data("recipes")
    monkeypatch.chdir(folder)
    recipes = map(json.loads, (folder / "recipes.jsonl").read_text().splitlines())
    [argv] = [recipe["argv"] for recipe in recipes if recipe["name"].endswith(name)]
    plan = make_plan(argv, target_host("mi355x:8"), env={})
    assert not plan.blocking
    assert plan.runs[0].engine.fp8
