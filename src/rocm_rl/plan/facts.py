"""Describe a job as the flat facts that the fault catalogue's conditions test."""

from collections.abc import Mapping
from typing import Any

from rocm_rl.config import flags as flag_io
from rocm_rl.config.flags import Flags
from rocm_rl.config.server_flags import ServerFlags
from rocm_rl.models.shape import ModelShape
from rocm_rl.plan.placement import gpu_counts

Facts = dict[str, Any]

MORI_TOKENS_VARIABLE = "SGLANG_MORI_NUM_MAX_DISPATCH_TOKENS_PER_RANK"
DEFAULT_MORI_TOKENS = 4096


def _prefixed(prefix: str, values: Mapping[str, Any]) -> Facts:
    """Return the values as facts. A flag's words become one string, and no words become True."""
    facts = {}
    for name, value in values.items():
        if isinstance(value, list):
            value = " ".join(map(str, value)) or True
        facts[f"{prefix}.{name}"] = value
    return facts


def _engine_facts(shape: ModelShape, server: ServerFlags, env: Mapping[str, str]) -> Facts:
    mori_text = env.get(MORI_TOKENS_VARIABLE, "")
    mori_tokens = int(mori_text) if mori_text.isdecimal() else DEFAULT_MORI_TOKENS
    expert_tp = max(1, server.tp // server.number("ep_size", 1))
    facts: Facts = {
        "tp": server.tp,
        "graphs": "disable_cuda_graph" not in server and "disable_decode_cuda_graph" not in server,
        "lora": "enable_lora" in server or "lora_paths" in server,
        "heads": shape.heads * server.attention_dp // server.tp,
        "expert_width": None,
        "scales_experts": None,
        "fraction_percent": round(100 * server.fraction(0)),
        "prefill_exceeds_dispatch": server.prefill_chunk // server.attention_dp > mori_tokens,
    }
    if shape.experts:
        facts["expert_width"] = shape.experts.moe_intermediate_size // expert_tp
        facts["scales_experts"] = shape.experts.routed_scaling_factor != 1
    return facts


def server_facts(shape: ModelShape, server: ServerFlags, env: Mapping[str, str]) -> Facts:
    """Return the facts of an SGLang server."""
    top_k = shape.experts.num_experts_per_tok if shape.experts else None
    is_fp8 = shape.fp8 or server.text("quantization") == "fp8"
    return {
        "engine": "sglang",
        **_prefixed("sglang", server),
        **_prefixed("engine", _engine_facts(shape, server, env)),
        **_prefixed("model", dict(shape) | shape.rope | {"top_k": top_k, "fp8": is_fp8}),
        "model.vocab_is_multiple_of_16": shape.vocab % 16 == 0,
    }


def training_facts(shape: ModelShape, flags: Flags, env: Mapping[str, str]) -> Facts:
    """Return the facts of a training job, with those of its engines."""
    settings = flag_io.to_settings(flags)
    resources = settings.resources
    # A default of no words must not count as a flag that was given.
    values = {
        name: value
        for name, value in flag_io.with_defaults(flags).items()
        if name in flags or value != []
    }
    # This is Megatron's default, and a candidate in the kernel trial.
    values["attention_backend"] = values.get("attention_backend") or "auto"

    facts = server_facts(shape, ServerFlags.of_job(settings), env) | _prefixed("flag", values)
    if settings.sends_adapter:
        facts["engine.lora"] = True
    trainer_gpus, _ = gpu_counts(settings)
    facts["layers"] = settings.layers.transformer_impl
    facts["engine"] = settings.engine.engine
    facts["engine.offloads"] = resources.colocate and resources.offload_rollout is not False
    facts["trainer.gpus"] = trainer_gpus
    return facts
