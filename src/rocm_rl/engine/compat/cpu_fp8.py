"""Run block-wise FP8 in SGLang 0.5.17 or 1.0.1 on a plain CPU, where both demand AMX.

The layers take gfx942's branch, which is the one with most to get wrong, so they hold e4m3fnuz.
Each forward pass dequantises them. Unlike on a GPU, the activations are not quantised.
"""

from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rocm_rl.cluster.compat import import_hooks
from rocm_rl.engine.compat.fp8_updates import FP8_MODULE, LATENT_LOADER_MODULE
from rocm_rl.models.fp8 import SCALE_SUFFIX
from rocm_rl.models.fp8_tensors import dequantize


def _apply_linear(method: Any, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    weight = dequantize(layer.weight, layer.weight_scale_inv)
    return F.linear(x, weight.to(x.dtype), bias)


def expert_weights(layer: Any, name: str, dtype: torch.dtype) -> Tensor:
    """Return the values of `w13_weight` or `w2_weight`, which may or may not be in FP8."""
    weight: Tensor = getattr(layer, name).data
    if weight.element_size() > 1:
        return weight
    return dequantize(weight, getattr(layer, name + SCALE_SUFFIX)).to(dtype)


def _apply_experts(method: Any, layer: Any, dispatch_output: Any) -> Any:
    from sglang.srt.layers.moe.fused_moe_native import moe_forward_native
    from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput

    x = dispatch_output.hidden_states
    experts = SimpleNamespace(
        num_experts=layer.num_experts,
        w13_weight=expert_weights(layer, "w13_weight", x.dtype),
        w2_weight=expert_weights(layer, "w2_weight", x.dtype),
    )
    output = moe_forward_native(experts, x, dispatch_output.topk_output, method.moe_runner_config)
    return StandardCombineInput(hidden_states=output)


def _take_gfx942_branch(module: Any) -> None:
    module._is_fp8_fnuz = True


def _use_plain_kernels(fp8: Any) -> None:
    fp8.Fp8Config.get_supported_act_dtypes = lambda config: [torch.float32, torch.bfloat16]
    fp8.Fp8LinearMethod.apply = _apply_linear
    fp8.Fp8MoEMethod.apply = _apply_experts


def install() -> None:
    import_hooks.after_import(FP8_MODULE, _take_gfx942_branch)
    import_hooks.after_import(LATENT_LOADER_MODULE, _take_gfx942_branch)
    import_hooks.after_import(FP8_MODULE, _use_plain_kernels)
