"""Mixture of experts: a router, routed experts, and an optional shared expert.

Routing stays as it was pretrained, so nothing balances the load.
"""

from typing import Any

import torch
from megatron.core.models.gpt.gpt_layer_specs import get_mlp_module_spec_for_backend
from megatron.core.transformer import ModuleSpec
from torch import Tensor

from rocm_rl.models.blocks.moe import STACKED_DOWN, STACKED_GATE_UP, MoeSpec
from rocm_rl.trainer.blocks import mlp
from rocm_rl.trainer.blocks.grouped_experts import FusedTeExperts, GroupedExperts
from rocm_rl.trainer.mapping import WeightRule, rename

FOLDED_NORM = None  # the norm before this block is always a module of its own


def config_fields(block: MoeSpec) -> dict[str, Any]:
    shape = block.shape
    fields = {
        "num_moe_experts": block.count,
        "moe_ffn_hidden_size": block.expert_width,
        "moe_shared_expert_intermediate_size": block.experts.shared_size or None,
        "moe_shared_expert_gate": block.traits.shared_gate,
        "moe_layer_freq": [int(shape.has_experts(index)) for index in range(shape.layers)],
        "moe_router_topk": block.top_k,
        "moe_router_topk_scaling_factor": block.experts.routed_scaling_factor,
        "moe_router_score_function": block.traits.score,
        "moe_router_dtype": "fp32",
        "moe_router_enable_expert_bias": block.traits.score == "sigmoid",
        "moe_router_bias_update_rate": 0.0,
        "moe_router_load_balancing_type": "none",
    }
    if block.experts.is_group_limited:
        fields["moe_router_num_groups"] = block.experts.n_group
        fields["moe_router_group_topk"] = block.experts.topk_group
    return fields


def module_spec(block: MoeSpec, backend: Any, config: Any) -> ModuleSpec:
    spec = get_mlp_module_spec_for_backend(backend, config.num_moe_experts, config.moe_grouped_gemm)
    # With EP 1, Megatron sums its experts' gradients over the dense layers' group. That is the
    # wrong group if the experts have a tensor-parallel size of their own.
    has_own_split = config.expert_tensor_parallel_size != config.tensor_model_parallel_size
    sums_over_wrong_ranks = has_own_split and config.expert_model_parallel_size == 1
    if config.moe_grouped_gemm and not sums_over_wrong_ranks:
        spec.submodules.experts.module = FusedTeExperts
    else:
        # Without Transformer Engine's grouped GEMM, Megatron would run the experts one by one.
        spec.submodules.experts = ModuleSpec(GroupedExperts)
    return spec


def _stacked_rules(block: MoeSpec) -> list[WeightRule]:
    """Return the rules of routed experts that are stored as two tensors in all."""
    gate_up_keys = []
    down_keys = []
    for index in range(block.count):
        prefix = block.routed_expert(index).megatron_prefix
        gate_up_keys += [prefix + mlp.GATE, prefix + mlp.UP]
        down_keys.append(prefix + mlp.DOWN)

    def split_gate_up(stacked: Tensor) -> list[Tensor]:
        halves: list[Tensor] = []
        for expert in stacked:
            halves += expert.chunk(2)
        return halves

    def stack_gate_up(*halves: Tensor) -> list[Tensor]:
        return [torch.cat(halves).unflatten(0, (block.count, -1))]

    def stack_down(*weights: Tensor) -> list[Tensor]:
        return [torch.stack(weights)]

    return [
        WeightRule(tuple(gate_up_keys), (STACKED_GATE_UP,), split_gate_up, stack_gate_up),
        WeightRule(tuple(down_keys), (STACKED_DOWN,), torch.unbind, stack_down),
    ]


def weight_rules(block: MoeSpec) -> list[WeightRule]:
    renamed = {"mlp.router.weight": "mlp.gate.weight"}
    if block.traits.score == "sigmoid":
        renamed["mlp.router.expert_bias"] = "mlp.gate.e_score_correction_bias"
    if block.traits.shared_gate:
        renamed["mlp.shared_experts.gate_weight"] = "mlp.shared_expert_gate.weight"
    rules = rename(renamed)

    shared = block.shared_expert()
    if shared:
        rules += mlp.weight_rules(shared)
    if block.is_stacked:
        return rules + _stacked_rules(block)
    for index in range(block.count):
        rules += mlp.weight_rules(block.routed_expert(index))
    return rules
