"""GLM-4.7-Flash: latent attention (MLA), routed and shared experts, and an MTP layer stored as one more layer."""

from typing import Any

from megatron.core import tensor_parallel
from megatron.core.transformer import MLATransformerConfig, ModuleSpec
from megatron.core.transformer.multi_latent_attention import MLASelfAttention, MLASelfAttentionSubmodules
from torch import Tensor

from rocm_rl.config.shape import ModelShape
from rocm_rl.trainer.families import llama
from rocm_rl.trainer.layers import Norm
from rocm_rl.trainer.mapping import Rule, gated_mlp, rename


def _whole_latents(module: Any, inputs: Any, output: tuple[Tensor, None]) -> tuple[Tensor, None]:
    whole = tensor_parallel.gather_from_tensor_model_parallel_region(output[0])
    return tensor_parallel.scatter_to_sequence_parallel_region(whole), None


class LatentAttention(MLASelfAttention):
    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        if not isinstance(self.linear_kv_down_proj, tensor_parallel.ColumnParallelLinear):
            # Transformer Engine's are whole on every rank, yet marked as split. The norm would count each copy.
            self.linear_q_down_proj.weight.tensor_model_parallel = False
            self.linear_kv_down_proj.weight.tensor_model_parallel = False
        elif config.sequence_parallel:
            # Given a column-split latent, Megatron forgets to sum the rotary key's gradient over tensor-parallel
            # ranks. Given it whole and split by tokens, as Transformer Engine's layer gives it, the sum is made.
            self.linear_kv_down_proj.register_forward_hook(_whole_latents)


class Family(llama.Family):
    config_class = MLATransformerConfig

    def __init__(self, shape: ModelShape) -> None:
        super().__init__(shape)
        assert shape.latent and shape.experts
        self.latent, self.experts = shape.latent, shape.experts

    def config(self) -> dict[str, Any]:
        return {
            "q_lora_rank": self.latent.q_lora_rank,
            "kv_lora_rank": self.latent.kv_lora_rank,
            "qk_head_dim": self.latent.qk_nope_head_dim,
            "qk_pos_emb_head_dim": self.latent.qk_rope_head_dim,
            "v_head_dim": self.latent.v_head_dim,
            "kv_channels": self.latent.v_head_dim,
            "rope_type": "rope",
            "rotary_base": self.shape.rope_theta,
            "rotary_scaling_factor": 1.0,
            "apply_rope_fusion": False,  # the fused MLA kernel is for yarn alone
            "num_moe_experts": self.experts.n_routed_experts,
            "moe_ffn_hidden_size": self.experts.moe_intermediate_size,
            "moe_shared_expert_intermediate_size": self.experts.shared_size or None,
            "moe_layer_freq": [int(self.shape.has_experts(index)) for index in range(self.shape.layers)],
            "moe_router_topk": self.experts.num_experts_per_tok,
            "moe_router_topk_scaling_factor": self.experts.routed_scaling_factor,
            "moe_router_score_function": "sigmoid",
            "moe_router_dtype": "fp32",
            "moe_router_enable_expert_bias": True,
            "moe_router_bias_update_rate": 0.0,
            "moe_router_load_balancing_type": "none",
        }

    def plain_attention(self, index: int) -> bool:
        return False

    def attention_spec(self, index: int, backend: Any) -> ModuleSpec:
        parts = MLASelfAttentionSubmodules(
            linear_q_down_proj=backend.linear(),
            linear_q_up_proj=backend.column_parallel_linear(),
            linear_kv_down_proj=backend.linear(),
            linear_kv_up_proj=backend.column_parallel_linear(),
            core_attention=backend.core_attention(),
            linear_proj=backend.row_parallel_linear(),
            q_layernorm=Norm,
            kv_layernorm=Norm,
        )
        return ModuleSpec(LatentAttention, params=llama.CAUSAL, submodules=parts)

    def attention_rules(self, index: int) -> list[Rule]:
        # SGLang fuses the two down projections, and silently drops one that arrives without the other.
        down = Rule(
            ("linear_q_down_proj.weight", "linear_kv_down_proj.weight"),
            ("q_a_proj.weight", "kv_a_proj_with_mqa.weight"),
        )
        pairs = {
            "q_layernorm": "q_a_layernorm",
            "kv_layernorm": "kv_a_layernorm",
            "linear_q_up_proj": "q_b_proj",
            "linear_kv_up_proj": "kv_b_proj",
            "linear_proj": "o_proj",
        }
        rest = rename({f"{key}.weight": f"{name}.weight" for key, name in pairs.items()})
        return [rule.under("self_attention.", "self_attn.") for rule in (down, *rest)]

    def mlp_rules(self, index: int) -> list[Rule]:
        if not self.shape.has_experts(index):
            return super().mlp_rules(index)
        rules = rename({"mlp.router.weight": "mlp.gate.weight"})
        rules += rename({"mlp.router.expert_bias": "mlp.gate.e_score_correction_bias"})
        rules += gated_mlp("mlp.shared_experts.", "mlp.shared_experts.") if self.experts.shared_size else []
        for expert in range(self.experts.n_routed_experts):
            rules += gated_mlp(f"mlp.experts.experts.{expert}.", f"mlp.experts.{expert}.")
        return rules

    def mtp_prefix(self) -> str:
        return f"model.layers.{self.shape.layers}."

    def mtp_rules(self) -> list[Rule]:
        pairs = {"enorm": "enorm", "hnorm": "hnorm", "eh_proj": "eh_proj", "final_layernorm": "shared_head.norm"}
        return rename({f"{key}.weight": f"{name}.weight" for key, name in pairs.items()})

    def copies(self) -> dict[str, str]:
        return super().copies() | {
            f"{self.mtp_prefix()}embed_tokens.weight": "model.embed_tokens.weight",
            f"{self.mtp_prefix()}shared_head.head.weight": "lm_head.weight",
        }
