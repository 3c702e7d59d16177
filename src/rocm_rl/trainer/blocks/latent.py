"""Multi-head latent attention (MLA)."""

from typing import Any

from megatron.core import tensor_parallel
from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.multi_latent_attention import (
    MLASelfAttention,
    MLASelfAttentionSubmodules,
)
from torch import Tensor

from rocm_rl.models.blocks.latent import LatentAttentionSpec
from rocm_rl.trainer.blocks.attention import CAUSAL
from rocm_rl.trainer.mapping import WeightRule, rename
from rocm_rl.trainer.model.layers import Norm

FOLDED_NORM = None  # the norm before this block is always a module of its own


def _split_by_tokens(module: Any, inputs: Any, output: tuple[Tensor, None]) -> tuple[Tensor, None]:
    """Turn an output that is split by columns into one that is split by tokens."""
    whole = tensor_parallel.gather_from_tensor_model_parallel_region(output[0])
    return tensor_parallel.scatter_to_sequence_parallel_region(whole), None


class LatentAttention(MLASelfAttention):
    """Megatron's layer, with two fixes to its gradients under tensor parallelism."""

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        if not isinstance(self.linear_kv_down_proj, tensor_parallel.ColumnParallelLinear):
            # Transformer Engine's down projections are whole on every rank, yet marked as split.
            # The gradient norm would count each copy.
            self.linear_q_down_proj.weight.tensor_model_parallel = False
            self.linear_kv_down_proj.weight.tensor_model_parallel = False
        elif config.sequence_parallel:
            # If the latent is split by columns, Megatron does not sum the rotary key's gradient
            # over the tensor-parallel ranks. It does if the latent is split by tokens, as
            # Transformer Engine's layer returns it.
            self.linear_kv_down_proj.register_forward_hook(_split_by_tokens)


def config_fields(block: LatentAttentionSpec) -> dict[str, Any]:
    latent = block.latent
    rope = block.shape.rope
    is_yarn = rope["rope_type"] == "yarn"
    return {
        "multi_latent_attention": True,
        "q_lora_rank": latent.q_lora_rank,
        "kv_lora_rank": latent.kv_lora_rank,
        "qk_head_dim": latent.qk_nope_head_dim,
        "qk_pos_emb_head_dim": latent.qk_rope_head_dim,
        "v_head_dim": latent.v_head_dim,
        "kv_channels": latent.v_head_dim,
        "rope_type": "rope",  # `build_model` scales the frequencies, as for every family
        "rotary_base": block.shape.rope_theta,
        # Megatron computes YaRN's softmax scale from these two.
        "rotary_scaling_factor": rope["factor"] if is_yarn else 1.0,
        "mscale_all_dim": rope["mscale_all_dim"] if is_yarn else 0.0,
        "apply_rope_fusion": False,  # the fused MLA kernel needs Megatron's own YaRN
    }


def module_spec(block: LatentAttentionSpec, backend: Any, config: Any) -> ModuleSpec:
    submodules = MLASelfAttentionSubmodules(
        linear_q_down_proj=backend.linear(),
        linear_q_up_proj=backend.column_parallel_linear(),
        linear_kv_down_proj=backend.linear(),
        linear_kv_up_proj=backend.column_parallel_linear(),
        core_attention=backend.core_attention(),
        linear_proj=backend.row_parallel_linear(),
        q_layernorm=Norm,
        kv_layernorm=Norm,
    )
    return ModuleSpec(LatentAttention, params=CAUSAL, submodules=submodules)


def weight_rules(block: LatentAttentionSpec) -> list[WeightRule]:
    # SGLang fuses the two down projections, and silently drops one that arrives without the other.
    down_projections = WeightRule(
        keys=("linear_q_down_proj.weight", "linear_kv_down_proj.weight"),
        names=("q_a_proj.weight", "kv_a_proj_with_mqa.weight"),
    )
    renamed = {
        "q_layernorm.weight": "q_a_layernorm.weight",
        "kv_layernorm.weight": "kv_a_layernorm.weight",
        "linear_q_up_proj.weight": "q_b_proj.weight",
        "linear_kv_up_proj.weight": "kv_b_proj.weight",
        "linear_proj.weight": "o_proj.weight",
    }
    rules = [down_projections, *rename(renamed)]
    return [rule.under("self_attention.", "self_attn.") for rule in rules]
