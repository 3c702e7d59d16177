"""Plain torch versions of SGLang's LoRA kernels for experts and latent attention, for a CPU.

SGLang still loads, fuses and scales the adapter. These functions read its buffers, whose first axis
is the adapter's slot. A CPU server has only slot 0.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rocm_rl.cluster.compat import import_hooks
from rocm_rl.engine.compat.cpu_fp8 import expert_weights


def _ignoring_pin_memory(factory: Callable[..., Tensor]) -> Any:
    def unpinned(*args: Any, pin_memory: bool = False, **kwargs: Any) -> Tensor:
        return factory(*args, **kwargs)

    return unpinned


def _disable_pinned_memory() -> None:
    torch.tensor = _ignoring_pin_memory(torch.tensor)
    torch.zeros = _ignoring_pin_memory(torch.zeros)
    torch.Tensor.pin_memory = lambda tensor: tensor  # type: ignore[assignment,method-assign,misc]


# Experts


def _forward_experts(layer: Any, hidden_states: Tensor, topk_output: Any, **options: Any) -> Tensor:
    """Merge the adapter into the experts' weights for the length of one forward pass."""
    gate_a, up_a = layer.gate_up_lora_a_weights[0].chunk(2, 1)
    gate_b, up_b = layer.gate_up_lora_b_weights[0].chunk(2, 1)
    gate_up_delta = torch.cat([gate_b @ gate_a, up_b @ up_a], 1)
    down_delta = layer.down_lora_b_weights[0] @ layer.down_lora_a_weights[0]

    experts = layer.base_layer
    dtype = hidden_states.dtype
    gate_up = experts.w13_weight.data
    down = experts.w2_weight.data
    experts.w13_weight.data = expert_weights(experts, "w13_weight", dtype) + gate_up_delta
    experts.w2_weight.data = expert_weights(experts, "w2_weight", dtype) + down_delta
    try:
        return experts.forward(hidden_states, topk_output, **options)
    finally:
        experts.w13_weight.data = gate_up
        experts.w2_weight.data = down


def _replace_expert_kernels(layers: Any) -> None:
    layers.FusedMoEWithLoRA.forward = _forward_experts


def _skip_expert_tables(backend: Any) -> None:
    backend.BaseLoRABackend._add_moe_lora_info = lambda self, batch, info: info


# Latent attention. Decoding multiplies the queries by the key half of kv_b_proj before attention,
# and the result by its value half after it. Each of those takes two low-rank steps.
# In the einsums, t is the token, h the head, r the rank, and k and v the key and value dimensions.


def _split_heads(lora_b: Tensor, heads: int) -> Tensor:
    return lora_b[0].unflatten(0, (heads, -1))


def _query_first_step(q: Tensor, lora_b: Tensor, info: Any, width: int) -> Tensor:
    _, heads, key_dim = q.shape
    key_half = _split_heads(lora_b, heads)[:, :key_dim]
    return torch.einsum("thk,hkr->thr", q, key_half)


def _query_second_step(low_rank: Tensor, lora_a: Tensor, info: Any, output: Tensor) -> Tensor:
    return output + low_rank @ lora_a[0] * info.scalings[0]


def _value_first_step(latent: Tensor, lora_a: Tensor, info: Any) -> Tensor:
    return latent @ lora_a[0].T


def _value_second_step(
    low_rank: Tensor, lora_b: Tensor, info: Any, output: Tensor, key_dim: int, value_dim: int
) -> Tensor:
    heads = low_rank.shape[1]
    value_half = _split_heads(lora_b, heads)[:, key_dim:]
    delta = torch.einsum("thr,hvr->thv", low_rank, value_half)
    return output.add_(delta * info.scalings[0])


def _replace_mla_kernels(correction: Any) -> None:
    correction.step_a_q_fwd = _query_first_step
    correction.step_b_q_fwd = _query_second_step
    correction.step_a_v_fwd = _value_first_step
    correction.step_b_v_fwd = _value_second_step


def install() -> None:
    _disable_pinned_memory()
    import_hooks.after_import("sglang.srt.lora.layers", _replace_expert_kernels)
    import_hooks.after_import("sglang.srt.lora.backend.base_backend", _skip_expert_tables)
    import_hooks.after_import("sglang.srt.lora.deepseek_mla_correction", _replace_mla_kernels)
