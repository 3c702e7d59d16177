"""Parameter counts, FLOPs and stored sizes of a whole model, added up from its blocks."""

import re
from functools import lru_cache

from rocm_rl.models.blocks import ModelBlocks, blocks_of
from rocm_rl.models.families import FAMILIES
from rocm_rl.models.shape import Config, ModelShape, shape_of, text_config

# Families that are only planned and served. Tests check that each one's count is within 10% of
# transformers' count, or of the published one.
ALSO_COUNTED = (
    "deepseek_v2",
    "deepseek_v32",
    "deepseek_v4",
    "deepseek_ref",
    "glm_moe_dsa",
    "kimi_k25",
    "gpt_oss",
    "llama4",
    "minimax_m2",
    "mimo_v2_flash",
    "mistral",
    "mixtral",
    "qwen2_moe",
    "qwen3_next",
    "qwen3_vl",
    "qwen3_vl_moe",
    "gemma2",
    "granite",
    "olmo2",
    "olmo3",
    "phi3",
    "smollm3",
    "seed_oss",
    "glm",
)
FOUR_BIT_BYTES = 0.55  # per parameter, with the scales
FLOPS_PER_MULTIPLY_ADD = 6  # 2 in the forward pass and 4 in the backward pass
FORWARD_SHARE = 1 / 3  # of the FLOPs of a forward and a backward pass


@lru_cache(maxsize=32)
def text_parameters(shape: ModelShape, mtp: bool = False) -> int:
    """Return the parameters of the text model, with or without its MTP layers."""
    blocks = ModelBlocks(shape)
    layers = blocks.layers + blocks.mtp_layers if mtp else blocks.layers
    in_layers = sum(layer.parameters for layer in layers)
    tables = 1 if shape.tied else 2
    final_norm = shape.hidden
    return in_layers + tables * shape.vocab * shape.hidden + final_norm


@lru_cache(maxsize=32)
def active_parameters(shape: ModelShape) -> float:
    """Return the parameters of the decoder's layers that one token meets."""
    layers = ModelBlocks(shape).layers
    return sum(layer.parameters - layer.mlp.unused_parameters for layer in layers)


def training_flops(shape: ModelShape, lengths: list[tuple[int, int]]) -> float:
    """Return the FLOPs of the matrix products in a forward and a backward pass.

    `lengths` has each sample's total length and response length. The output head sees only the
    responses, attention is causal, and recomputation does not count.
    """
    layers = ModelBlocks(shape).layers
    per_token = active_parameters(shape)
    per_token_pair = sum(layer.attention.multiply_adds_per_token_pair() for layer in layers)
    per_response_token = shape.hidden * shape.vocab

    multiply_adds = 0.0
    for length, response_length in lengths:
        decoder = length * (per_token + length * per_token_pair)
        multiply_adds += decoder + response_length * per_response_token
    return FLOPS_PER_MULTIPLY_ADD * multiply_adds


def stored_parameters(config: Config) -> int:
    """Return all that the published checkpoint holds, including parts that are never trained."""
    shape = shape_of(config)
    blocks = blocks_of(shape)
    total = text_parameters(shape, mtp=True)
    total += shape.mtp_layers * blocks.mtp.copied_parameters
    for layer in blocks.layers + blocks.mtp_layers:
        total += layer.attention.untrained_parameters(config)

    # Only Qwen's vision tower is counted. Another publisher's is a few per cent of its model.
    vision = config.get("vision_config") or {}
    if "num_position_embeddings" in vision:
        total += _vision_parameters(vision)
    return total


def known_parameters(config: Config) -> int | None:
    """Return the stored parameters, or None for a family that the formulas are not tested on."""
    family = shape_of(config).family
    if family in FAMILIES or family in ALSO_COUNTED:
        return stored_parameters(config)
    return None


def stored_bytes(config: Config, dtype_bytes: int = 2) -> float:
    """Return the size of the weights. A parameter that is not quantised takes `dtype_bytes`."""
    shape = shape_of(config)
    parameters = stored_parameters(config)
    if shape.fp8:
        return parameters

    text = text_config(config)
    quantization = config.get("quantization_config") or text.get("quantization_config")
    is_four_bit = re.search(r"fp4|bits': 4", str(quantization))
    if not is_four_bit:
        return parameters * dtype_bytes

    # A MoE model quantises only its routed experts, and a dense model all of its layers.
    layers = ModelBlocks(shape).layers
    in_experts = sum(layer.mlp.expert_parameters for layer in layers)
    quantized = in_experts or sum(layer.parameters for layer in layers)
    return quantized * FOUR_BIT_BYTES + (parameters - quantized) * dtype_bytes


def fp8_bytes(config: Config, dtype_bytes: int) -> float:
    """Return the size of the weights with the layers in FP8. Scales add less than 0.1%."""
    blocks = blocks_of(shape_of(config))
    in_layers = sum(layer.parameters for layer in blocks.layers + blocks.mtp_layers)
    return in_layers + (stored_parameters(config) - in_layers) * dtype_bytes


def format_parameters(count: int) -> str:
    """Format a parameter count, as in `4.02B`."""
    if count >= 1e12:
        return f"{count / 1e12:.3g}T"
    if count >= 1e9:
        return f"{count / 1e9:.3g}B"
    return f"{count / 1e6:.3g}M"


def _vision_parameters(vision: Config) -> int:
    hidden = vision["hidden_size"]
    ffn = vision["intermediate_size"]
    biases_and_norms = ffn + 9 * hidden
    layer = 4 * hidden * hidden + 2 * hidden * ffn + biases_and_norms

    patch_values = vision["in_channels"] * vision["temporal_patch_size"] * vision["patch_size"] ** 2
    patch_embedding = hidden * (patch_values + 1)
    position_embedding = hidden * vision["num_position_embeddings"]

    merged = hidden * vision["spatial_merge_size"] ** 2
    merger = (merged + 1) * (merged + vision["out_hidden_size"]) + 2 * hidden
    return vision["depth"] * layer + patch_embedding + position_embedding + merger
