"""A dense model's decode step in fewer kernels, on the modules of SGLang 0.5.17 or 1.0.1.

SGLang launches some thirteen kernels for a layer, most of which are too small to fill a GPU. On few
tokens this launches seven, with SGLang's own weights and whichever attention backend it has. It
serves Llama, Qwen2, Qwen3 and MiMo on one GPU, without adapters. Weights in block FP8 have a step
of their own, with nine. The KV cache may be in FP8 too.
"""

from typing import Any

import torch
from torch import Tensor

from rocm_rl.engine.compat import fp8_linears
from rocm_rl.engine.kernels import decode, fp8_projections, projections, rotary
from rocm_rl.engine.kernels.projections import RmsNorm

LAYER_CLASSES = ("LlamaDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer")
# These differ only in their tables of cosines and sines.
ROTARY_CLASSES = ("RotaryEmbedding", "Llama3RotaryEmbedding", "YaRNScalingRotaryEmbedding")
LINEAR_CLASSES = ("QKVParallelLinear", "MergedColumnParallelLinear", "RowParallelLinear")


def kv_pool() -> Any:
    from sglang.srt.model_executor.forward_context import get_token_to_kv_pool

    return get_token_to_kv_pool()


def _norm_of(module: Any) -> RmsNorm:
    return RmsNorm(module.weight, module.variance_epsilon)


def has_fp8_weights(model: Any) -> bool:
    return any(map(fp8_linears.is_fp8, model.layers[0].modules()))


def _attend(attention: Any, qkv: Tensor, positions: Tensor, batch: Any) -> Tensor:
    """Return the attention's output before its projection, from the QKV projection's.

    `qkv` is [tokens, outputs], or [parts, tokens, outputs] if the parts are yet to be added up.
    """
    num_tokens, num_outputs = qkv.shape[-2:]
    qk_norms = None
    if hasattr(attention, "q_norm"):
        qk_norms = (_norm_of(attention.q_norm), _norm_of(attention.k_norm))
    q = rotary.rotate_and_store(
        qkv.view(-1, num_tokens, num_outputs // attention.head_dim, attention.head_dim),
        qk_norms,
        attention.rotary_emb.cos_sin_cache,
        positions,
        pools=kv_pool().get_kv_buffer(attention.attn.layer_id),
        slots=batch.out_cache_loc,
    )
    output: Tensor = attention.attn(q.flatten(1), None, None, batch, save_kv_cache=False)
    return output.reshape(num_tokens, -1).contiguous()


def _layer_on_few_tokens(layer: Any, hidden: Tensor, positions: Tensor, batch: Any) -> None:
    """Add a layer's outputs to `hidden`, with our matrix products."""
    attention = layer.self_attn
    input_norm = _norm_of(layer.input_layernorm)
    qkv_proj = attention.qkv_proj
    qkv = projections.norm_project(hidden, input_norm, qkv_proj.weight, qkv_proj.bias)
    attended = _attend(attention, qkv, positions, batch)
    projections.add_projection(hidden, attended, attention.o_proj.weight)

    mlp_norm = _norm_of(layer.post_attention_layernorm)
    activated = projections.norm_project_gated(hidden, mlp_norm, layer.mlp.gate_up_proj.weight)
    projections.add_projection(hidden, activated, layer.mlp.down_proj.weight)


def step_on_few_tokens(model: Any, input_ids: Tensor, positions: Tensor, batch: Any) -> Tensor:
    hidden = model.embed_tokens(input_ids)
    for layer in model.layers:
        _layer_on_few_tokens(layer, hidden, positions, batch)
    normed: Tensor = model.norm(hidden)
    return normed


def _next_norms(model: Any) -> list[Any]:
    """Return the norm that follows each layer."""
    return [*(layer.input_layernorm for layer in model.layers[1:]), model.norm]


def step_in_fp8(model: Any, input_ids: Tensor, positions: Tensor, batch: Any) -> Tensor:
    """Run our matrix products for FP8 weights. Each norm is fused with the sum before it."""
    residual = model.embed_tokens(input_ids)
    normed: Tensor = model.layers[0].input_layernorm(residual)
    normed = normed.to(fp8_projections.normed_dtype(residual.dtype))
    for layer, next_norm in zip(model.layers, _next_norms(model), strict=True):
        attention = layer.self_attn
        qkv_weight = fp8_linears.weight_of(attention.qkv_proj)
        o_weight = fp8_linears.weight_of(attention.o_proj)
        gate_up_weight = fp8_linears.weight_of(layer.mlp.gate_up_proj)
        down_weight = fp8_linears.weight_of(layer.mlp.down_proj)

        qkv = fp8_projections.project_in_parts(normed, qkv_weight, attention.qkv_proj.bias)
        attended = _attend(attention, qkv, positions, batch)
        norm = _norm_of(layer.post_attention_layernorm)
        normed = fp8_projections.add_projection_and_norm(residual, attended, o_weight, norm)

        activated = fp8_projections.project_gated(normed, gate_up_weight)
        norm = _norm_of(next_norm)
        normed = fp8_projections.add_projection_and_norm(residual, activated, down_weight, norm)
    return normed.to(residual.dtype)


def step_on_many_tokens(model: Any, input_ids: Tensor, positions: Tensor, batch: Any) -> Tensor:
    """Run SGLang's norms and matrix products, and fuse only what lies before the attention."""
    residual = model.embed_tokens(input_ids)
    normed: Tensor = model.layers[0].input_layernorm(residual)
    for layer, next_norm in zip(model.layers, _next_norms(model), strict=True):
        attention = layer.self_attn
        qkv, _ = attention.qkv_proj(normed)
        attention_output, _ = attention.o_proj(_attend(attention, qkv, positions, batch))
        normed, residual = layer.post_attention_layernorm(attention_output, residual)
        normed, residual = next_norm(layer.mlp(normed), residual)
    return normed


def _is_plain_linear(linear: Any, in_fp8: bool) -> bool:
    """Say whether this is a matrix of the given kind. LoRA wraps it in another class."""
    if type(linear).__name__ not in LINEAR_CLASSES:
        return False
    if in_fp8:
        return fp8_linears.is_fp8(linear) and fp8_linears.is_supported(linear)
    is_unquantized = type(linear.quant_method).__name__ == "UnquantizedLinearMethod"
    return is_unquantized and linear.weight.is_contiguous()


def _has_unscaled_cache(attn: Any) -> bool:
    """A checkpoint may have scales for an FP8 cache, which our kernel does not apply."""
    return attn.k_scale is None or attn.k_scale_float == attn.v_scale_float == 1


def _is_plain_layer(layer: Any, in_fp8: bool) -> bool:
    if type(layer).__name__ not in LAYER_CLASSES:
        return False
    attention = layer.self_attn
    without_bias = [attention.o_proj, layer.mlp.gate_up_proj, layer.mlp.down_proj]
    rope = attention.rotary_emb
    return (
        all(_is_plain_linear(linear, in_fp8) for linear in [attention.qkv_proj, *without_bias])
        and all(linear.bias is None for linear in without_bias)
        and _has_unscaled_cache(attention.attn)
        and type(rope).__name__ in ROTARY_CLASSES
        and rope.is_neox_style
        and rope.rotary_dim == attention.head_dim
        and attention.head_dim in decode.HEAD_DIMS
    )


def is_supported(model: Any) -> bool:
    if torch.distributed.get_world_size() > 1 or model.layers_to_capture:
        return False
    in_fp8 = has_fp8_weights(model)
    if not all(_is_plain_layer(layer, in_fp8) for layer in model.layers):
        return False
    pool = kv_pool()
    if type(pool).__name__ != "MHATokenToKVPool" or pool.post_capture_active:
        return False
    k_pool, v_pool = pool.get_kv_buffer(0)
    dtype = model.embed_tokens.weight.dtype
    # In fp16, a value times its norm's weight could overflow before the norm divides it.
    # And `fp8_projections.py` takes an input in fp16 for a bf16 model's.
    if dtype == torch.float16:
        return False
    has_known_dtype = pool.dtype == k_pool.dtype and pool.dtype in (dtype, *decode.FP8_DTYPES)
    return has_known_dtype and k_pool.dim() == 3 and k_pool.stride() == v_pool.stride()
