"""Describe block-wise FP8 weights: which tensors are quantised, and how a config says so.

A quantised matrix `NAME.weight` is stored in e4m3fn, beside `NAME.weight_scale_inv`, which has one
factor for each square block. `fp8_tensors.py` does the arithmetic.
"""

from functools import cache
from typing import Any

from pydantic import BaseModel

from rocm_rl.config.errors import UsageError
from rocm_rl.config.settings.engine import FP8_BLOCK_SIZES
from rocm_rl.models.shape import Config

CONFIG_KEY = "quantization_config"
SCALE_SUFFIX = "_scale_inv"  # after a weight's name. Despite the name, the scale multiplies
POWER_OF_TWO_SCALES = "ue8m0"
# The linear layers that SGLang runs in FP8, by the last part of their names.
QUANTIZED_MODULES = (
    *("q_proj", "k_proj", "v_proj", "o_proj"),
    *("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"),
    *("in_proj_qkv", "in_proj_z", "out_proj"),
    *("gate_proj", "up_proj", "gate_up_proj", "down_proj"),
)
# SGLang would quantise these too, unless the config names them. The last three are GatedDeltaNet's,
# and narrower than a block.
ALWAYS_KEPT = ("lm_head", "visual", "in_proj_a", "in_proj_b", "in_proj_ba")


@cache  # each weight update asks again, and a MoE has thousands of tensors
def _is_kept(module: str, kept_modules: tuple[str, ...]) -> bool:
    paths = (kept.removeprefix("model.") for kept in (*ALWAYS_KEPT, *kept_modules))
    return any(f".{path}." in f".{module}." for path in paths)


class Fp8Format(BaseModel, frozen=True):
    """How a model's weights are quantised."""

    block: int = FP8_BLOCK_SIZES[0]
    power_of_two_scales: bool = False
    kept_modules: tuple[str, ...] = ()  # those that a checkpoint's config leaves unquantised

    def quantizes(self, name: str) -> bool:
        """Say whether a tensor is quantised. SGLang decides by the same rule."""
        module = name.removesuffix(".weight")  # stacked experts have no such ending
        if module.rpartition(".")[2] not in QUANTIZED_MODULES:
            return False
        return not _is_kept(module, self.kept_modules)

    def added_to(self, config: Config) -> Config:
        """Return a copy of a model's config that describes this format."""
        quantization: dict[str, Any] = {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [self.block, self.block],
            "modules_to_not_convert": list(dict.fromkeys([*ALWAYS_KEPT, *self.kept_modules])),
        }
        if self.power_of_two_scales:
            quantization["scale_fmt"] = POWER_OF_TWO_SCALES
        return config | {CONFIG_KEY: quantization}


def stored_format(config: Config) -> Fp8Format | None:
    """Return the format of an FP8 checkpoint, or None if the config is not that of one."""
    quantization = config.get(CONFIG_KEY) or {}
    if "fp8" not in str(quantization.get("quant_method")):
        return None

    block_size = quantization.get("weight_block_size") or []
    has_known_blocks = block_size in [[block, block] for block in FP8_BLOCK_SIZES]
    is_dynamic = quantization.get("activation_scheme", "dynamic") == "dynamic"
    if quantization["quant_method"] != "fp8" or not has_known_blocks or not is_dynamic:
        raise UsageError(
            "An FP8 model must have quant_method fp8, activation_scheme dynamic, and a "
            "weight_block_size of [128, 128] or [64, 64]. Use this one's bf16 release, with "
            "--sglang-quantization fp8."
        )
    kept = quantization.get("ignored_layers") or quantization.get("modules_to_not_convert") or []
    return Fp8Format(
        block=block_size[0],
        power_of_two_scales=quantization.get("scale_fmt") == POWER_OF_TWO_SCALES,
        kept_modules=tuple(str(module).rstrip(".") for module in kept),
    )


def without_quantization(config: Config) -> Config:
    """Return a copy of the config that describes the same model with dequantised weights."""
    return {key: value for key, value in config.items() if key != CONFIG_KEY}
