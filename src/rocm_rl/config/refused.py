"""The flags of Miles and slime that we refuse, each with the reason and the nearest alternative."""

from fnmatch import fnmatchcase
from typing import NamedTuple


class RefusedFlags(NamedTuple):
    patterns: list[str]  # each matches a flag's name or `name=value`, with the shell's wildcards
    reason: str


REFUSED = [
    RefusedFlags(
        ["fp8_*"],
        "FP8 training is not supported. For FP8 rollouts alone, use --sglang-quantization fp8.",
    ),
    RefusedFlags(
        ["true_on_policy_mode"],
        "Trainer and engine have their own kernels, so their log-probs are not bitwise equal. "
        "The nearest is --use-tis.",
    ),
    RefusedFlags(
        ["eval_max_in_flight"],
        "The engines of --eval-num-gpus get their weights from the trainer, one version at a time, "
        "so no evaluation is queued. The nearest is --eval-overflow-policy.",
    ),
    RefusedFlags(
        ["opd_top_k_strategy=[!o]*", "opd_top_k_strategy=only?t*"],
        "Only the student's likeliest tokens are scored. "
        "The nearest is --opd-top-k-strategy only-student.",
    ),
    RefusedFlags(
        [
            "custom_pg_loss_reducer_function_path",
            "custom_loss_function_path",
            "loss_type=custom_loss",
        ],
        "A loss of your own is a rocm_rl.Algorithm, under --custom-algorithm-path. "
        "For Dr.GRPO, give --pg-loss-divisor.",
    ),
    RefusedFlags(
        ["finetune", "no_load_optim", "no_load_rng"],
        "--load always resumes the whole state. "
        "To start from a checkpoint's weights, `rocm-rl export` it as --hf-checkpoint.",
    ),
    RefusedFlags(
        ["no_check_for_nan_in_loss_and_grad"],
        "A step that is not finite is always refused. Drop the flag.",
    ),
    RefusedFlags(
        ["moe_router_freeze_gate"],
        "The router is trained with the model. The nearest is LoRA, which leaves it frozen.",
    ),
    RefusedFlags(
        ["beta_fast", "beta_slow"],
        "YaRN takes these from the rope_scaling in config.json. Drop the flag.",
    ),
    RefusedFlags(
        ["allgather_cp"],
        "That split is for sparse attention. The nearest is --cp-comm-type all_gather.",
    ),
    RefusedFlags(
        ["data_pad_size_multiplier"],
        "Sequences are padded only as far as the layout needs. Drop the flag.",
    ),
    RefusedFlags(
        [
            "dsv4_*",
            "dsa_*",
            "experimental_attention_variant",
            "enable_experimental",
            "model_name",
            "*activation_func_clamp*",
            "custom_model_provider_path",
        ],
        "No family that can be trained here has this architecture. "
        "`rocm-rl plan` names the faults of the command as it is.",
    ),
]


def why_refused(name: str, words: list[str]) -> str | None:
    """Return the reason if the flag is refused, with these words as its value."""
    with_value = f"{name}={' '.join(words)}"
    for patterns, reason in REFUSED:
        for pattern in patterns:
            if fnmatchcase(name, pattern) or fnmatchcase(with_value, pattern):
                return reason
    return None
