"""Translate a job's settings and a model's shape into Megatron's transformer config."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer.enums import AttnBackend
from torch import Tensor

from rocm_rl.config.settings import Settings
from rocm_rl.models.shape import ModelShape
from rocm_rl.trainer.family import Family
from rocm_rl.trainer.model.rope import set_attention_factor

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def megatron_config(settings: Settings, family: Family, trained: bool) -> Any:
    """Return the config of a model. A reference model or a teacher is not `trained`."""
    dtype = DTYPES[settings.model.dtype]
    has_mtp_layer = trained and settings.algorithm.enable_mtp_training
    fields = {
        **_architecture_fields(family.shape),
        **_parallel_fields(settings, family.shape),
        **_implementation_fields(settings, family.shape, trained),
        "mtp_num_layers": 1 if has_mtp_layer else None,
        "init_method": _skip_init,
        "output_layer_init_method": _skip_init,
        "embedding_init_method": _skip_init,
        "bf16": dtype == torch.bfloat16,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "variable_seq_lengths": True,
        # Tokens carry their own weights, so Megatron must only sum over micro-batches and ranks.
        "calculate_per_token_loss": True,
    }
    config = family.config(fields)
    set_attention_factor(config, family.shape)
    return config


def _skip_init(weight: Tensor) -> None:
    """Leave the weight unset, since it will be loaded.

    Megatron's initialization must still run, because that is when it notes how a weight is split.
    """


def _architecture_fields(shape: ModelShape) -> dict[str, Any]:
    return {
        "num_layers": shape.layers,
        "hidden_size": shape.hidden,
        "ffn_hidden_size": shape.ffn,
        "num_attention_heads": shape.heads,
        "num_query_groups": shape.kv_heads,
        "kv_channels": shape.head_dim,
        "normalization": "RMSNorm",
        "layernorm_epsilon": shape.norm_eps,
        "gated_linear_unit": True,
        "activation_func": F.silu,
        "add_bias_linear": False,
        "add_qkv_bias": shape.qkv_bias,
        "qk_layernorm": shape.traits.qk_norm,
        "attention_output_gate": shape.traits.output_gate,
        "rotary_interleaved": shape.traits.interleaved_rope,
    }


def _parallel_fields(settings: Settings, shape: ModelShape) -> dict[str, Any]:
    parallel = settings.parallel
    is_interleaved = parallel.virtual_stages > 1
    return {
        "tensor_model_parallel_size": parallel.tensor_model_parallel_size,
        "pipeline_model_parallel_size": parallel.pipeline_model_parallel_size,
        "num_layers_in_last_pipeline_stage": parallel.decoder_last_pipeline_num_layers,
        "virtual_pipeline_model_parallel_size": parallel.megatron_virtual_stages,
        # With two stages, a batch of sends would mix up activations and gradients.
        "batch_p2p_comm": not is_interleaved,
        "overlap_p2p_comm": is_interleaved,
        "context_parallel_size": parallel.context_parallel_size,
        "expert_model_parallel_size": parallel.expert_model_parallel_size if shape.experts else 1,
        "expert_tensor_parallel_size": parallel.expert_tp_size,
        "sequence_parallel": parallel.sequence_parallel and parallel.tensor_model_parallel_size > 1,
    }


def _implementation_fields(settings: Settings, shape: ModelShape, trained: bool) -> dict[str, Any]:
    """Return the fields that choose kernels, recomputation and dropout."""
    layers = settings.layers
    uses_te = layers.transformer_impl == "transformer_engine"
    full_recompute = layers.recompute_granularity == "full"
    if layers.uses_own_attention:
        attention_backend = AttnBackend.local
    else:
        attention_backend = AttnBackend[layers.attention_backend or "auto"]
    return {
        "transformer_impl": "transformer_engine" if uses_te else "local",
        "attention_backend": attention_backend,
        "attention_softmax_in_fp32": layers.attention_softmax_in_fp32,
        "gradient_accumulation_fusion": trained and bool(layers.gradient_accumulation_fusion),
        # For packed input, the fused kernel is never told that the pairs are interleaved.
        "apply_rope_fusion": uses_te and layers.rope_fusion and not shape.traits.interleaved_rope,
        "moe_grouped_gemm": uses_te and layers.moe_grouped_gemm is not False,
        "moe_permute_fusion": uses_te and layers.moe_permute_fusion,
        "moe_token_dispatcher_type": layers.moe_token_dispatcher_type,
        "moe_enable_deepep": layers.moe_enable_deepep,
        "cp_comm_type": layers.cp_comm_type if uses_te else None,
        "deterministic_mode": layers.deterministic_mode,
        "recompute_granularity": layers.recompute_granularity,
        "recompute_method": layers.recompute_method if full_recompute else None,
        "recompute_num_layers": layers.recompute_num_layers if full_recompute else None,
        "attention_dropout": layers.attention_dropout,
        "hidden_dropout": layers.hidden_dropout,
    }
