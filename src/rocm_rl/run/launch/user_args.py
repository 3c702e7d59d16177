"""Build the `args` of a user's function: the job's flags in one flat namespace, as in Miles."""

from importlib.resources import files
from types import SimpleNamespace
from typing import Any

import yaml

from rocm_rl.config import flags as flag_io
from rocm_rl.config.foreign import MODEL_SWITCHES, MODEL_VALUES
from rocm_rl.config.plugin_flags import added_defaults
from rocm_rl.config.settings import DEFAULT_TURNS, EpisodeSettings, Settings
from rocm_rl.models.shape import ModelShape
from rocm_rl.plan.placement import gpu_counts


def flat_args(settings: Settings, shape: ModelShape | None = None) -> SimpleNamespace:
    """Return our flags, and every other flag of Miles and slime at its default."""
    flags = _our_flags(settings)
    # The defaults of the flags that plug-ins add in their `add_arguments`.
    for name, default in added_defaults(flags).items():
        if flags.get(name) is None:
            flags[name] = default

    sglang_flags = {
        f"sglang_{name}": " ".join(words) or True
        for name, words in settings.engine.passthrough.items()
    }
    args = _miles_defaults() | _model_flags(shape) | _derived_flags(settings)
    args |= sglang_flags | flags | settings.plugins.custom_args
    return SimpleNamespace(**args)


def _our_flags(settings: Settings) -> dict[str, Any]:
    flags: dict[str, Any] = {}
    for _, section in settings:
        flags.update(dict(section))
    flags |= {alias: flags[name] for alias, name in flag_io.ALIASES.items()}
    # Unset episode flags are left out, since a plug-in may have its own default for `max_turns`.
    for name in EpisodeSettings.model_fields.keys() - settings.episodes.model_fields_set:
        del flags[name]
    if settings.plugins.generates:
        flags["rollout_num_gpus"] = gpu_counts(settings)[1]
        flags["generate_max_turns"] = settings.episodes.max_turns or DEFAULT_TURNS

    # Miles fills in these flags when they are not given, so its plug-ins expect a value.
    fallbacks = {
        "over_sampling_batch_size": settings.rollout.rollout_batch_size,
        "global_batch_size": settings.step_samples,
        "eps_clip_high": settings.algorithm.eps_clip,
        "eval_reward_key": settings.reward.reward_key,
    }
    for name, fallback in fallbacks.items():
        if flags[name] is None:
            flags[name] = fallback
    return flags


def _miles_defaults() -> dict[str, Any]:
    text = files("rocm_rl.config").joinpath("miles_defaults.yaml").read_text(encoding="utf-8")
    listed = yaml.safe_load(text)
    defaults = dict.fromkeys(listed["default_none"])
    return defaults | dict.fromkeys(listed["default_false"], False) | listed["others"]


def _derived_flags(settings: Settings) -> dict[str, Any]:
    """Return the attributes that Miles computes from flags that we have too."""
    algorithm = settings.algorithm
    return {
        "eval_max_context_len": settings.rollout.rollout_max_context_len,
        "grpo_std_normalization": not algorithm.disable_grpo_std_normalization,
        "rewards_normalization": not algorithm.disable_rewards_normalization,
        "use_critic": algorithm.has_critic,
        "world_size": gpu_counts(settings)[0],
    }


def _model_flags(shape: ModelShape | None) -> dict[str, Any]:
    """Return Megatron's flags of the model. Only the main sizes are set, and the rest are None."""
    flags: dict[str, Any] = dict.fromkeys((*MODEL_VALUES, *MODEL_SWITCHES))
    if shape:
        flags["num_layers"] = shape.layers
        flags["hidden_size"] = shape.hidden
        flags["ffn_hidden_size"] = shape.ffn
        flags["num_attention_heads"] = shape.heads
        flags["num_query_groups"] = shape.kv_heads
        flags["kv_channels"] = shape.head_dim
        flags["vocab_size"] = shape.vocab
        flags["max_position_embeddings"] = shape.max_positions
    if shape and shape.experts:
        flags["num_experts"] = shape.experts.n_routed_experts
        flags["moe_router_topk"] = shape.experts.num_experts_per_tok
    return flags
