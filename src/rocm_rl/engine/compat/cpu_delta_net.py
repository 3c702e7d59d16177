"""Qwen3.5's operators in plain torch. For a CPU, SGLang 1.0.1 has them only compiled for AMX.

So in a CPU rehearsal this arithmetic is ours, not SGLang's. Tests compare it with transformers.
Each function takes the arguments of the operator that `register` gives it as.
"""

import sys
import types
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rocm_rl.cluster.compat import import_hooks

L2_NORM_EPS = 1e-6


# Softmax attention


def _gemma_rms_norm(x: Tensor, weight: Tensor, eps: float, head_dim: int) -> Tensor:
    heads = x.reshape(-1, head_dim).float()
    normalised = F.rms_norm(heads, (head_dim,), 1 + weight.float(), eps)
    return normalised.to(x.dtype)


def qk_norm(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, head_dim: int
) -> tuple[Tensor, Tensor]:
    q = _gemma_rms_norm(q, q_weight, eps, head_dim)
    k = _gemma_rms_norm(k, k_weight, eps, head_dim)
    return q, k


def qk_norm_with_gate(
    q_and_gate: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    eps: float,
    head_dim: int,
    num_heads: int,
) -> tuple[Tensor, Tensor, Tensor]:
    q, gate = q_and_gate.reshape(-1, num_heads, 2 * head_dim).chunk(2, -1)
    q, k = qk_norm(q, k, q_weight, k_weight, eps, head_dim)
    return q, k, gate.reshape(-1, head_dim).contiguous()


def apply_gate(x: Tensor, gate: Tensor, inplace: bool = True) -> Tensor:
    return x.mul_(gate.reshape(x.shape).sigmoid())


# GatedDeltaNet's inputs


def split_inputs(
    qkvz: Tensor, ba: Tensor, num_k_heads: int, num_v_heads: int, k_dim: int, v_dim: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    key_width = num_k_heads * k_dim
    value_width = num_v_heads * v_dim
    qkv, z = qkvz.split([2 * key_width + value_width, value_width], -1)
    z = z.reshape(-1, num_v_heads, v_dim)
    b, a = ba.chunk(2, -1)
    return qkv.contiguous(), z.contiguous(), b.contiguous(), a.contiguous()


def gating(A_log: Tensor, a: Tensor, b: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log of the state's decay, and the step size, each with a batch axis of 1."""
    g = -A_log.float().exp() * F.softplus(a.float() + dt_bias)
    beta = b.float().sigmoid()
    return g[None], beta[None]


# GatedDeltaNet's causal convolution


def _convolve(
    x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, activation: Any
) -> Tensor:
    """Convolve x of [channels, tokens]. `state` holds the tokens before it, and is advanced."""
    state_length = state.shape[-1]
    padded = torch.cat([state.to(x.dtype), x], -1)
    state.copy_(padded[:, -state_length:])

    windows = padded.unfold(-1, weight.shape[-1], 1)
    y = (windows * weight[:, None]).sum(-1)
    if bias is not None:
        y = y + bias[:, None]
    return F.silu(y) if activation else y


def conv_prefill(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: Any, **cache: Any
) -> Tensor:
    seq_lens = cache["query_start_loc"].diff().tolist()
    sequences = x.split(seq_lens, -1)
    slots = cache["cache_indices"].tolist()

    outputs = []
    for sequence, slot, has_state in zip(sequences, slots, cache["has_initial_state"], strict=True):
        state = cache["conv_states"][slot]
        if not has_state:
            state.zero_()
        outputs.append(_convolve(sequence, state, weight, bias, activation))
    return torch.cat(outputs, -1)


def conv_decode(
    x: Tensor,
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: Any,
    conv_state_indices: Tensor,
) -> Tensor:
    outputs = []
    for token, slot in zip(x, conv_state_indices.tolist(), strict=True):
        output = _convolve(token[:, None], states[slot], weight, bias, activation)
        outputs.append(output[:, 0])
    return torch.stack(outputs)


# GatedDeltaNet's recurrence


def _l2_normalise(x: Tensor) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_NORM_EPS)


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **cache: Any
) -> tuple[Tensor, None, None]:
    """Run the gated delta rule token by token. q, k and v are [1, tokens, heads, head_dim]."""
    num_v_heads = v.shape[2]
    q = _l2_normalise(q[0]) * q.shape[-1] ** -0.5
    k = _l2_normalise(k[0])
    q = q.repeat_interleave(num_v_heads // q.shape[1], 1)
    k = k.repeat_interleave(num_v_heads // k.shape[1], 1)

    output = torch.empty_like(v)
    cu_seqlens = cache["cu_seqlens"].tolist()
    states = cache["initial_state"]
    for sequence, slot in enumerate(cache["initial_state_indices"].tolist()):
        state = states[slot].float()  # [heads, v_dim, k_dim]
        for t in range(cu_seqlens[sequence], cu_seqlens[sequence + 1]):
            query = q[t][:, None]
            key = k[t][:, None]
            decay = g[0, t].exp()
            state = state * decay[:, None, None]
            predicted_value = (state * key).sum(-1)
            delta = (v[0, t] - predicted_value) * beta[0, t][:, None]
            state = state + delta[..., None] * key
            output[0, t] = (state * query).sum(-1)
        states[slot] = state
    return output, None, None


def delta_decode(
    A_log: Tensor, dt_bias: Tensor, q: Tensor, k: Tensor, v: Tensor, **kwargs: Any
) -> Tensor:
    g, beta = gating(A_log, kwargs.pop("a"), kwargs.pop("b"), dt_bias)
    states = kwargs.pop("initial_state_source")
    output, _, _ = delta_rule(q, k, v, g, beta, initial_state=states, **kwargs)
    return output


def _use_torch_gated_norm(layernorm_gated: Any) -> None:
    """Replace the gated RMSNorm of SGLang 0.5.17, which is a Triton kernel on a plain CPU too."""

    def forward(norm: Any, x: Tensor, z: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], norm.weight, norm.eps) * F.silu(z)

    if not hasattr(layernorm_gated.RMSNorm, "forward_native"):
        layernorm_gated.RMSNorm.forward = forward


def _use_torch_fused_gated_norm(fused_norm_gate: Any) -> None:
    """Replace the other gated RMSNorm, which both releases have only as a Triton kernel."""

    def forward(norm: Any, x: Tensor, z: Tensor) -> Tensor:
        gate = z.sigmoid() if norm.activation == "sigmoid" else F.silu(z)
        return F.rms_norm(x, x.shape[-1:], norm.weight, norm.eps) * gate

    fused_norm_gate.FusedRMSNormGated.forward = forward


def register() -> None:
    """Give these functions to SGLang under the names of its compiled operators."""
    fused_norm_gate = "sglang.kernels.ops.attention.fla.fused_norm_gate"
    import_hooks.after_import(fused_norm_gate, _use_torch_fused_gated_norm)
    operators = {
        "fused_sigmoid_mul_cpu": apply_gate,
        "fused_qk_gemma_rmsnorm_cpu": qk_norm,
        "fused_qk_gemma_rmsnorm_with_gate_cpu": qk_norm_with_gate,
        "fused_qkvzba_split_reshape_cat_contiguous_cpu": split_inputs,
        "fused_gdn_gating_cpu": gating,
        "fused_sigmoid_gating_delta_rule_update_cpu": delta_decode,
    }
    for name, operator in operators.items():
        setattr(torch.ops.sgl_kernel, name, operator)

    mamba = types.ModuleType("sgl_kernel.mamba")
    vars(mamba).update(
        causal_conv1d_fn_cpu=conv_prefill,
        causal_conv1d_update_cpu=conv_decode,
        chunk_gated_delta_rule_cpu=delta_rule,
    )
    sys.modules[mamba.__name__] = mamba
    import_hooks.after_import(
        "sglang.kernels.ops.attention.fla.layernorm_gated", _use_torch_gated_norm
    )
