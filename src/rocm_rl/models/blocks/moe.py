"""Mixture of experts: a router, routed experts, and an optional shared expert."""

from dataclasses import replace
from functools import cached_property
from math import lcm

from rocm_rl.models.blocks.base import (
    LoraTarget,
    MiniatureSplits,
    MlpSpec,
    TensorSizes,
    count_values,
)
from rocm_rl.models.blocks.mlp import DenseMlpSpec
from rocm_rl.models.parts import Moe
from rocm_rl.models.shape import Experts, ModelShape

EXPERTS_PREFIX = "mlp.experts."
# The names of a layer's experts when they are stored as two tensors in all.
STACKED_GATE_UP = "mlp.experts.gate_up_proj"
STACKED_DOWN = "mlp.experts.down_proj"
# AITER's MoE kernels need an expert's width on one engine rank to be a multiple of this.
EXPERT_ALIGNMENT = 128
# Assumed for a family that is only planned and served.
ASSUMED_TRAITS = Moe(score="sigmoid")


class MoeSpec(MlpSpec):
    """A layer's experts. `is_stacked` says whether the checkpoint stores them in one tensor."""

    needs_sequence_parallel = True
    miniature_layers = 3  # the first may be dense

    def __init__(self, shape: ModelShape, experts: Experts, is_stacked: bool = False) -> None:
        super().__init__(shape)
        self.experts = experts
        self.is_stacked = is_stacked
        self.traits = shape.traits.moe or ASSUMED_TRAITS
        self.count = experts.n_routed_experts
        self.top_k = experts.num_experts_per_tok
        self.expert_width = experts.moe_intermediate_size

        self.prefill_width = self.top_k * self.expert_width
        self.active_width = self.prefill_width + experts.shared_size
        self.expert_parameters = self.count * 3 * shape.hidden * self.expert_width
        self.unused_parameters = (1 - self.top_k / self.count) * self.expert_parameters

    def routed_expert(self, index: int) -> DenseMlpSpec:
        return DenseMlpSpec(
            self.shape,
            self.expert_width,
            megatron_prefix=f"{EXPERTS_PREFIX}experts.{index}.",
            hf_prefix=f"{EXPERTS_PREFIX}{index}.",
        )

    def shared_expert(self) -> DenseMlpSpec | None:
        """Return the expert that every token visits, if there is one."""
        if not self.experts.shared_size:
            return None
        return DenseMlpSpec(
            self.shape,
            self.experts.shared_size,
            megatron_prefix="mlp.shared_experts.",
            hf_prefix=f"mlp.{self.traits.shared}.",
        )

    def _router_and_shared_sizes(self) -> TensorSizes:
        hidden = self.shape.hidden
        sizes: TensorSizes = {"mlp.gate.weight": (self.count, hidden)}
        if self.traits.score == "sigmoid":
            sizes["mlp.gate.e_score_correction_bias"] = (self.count,)
        if self.traits.shared_gate:
            sizes["mlp.shared_expert_gate.weight"] = (1, hidden)
        shared = self.shared_expert()
        if shared:
            sizes |= shared.tensor_sizes()
        return sizes

    def tensor_sizes(self) -> TensorSizes:
        sizes = self._router_and_shared_sizes()
        if self.is_stacked:
            sizes[STACKED_GATE_UP] = (self.count, 2 * self.expert_width, self.shape.hidden)
            sizes[STACKED_DOWN] = (self.count, self.shape.hidden, self.expert_width)
            return sizes
        for index in range(self.count):
            sizes |= self.routed_expert(index).tensor_sizes()
        return sizes

    @cached_property
    def parameters(self) -> int:
        # Listing the tensors of hundreds of experts would slow the plan down.
        return count_values(self._router_and_shared_sizes()) + self.expert_parameters

    def saved_activations(self, tp: int, cp: int) -> float:
        per_expert = 4 * self.expert_width + 2 * self.shape.hidden
        return (self.top_k * per_expert + 3 * self.experts.shared_size) / tp

    def lora_targets(self) -> list[LoraTarget]:
        if not self.shape.traits.moe:
            # The names of this family's experts are unknown, so its layers count as dense.
            return DenseMlpSpec(self.shape, self.shape.ffn).lora_targets()
        any_expert = DenseMlpSpec(
            self.shape, self.expert_width, megatron_prefix=EXPERTS_PREFIX, hf_prefix=EXPERTS_PREFIX
        )
        targets = [replace(target, experts=self.count) for target in any_expert.lora_targets()]
        shared = self.shared_expert()
        if shared:
            targets += shared.lora_targets()
        return targets

    def miniature_sizes(self, splits: MiniatureSplits) -> dict[str, int]:
        count = lcm(8, 2 * self.top_k, splits.ep)
        if self.experts.is_group_limited:
            # With four experts a group, the router still has a choice in the groups that it keeps.
            count = lcm(count, 4 * self.experts.n_group)
        width = EXPERT_ALIGNMENT * splits.engine_tp
        return {
            "n_routed_experts": count,
            "num_experts": count,
            "num_local_experts": count,
            "moe_intermediate_size": width,
            "shared_expert_intermediate_size": width,
            "first_k_dense_replace": min(1, self.experts.first_k_dense_replace),
        }
