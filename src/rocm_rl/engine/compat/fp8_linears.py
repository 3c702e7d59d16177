"""The linear layers of SGLang 0.5.17 or 1.0.1 whose weights are in block FP8."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from rocm_rl.engine.kernels import fp8_projections
from rocm_rl.engine.kernels.fp8_projections import BlockFp8

# Rounding the activations to FP8 changes a product by about 3%.
MAX_PRODUCT_ERROR = 0.2


def is_fp8(module: Any) -> bool:
    return hasattr(module, "weight_scale_inv")


def weight_of(linear: Any) -> BlockFp8:
    block_size = linear.quant_method.quant_config.weight_block_size[0]
    return BlockFp8(linear.weight, linear.weight_scale_inv, block_size)


def is_supported(linear: Any) -> bool:
    """Say whether the weight lies in memory as a checkpoint has it. AITER may have shuffled it."""
    method = linear.quant_method
    if type(method).__name__ != "Fp8LinearMethod" or method.use_marlin or method.use_mxfp8:
        return False
    if "aiter" in getattr(method.w8a8_block_fp8_linear, "__name__", "aiter"):
        return False
    return fp8_projections.is_supported(weight_of(linear))


def _with_unrounded_input(linear: Any, args: tuple[Tensor], output: tuple[Tensor, Any]) -> Any:
    x = args[0]
    sglang_product, deferred_bias = output
    product = F.linear(x, weight_of(linear).dequantized(x.dtype), linear.bias)
    error = (product.float() - sglang_product.float()).norm()
    if error > MAX_PRODUCT_ERROR * product.float().norm():
        raise ValueError("SGLang reads an FP8 weight in another layout")
    return product, deferred_bias


@contextmanager
def activations_unrounded(model: Any) -> Iterator[None]:
    """Make SGLang's FP8 products keep their inputs' precision, as ours do.

    Over a whole model, their rounding adds up to as much as a wrong kernel would change. So a trial
    compares each product with SGLang's by itself, and the whole step without that rounding.
    """
    with ExitStack() as hooks:
        for linear in filter(is_fp8, model.modules()):
            hooks.enter_context(linear.register_forward_hook(_with_unrounded_input))
        yield
