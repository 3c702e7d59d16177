"""The plan of a job on FSDP: when it is chosen, what it refuses, its memory and its miniatures."""

import json

import pytest
import torch
import transformers

from rocm_rl.config.errors import UsageError
from rocm_rl.models import pretrained
from rocm_rl.models.miniature.shrink import VOCAB, shrink_config
from rocm_rl.models.parameters import text_parameters
from rocm_rl.models.shape import read_config, shape_of
from tests import jobs

MISTRAL_7B = {
    "model_type": "mistral",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
}
EXPERTS = {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
OWN_CODE = {"model_type": "novel", "auto_map": {"AutoModelForCausalLM": "novel.Novel"}}
ON_EIGHT = "--colocate --actor-num-gpus-per-node 8"


def model_folder(folder, **changes):
    (folder / "config.json").write_text(json.dumps(MISTRAL_7B | changes))
    return folder


def test_the_plan_picks_fsdp_only_without_a_family_and_says_so(tmp_path):
    plan = jobs.plan("--colocate", "mi300x:8", model_folder(tmp_path, **EXPERTS), search=True)
    [run] = plan.runs
    assert run.settings.uses_fsdp
    assert "Megatron has no family for model_type mixtral" in plan.notes[0]
    assert not plan.blocking
    assert run.settings.parallel.model_ranks == 1
    assert run.settings.parallel.expert_model_parallel_size == 1
    assert run.forecast
    assert run.settings.checks.compares_weights
    assert plan.self_test.settings.uses_fsdp
    assert not jobs.plan().runs[0].settings.uses_fsdp


@pytest.mark.parametrize(
    ("flags", "changes", "message"),
    [
        ("--tensor-model-parallel-size 2", {}, "tensor-model-parallel-size. That needs .*megatron"),
        ("--pipeline-model-parallel-size 2", {}, "FSDP does not support --pipeline"),
        ("--context-parallel-size 2", {}, "FSDP does not support --context"),
        ("--expert-model-parallel-size 2", EXPERTS, "FSDP does not support --expert"),
        ("--use-rollout-routing-replay", EXPERTS, "FSDP does not support --use-rollout-routing"),
        ("--enable-mtp-training", {}, "FSDP does not support --enable-mtp"),
        ("--dp-replicate-size 3", {}, "These do: 1, 2, 4, 8"),
        ("--sglang-quantization fp8", {}, "FP8 rollouts need a model of one of Megatron's"),
        ("--train-backend megatron", {}, "--train-backend fsdp trains any model"),
        ("", {"model_type": "novel"}, "transformers has no such language model"),
        ("", OWN_CODE, "If you trust it, give --trust-remote-code"),
        ("--sglang-trust-remote-code", OWN_CODE, "give --trust-remote-code"),
        ("", {"quantization_config": {"quant_method": "awq"}}, "only FP8 and MXFP4"),
    ],
)
def test_refusals(flags, changes, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        jobs.plan(f"{ON_EIGHT} {flags}", "mi300x:8", model_folder(tmp_path, **changes))


def test_a_megatron_recipe_loses_its_split_only_if_the_plan_picks_fsdp(tmp_path):
    recipe = f"{ON_EIGHT} --num-layers 32 --window-size 4096,0 --tensor-model-parallel-size 4"
    plan = jobs.plan(recipe, "mi300x:8", model_folder(tmp_path))
    assert plan.runs[0].settings.parallel.model_ranks == 1
    assert "--tensor-model-parallel-size 4 is left out" in plan.notes[1]
    with pytest.raises(UsageError, match="FSDP does not support --tensor"):
        jobs.plan(f"{recipe} --train-backend fsdp", "mi300x:8", tmp_path)
    with pytest.raises(UsageError, match="--window-size 4096,0 contradicts the model"):
        jobs.plan("--window-size 4096,0")


def test_a_window_that_sglang_ignores_is_warned_of(tmp_path):
    def warnings(flags, **changes):
        return jobs.plan(
            f"{ON_EIGHT} {flags}", "h200:8", model_folder(tmp_path, **changes)
        ).warnings

    long_responses = "--rollout-max-response-len 8192"
    [warning] = warnings(long_responses)
    assert "Give --rollout-max-context-len 4096" in warning
    assert not warnings("--rollout-max-response-len 4000 --rollout-max-context-len 4096")
    assert not warnings(long_responses, model_type="gemma2")


def test_trusted_code_reaches_the_engines_and_the_miniature(tmp_path):
    [run] = jobs.plan(
        "--rehearse --trust-remote-code", model=model_folder(tmp_path, **OWN_CODE)
    ).runs
    assert "--trust-remote-code" in run.engine.args
    assert run.miniature["auto_map"] == {"AutoModelForCausalLM": f"{tmp_path}--novel.Novel"}


@pytest.mark.parametrize(
    ("model_type", "miniature_type"), [("qwen2_5_vl", "qwen3_5"), ("mistral3", "mistral")]
)
def test_a_vision_model_on_text_has_a_miniature(model_type, miniature_type, tmp_path):
    """Qwen2.5-VL's text part is no language model of its own, so another model stands in."""
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    [run] = jobs.plan("--rehearse", model=tmp_path).runs
    assert run.miniature["model_type"] == miniature_type


def test_a_known_model_cannot_bring_code_into_its_miniature():
    """transformers has no language model of the text part's type, so that code would run."""
    text = MISTRAL_7B | OWN_CODE | {"model_type": "qwen2_vl_text"}
    miniature = shrink_config({"model_type": "qwen2_vl", "text_config": text}, 1, 1, 1, 1)
    assert "auto_map" not in miniature


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation"])
def test_a_config_does_not_choose_the_attention_kernel(key, tmp_path):
    """Some published configs name a package that need not be installed."""
    config = pretrained.parse_config(tmp_path, MISTRAL_7B | {key: "flash_attention_2"})
    with torch.device("meta"):
        model = pretrained.new_model(config, torch.bfloat16)
    assert model.config._attn_implementation == "sdpa"


def test_the_state_is_sharded_over_each_copys_gpus(tmp_path):
    model = model_folder(tmp_path)

    def state_bytes(flags):
        parts = jobs.plan(f"{ON_EIGHT} {flags}", "mi300x:8", model).runs[0].memory.trainer
        return parts["weights"] + parts["gradients"] + parts["optimizer"]

    parameters = text_parameters(shape_of(MISTRAL_7B))
    assert parameters == pytest.approx(7.24e9, rel=1e-3)  # from the model's card
    assert state_bytes("") == pytest.approx(16 * parameters / 8)
    assert state_bytes("--dp-replicate-size 2") == pytest.approx(16 * parameters / 4)
    assert state_bytes("--optimizer-cpu-offload") == pytest.approx(8 * parameters / 8)
    assert state_bytes("--lora-rank 8") == pytest.approx(2 * parameters / 8, rel=0.05)
    assert state_bytes("--fsdp-cpu-offload") == 0


def test_lora_may_name_any_module_and_engines_get_no_adapter(tmp_path):
    flags = f"{ON_EIGHT} --lora-rank 8 --target-modules c_attn"
    [run] = jobs.plan(flags, "mi300x:8", model_folder(tmp_path)).runs
    assert "--enable-lora" not in run.engine.args


def test_gpt_oss_is_planned_with_its_experts_in_bf16():
    model = jobs.public_data("recipes") / "models/gpt-oss-20b"
    plan = jobs.plan(ON_EIGHT, "mi300x:8", model)
    assert not plan.blocking
    assert plan.runs[0].memory.engine["weights"] == pytest.approx(2 * 21e9, rel=0.05)


def test_on_a_cpu_sglang_does_not_choose_its_expert_kernel(tmp_path):
    engine = jobs.plan(model=model_folder(tmp_path, **EXPERTS)).runs[0].engine
    assert "--moe-runner-backend triton" in " ".join(engine.args)


def test_a_smaller_micro_batch_is_preferred_to_recomputation(tmp_path):
    sizes = {"hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 16}
    model = model_folder(tmp_path, **sizes, num_hidden_layers=28, head_dim=128)
    flags = "--colocate --rollout-batch-size 16 --rollout-max-response-len 8192"
    settings = jobs.plan(flags, "h200:1", model).runs[0].settings
    assert settings.layers.recompute_granularity is None
    assert settings.batching.max_tokens_per_gpu > 12000


def test_flags_of_the_other_backend_are_reported():
    on_fsdp = jobs.plan("--train-backend fsdp --overlap-grad-reduce --gradient-checkpointing")
    assert list(on_fsdp.without_effect) == ["--overlap-grad-reduce"]
    assert on_fsdp.runs[0].settings.layers.recompute_granularity == "full"
    assert list(jobs.plan("--attn-implementation sdpa").without_effect) == ["--attn-implementation"]


@pytest.mark.parametrize(
    "model_type", ["gpt2", "gemma3", "phi3", "gpt_oss", "falcon_h1", "mamba2", "opt", "llama4"]
)
def test_a_miniature_is_small_and_has_each_kind_of_layer(model_type, tmp_path):
    real = transformers.AutoConfig.for_model(model_type)
    real.save_pretrained(tmp_path)
    config = pretrained.parse_config(tmp_path, shrink_config(read_config(str(tmp_path))))
    kinds = getattr(real.get_text_config(), "layer_types", None) or []
    assert set(getattr(config, "layer_types", None) or []) == set(kinds)
    model = pretrained.new_model(config, torch.float32)
    assert model.num_parameters() < 3e7
    assert model(input_ids=torch.arange(12)[None], use_cache=False).logits.shape == (1, 12, VOCAB)
