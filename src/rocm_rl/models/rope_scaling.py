"""Write YaRN or linear RoPE scaling into a model's config."""

from copy import deepcopy

from rocm_rl.config.settings import ModelSettings
from rocm_rl.models.shape import YARN_KEYS, Config, shape_of, text_config

ORIGINAL_LENGTH = "original_max_position_embeddings"
# These entries stand beside a scaling's own, and stay when it is replaced.
UNSCALED_KEYS = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")


def with_rope_flags(config: Config, flags: ModelSettings) -> Config:
    """Return the config as --rotary-scaling-factor and its companion flags change it."""
    factor = flags.rotary_scaling_factor
    if factor is None:
        return config
    shape = shape_of(config)
    original_length = flags.original_max_position_embeddings
    if original_length is None:
        original_length = shape.rope.get(ORIGINAL_LENGTH, shape.max_positions)
    # Without the original length, SGLang would multiply the context by the factor once more.
    scaling = {"rope_type": flags.rope_type, "factor": factor, ORIGINAL_LENGTH: original_length}
    if shape.latent:
        # DeepSeek's models were trained with these, and Megatron's recipes repeat only the factor.
        scaling |= {key: shape.rope[key] for key in YARN_KEYS if key in shape.rope}
    return _with_scaling(config, scaling, max_positions=int(original_length * factor))


def with_trained_rope(config: Config, trained: Config) -> Config:
    """Return the config with the scaling that a checkpoint was trained with, if it had one."""
    shape = shape_of(config)
    trained_shape = shape_of(trained)
    if trained_shape.rope["rope_type"] not in ("yarn", "linear"):
        return config
    if shape.rope == trained_shape.rope and shape.max_positions >= trained_shape.max_positions:
        return config
    return _with_scaling(config, trained_shape.rope, trained_shape.max_positions)


def _with_scaling(config: Config, scaling: Config, max_positions: int) -> Config:
    config = deepcopy(config)
    text = text_config(config)
    # A file of transformers 5 has `rope_parameters`, unless someone has added the older key.
    is_nested = "rope_parameters" in text and not text.get("rope_scaling")
    section = "rope_parameters" if is_nested else "rope_scaling"
    earlier = text.get(section) or {}
    kept = {key: earlier[key] for key in UNSCALED_KEYS if key in earlier}
    text[section] = kept | scaling
    text["max_position_embeddings"] = max_positions
    return config
