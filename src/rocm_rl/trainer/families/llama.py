"""Llama: the plain decoder, of which every other family states only its differences."""

from dataclasses import replace
from typing import Any

from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.gpt.gpt_layer_specs import get_mlp_module_spec_for_backend
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules

from rocm_rl.config.shape import ModelShape
from rocm_rl.trainer.layers import FusedSelfAttention, OwnLayers
from rocm_rl.trainer.mapping import Rule, fused_qkv, gated_mlp, rename

CAUSAL = {"attn_mask_type": AttnMaskType.causal}
# Transformer Engine folds these norms into the next linear layer. Ours are stored under the same keys.
FOLDED_NORMS = {
    "input_layernorm": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm": "mlp.linear_fc1.layer_norm_",
}


class Family:
    config_class: Any = TransformerConfig
    layer_class: Any = TransformerLayer
    trunk = "model."
    untrained: tuple[str, ...] = ("rotary_emb.inv_freq",)  # marks stored tensors that no rule needs to cover
    zeroes_first_mtp_embedding = False

    def __init__(self, shape: ModelShape) -> None:
        self.shape = shape

    def config(self) -> dict[str, Any]:
        """Fields of Megatron's config, beyond the sizes that every family has."""
        return {}

    def plain_attention(self, index: int) -> bool:
        return True

    def layer_spec(self, index: int, backend: Any, config: Any) -> ModuleSpec:
        """`backend` supplies the classes: ours or Transformer Engine's."""
        experts = config.num_moe_experts if self.shape.has_experts(index) else None
        parts = TransformerLayerSubmodules(
            self_attention=self._fused(self.attention_spec(index, backend), backend, config),
            self_attn_bda=get_bias_dropout_add,
            mlp=get_mlp_module_spec_for_backend(backend, experts, config.moe_grouped_gemm),
            mlp_bda=get_bias_dropout_add,
        )
        for norm, foldable in (("input_layernorm", self.plain_attention(index)), ("pre_mlp_layernorm", not experts)):
            if not (foldable and backend.fuse_layernorm_and_linear()):
                setattr(parts, norm, backend.layer_norm())
                if foldable:
                    parts.sharded_state_dict_keys_map[f"{norm}."] = FOLDED_NORMS[norm]
        return ModuleSpec(self.layer_class, submodules=parts)

    def _fused(self, spec: ModuleSpec, backend: Any, config: Any) -> ModuleSpec:
        plain_heads = self.shape.rotary_percent == 1 and not (config.rotary_interleaved or config.attention_output_gate)
        ours = isinstance(backend, OwnLayers) and config.recompute_granularity != "selective"
        return (
            replace(spec, module=FusedSelfAttention) if spec.module is SelfAttention and plain_heads and ours else spec
        )

    def attention_spec(self, index: int, backend: Any) -> ModuleSpec:
        qk_norm = backend.layer_norm(for_qk=True) if self.shape.traits.qk_norm else IdentityOp
        parts = SelfAttentionSubmodules(
            linear_qkv=backend.column_parallel_layer_norm_linear() or backend.column_parallel_linear(),
            core_attention=backend.core_attention(),
            linear_proj=backend.row_parallel_linear(),
            q_layernorm=qk_norm,
            k_layernorm=qk_norm,
        )
        return ModuleSpec(SelfAttention, params=CAUSAL, submodules=parts)

    def rules(self, mtp: bool) -> list[Rule]:
        rules = rename({"embedding.word_embeddings.weight": f"{self.trunk}embed_tokens.weight"})
        for index in range(self.shape.layers):
            prefixes = f"decoder.layers.{index}.", f"{self.trunk}layers.{index}."
            rules += [rule.under(*prefixes) for rule in self.layer_rules(index)]
        rules += rename({"decoder.final_layernorm.weight": f"{self.trunk}norm.weight"})
        rules += [] if self.shape.tied else rename({"output_layer.weight": "lm_head.weight"})
        if mtp:
            block = [rule.under("transformer_layer.", "") for rule in self.layer_rules(self.shape.layers)]
            rules += [rule.under("mtp.layers.0.", self.mtp_prefix()) for rule in (*self.mtp_rules(), *block)]
        return rules

    def layer_rules(self, index: int) -> list[Rule]:
        first = FOLDED_NORMS["input_layernorm"] if self.plain_attention(index) else "input_layernorm."
        second = "pre_mlp_layernorm." if self.shape.has_experts(index) else FOLDED_NORMS["pre_mlp_layernorm"]
        norms = {f"{first}weight": "input_layernorm.weight", f"{second}weight": "post_attention_layernorm.weight"}
        return [*rename(norms), *self.attention_rules(index), *self.mlp_rules(index)]

    def attention_rules(self, index: int) -> list[Rule]:
        shape = self.shape
        kinds = ("weight", "bias") if shape.qkv_bias else ("weight",)
        rules = [
            fused_qkv(kind, shape.kv_heads, shape.heads, shape.head_dim, shape.traits.output_gate) for kind in kinds
        ]
        pairs = {"linear_proj": "o_proj"}
        if shape.traits.qk_norm:
            pairs |= {"q_layernorm": "q_norm", "k_layernorm": "k_norm"}
        return rules + rename(
            {f"self_attention.{key}.weight": f"self_attn.{name}.weight" for key, name in pairs.items()}
        )

    def mlp_rules(self, index: int) -> list[Rule]:
        return gated_mlp("mlp.", "mlp.")

    def mtp_prefix(self) -> str:
        return "mtp."

    def mtp_rules(self) -> list[Rule]:
        """The MTP layer's norms and projection, for a family that trains it."""
        return []

    def copies(self) -> dict[str, str]:
        """Stored tensors that repeat another one: name -> the original's name."""
        return {"lm_head.weight": f"{self.trunk}embed_tokens.weight"} if self.shape.tied else {}
