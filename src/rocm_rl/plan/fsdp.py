"""Plan the FSDP backend: when it is chosen, the flags that go with it, and its rules."""

import shlex
from collections.abc import Iterator

from rocm_rl.config.flags import Flags, render, to_settings, without
from rocm_rl.config.settings import Settings
from rocm_rl.config.settings.engine import has_fp8_rollouts
from rocm_rl.config.settings.fsdp import SPLIT_FLAGS
from rocm_rl.models.families import FAMILIES, TRANSFORMERS_EQUIVALENTS
from rocm_rl.models.known_types import is_in_transformers, with_defaults
from rocm_rl.models.parameters import ALSO_COUNTED
from rocm_rl.models.shape import Config, ModelShape, is_mxfp4, shape_of, text_config
from rocm_rl.plan.model import Run
from rocm_rl.plan.parallel_rules import divisors
from rocm_rl.plan.placement import gpu_counts
from rocm_rl.plan.trainer_memory import longest_sample

# The kernel of our attention that each --attn-implementation stands for.
ATTENTION_BACKENDS = {
    "flash_attention_2": "torch",
    "triton": "triton",
    "sdpa": "sdpa",
    "eager": "sdpa",
}


def _without_split_of_megatron_recipe(flags: Flags) -> tuple[Flags, Flags]:
    """Drop the parallel sizes of a command that describes its model to Megatron, as Miles' do.

    They were chosen for another trainer, and do not change what is learnt. Return what was dropped.
    """
    if "num_layers" not in flags:
        return flags, {}
    dropped = {name: flags[name] for name in SPLIT_FLAGS if flags.get(name, 1) > 1}
    if "decoder_last_pipeline_num_layers" in flags:
        dropped["decoder_last_pipeline_num_layers"] = flags["decoder_last_pipeline_num_layers"]
    return without(flags, dropped), dropped


def with_backend(flags: Flags, shape: ModelShape) -> tuple[Flags, list[str]]:
    """Choose FSDP for a model that Megatron has no family for. Return the flags, and notes."""
    if shape.family in FAMILIES:
        return flags, []
    notes = []
    if "train_backend" not in flags:
        flags = flags | {"train_backend": "fsdp"}
        notes.append(
            f"Megatron has no family for model_type {shape.family}, "
            "so FSDP trains transformers' own model."
        )
        flags, dropped = _without_split_of_megatron_recipe(flags)
        if dropped:
            notes.append(
                f"The command is one for Megatron. Its {shlex.join(render(dropped))} is left out, "
                "since FSDP shards the model over the same GPUs."
            )
    if shape.family not in ALSO_COUNTED:
        notes.append("Memory and times are estimated as for Llama's layers at this model's sizes.")
    return flags, notes


def with_fsdp_flags(flags: Flags) -> Flags:
    """Return the flags, with those of ours that FSDP and its flags stand for."""
    flags = dict(flags)
    if flags.get("gradient_checkpointing"):
        flags.setdefault("recompute_granularity", "full")
    if flags.get("trust_remote_code"):
        flags.setdefault("sglang_trust_remote_code", [])
    if flags.get("train_backend") != "fsdp":
        return flags

    flags |= {
        "transformer_impl": "local",
        "gradient_accumulation_fusion": False,
        "share_prompts": False,
    }
    flags.pop("rematerialize_param_from_master_weight", None)
    if flags.get("ci_test"):  # it demands that passes with and without gradients round alike
        flags.setdefault("disable_jit_fuser", True)
    attention = flags.get("attn_implementation")
    if attention:
        flags.setdefault("attention_backend", ATTENTION_BACKENDS[attention])
    if attention in ("sdpa", "eager"):
        flags["qkv_format"] = "bshd"
    # No table says which tensors an engine takes, so the first weight update is the trial of that.
    if _engines_start_like_trainer(to_settings(flags)):
        flags.setdefault("check_weight_update_equal", True)
    return flags


def _engines_start_like_trainer(settings: Settings) -> bool:
    """Say whether the first weight update must restore exactly what the engines have loaded."""
    if not (settings.has_trainer and settings.has_engines):
        return False
    if settings.model.ref_load or settings.lora.lora_adapter_path:
        return False
    has_separate_draft = "speculative_draft_model_path" in settings.engine.passthrough
    return not (has_separate_draft or settings.checks.ci_disable_weight_update_checker)


def fsdp_model_problems(settings: Settings, config: Config) -> Iterator[str]:
    """Yield what keeps transformers from loading the model, as far as its config shows."""
    model_type: str = config["model_type"]
    if not is_in_transformers(TRANSFORMERS_EQUIVALENTS.get(model_type, model_type)):
        if "AutoModelForCausalLM" not in (config.get("auto_map") or {}):
            yield (
                f"Cannot train model_type {model_type}: Megatron has no family for it, and the "
                "installed transformers has no such language model. A newer release may."
            )
        elif not settings.fsdp.trust_remote_code:
            yield (
                f"model_type {model_type} is Python code that comes with the model. "
                "If you trust it, give --trust-remote-code."
            )
    is_quantized = any(part.get("quantization_config") for part in (config, text_config(config)))
    if is_quantized and not (shape_of(config).fp8 or is_mxfp4(config)):
        yield (
            "The model has a quantization_config, and of quantised weights only FP8 and MXFP4 can "
            "be read. Use its bf16 release."
        )


def window_warnings(run: Run, config: Config) -> list[str]:
    """Warn of a sliding window that samples can outgrow, and that SGLang would leave out."""
    window = text_config(config).get("sliding_window")
    on_sglang = run.settings.has_engines and run.engine.kind == "sglang"
    if not (run.settings.uses_fsdp and on_sglang and run.scale == "full" and window):
        return []
    if window >= longest_sample(run.settings, run.shape):
        return []
    text = text_config(with_defaults(config))
    if text.get("layer_types") or not text.get("sliding_window"):
        return []
    if text.get("use_sliding_window") is False:
        return []
    return [
        f"SGLang ignores a sliding_window that has no layer_types, so past {window} tokens it "
        f"samples from another model. Give --rollout-max-context-len {window}."
    ]


def fsdp_problems(settings: Settings, shape: ModelShape) -> Iterator[str]:
    if not settings.uses_fsdp:
        return
    gpus, _ = gpu_counts(settings)
    replicas = settings.fsdp.dp_replicate_size
    if gpus % replicas:
        yield (
            f"--dp-replicate-size {replicas} does not divide the trainer's {gpus} GPUs. "
            f"These do: {', '.join(map(str, divisors(gpus)))}."
        )
    if has_fp8_rollouts(settings) and shape.family not in FAMILIES:
        yield "FP8 rollouts need a model of one of Megatron's families. Use bf16 weights."
