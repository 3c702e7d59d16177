"""The flags of the self-test, which runs a miniature on the job's own layout and kernels."""

from rocm_rl.config.flags import Flags, to_settings, without
from rocm_rl.config.settings import (
    CheckpointSettings,
    DebuggingSettings,
    EpisodeSettings,
    EvaluationSettings,
    LoraSettings,
    PluginSettings,
    RewardSettings,
    TrackingSettings,
)

SELF_TEST_FLAGS: Flags = {
    "num_rollout": 2,
    # A miniature's usual text is so regular that a wrong kernel could hide in it.
    "rollout_temperature": 3.0,
    "rollout_top_p": 1.0,
    "rollout_top_k": -1,
    "rollout_max_response_len": 48,
    "custom_rm_path": "rocm_rl.qualify.self_test.job.reward",
    "check_weight_update_equal": True,
    "attention_dropout": 0.0,
    "hidden_dropout": 0.0,
    "save": False,
}
# The self-test writes none of the job's outputs, and does without its episodes and rewards.
DROPPED_SECTIONS = (
    CheckpointSettings,
    TrackingSettings,
    EvaluationSettings,
    EpisodeSettings,
    PluginSettings,
    RewardSettings,
    DebuggingSettings,
)
DROPPED_FLAGS = (
    "dynamic_sampling_filter_path",
    "rehearsal_rollouts",
    "rollout_stop",
    "rollout_max_context_len",
    "use_opd",
    "overlong_buffer_len",
    "num_steps_per_rollout",
    "lora_dropout",
)
DROPPED_PREFIXES = ("ci_", "opd_")


def _is_dropped(name: str) -> bool:
    if name in DROPPED_FLAGS or name.startswith(DROPPED_PREFIXES):
        return True
    return any(name in section.model_fields for section in DROPPED_SECTIONS)


def self_test_flags(job_flags: Flags) -> Flags:
    """Return the self-test's flags. They still name the real model, and are shrunk afterwards."""
    flags = {name: value for name, value in job_flags.items() if not _is_dropped(name)}
    flags |= SELF_TEST_FLAGS
    if flags.get("train_backend") == "fsdp":  # the adapters are PEFT's, so it tests the whole model
        flags = without(flags, LoraSettings.model_fields)
    # The user's correction may read the plug-in flags, which have just been dropped.
    if to_settings(flags).algorithm.correction == "own":
        del flags["custom_tis_function_path"]
        flags |= {"use_tis": False, "use_rs": False}
    flags["global_batch_size"] = to_settings(job_flags).rollout_samples
    return flags
