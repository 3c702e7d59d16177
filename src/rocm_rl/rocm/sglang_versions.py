"""Record where SGLang's releases differ. No other module compares its version."""

import re

from packaging.version import InvalidVersion, Version

# An old flag -> the release that replaced it, and its replacements.
RENAMED_FLAGS = {
    "cuda_graph_bs": ("0.5.16", ["cuda_graph_bs_decode"]),
    "cuda_graph_max_bs": ("0.5.16", ["cuda_graph_max_bs_decode"]),
    "disable_cuda_graph": ("0.5.17", ["disable_decode_cuda_graph", "disable_prefill_cuda_graph"]),
    "nsa_prefill_backend": ("0.5.17", ["dsa_prefill_backend"]),
    "nsa_decode_backend": ("0.5.17", ["dsa_decode_backend"]),
    "max_loras_per_batch": ("1.0.1", ["max_device_loras"]),
}
# The releases whose internals engine/compat/ was written against.
HOOKED_RELEASES = ("0.5.17", "1.0.1")

# A plan starts SGLang through this module when it must be patched. It reads the next variables.
PATCHED_SERVER_MODULE = "rocm_rl.engine.compat.launch"
PATCHES_VARIABLE = "ROCM_RL_SGLANG_PATCHES"
IMPORT_VARIABLE = "ROCM_RL_SGLANG_IMPORT"  # a module that each server process imports first
IMAGES_VARIABLE = "ROCM_RL_SGLANG_IMAGES"  # set if requests may have images
FP8_VARIABLE = "ROCM_RL_FP8_UPDATES"  # set if the server takes weight updates in FP8
# Without update sessions, an FP8 update begins and ends with these custom weight loaders.
BEGIN_FP8_UPDATE = "rocm_rl.engine.compat.fp8_updates.begin_update"
END_FP8_UPDATE = "rocm_rl.engine.compat.fp8_updates.end_update"

TOKENS_VARIABLE = "ROCM_RL_SAMPLE_TOKENS"  # tells --fast-engine the length of the longest sample


def _is_at_least(version: str, release: str) -> bool:
    try:
        return Version(version).release >= Version(release).release
    except InvalidVersion:  # an unlabelled source build is most likely recent
        return True


def _names_in_version(flag: str, version: str) -> list[str]:
    if flag in RENAMED_FLAGS:
        release, replacements = RENAMED_FLAGS[flag]
        if _is_at_least(version, release):
            return replacements
    return [flag]


def rename_flags_for_version(arguments: dict[str, list[str]], version: str) -> dict[str, list[str]]:
    """Return server arguments under the names that this version of SGLang knows."""
    renamed = {}
    for flag, values in arguments.items():
        for name in _names_in_version(flag, version):
            renamed[name] = values
    return renamed


def is_release(version: str, *releases: str) -> bool:
    """Say whether the version's first three numbers are those of one of the releases."""
    numbers = re.findall(r"\d+", version)
    return ".".join(numbers[:3]) in releases


def pillow_processor_flag(version: str) -> dict[str, object]:
    """Return the flag that makes a server resize images with Pillow, and not with torchvision."""
    if _is_at_least(version, "1.0.1"):
        return {"image_processor_backend": "pil"}
    return {"disable_fast_image_processor": True}


def host_pixels_flag(version: str) -> dict[str, object]:
    """Return the flag that makes a server pass pixels between its processes in host memory.

    On NVIDIA, 0.5.17 would set 1 GiB of the GPU aside for that, which Pillow's pixels never use.
    """
    return {"mm_feature_transport": "cpu"} if is_release(version, "0.5.17") else {}


def has_update_sessions(version: str) -> bool:
    """Say whether a weight update must be within /begin_weight_update and /end_weight_update."""
    return _is_at_least(version, "0.5.23")


def broadcast_reaches_draft(version: str) -> bool:
    """Say whether a broadcast updates the EAGLE draft model, and not only the target model."""
    return has_update_sessions(version)


def tokenizer_workers_check_api_key(version: str) -> bool:
    """Say whether a server with several tokenizer workers can check an API key."""
    return _is_at_least(version, "1.0.1")


def lora_supports_speculation(version: str) -> bool:
    """Say whether LoRA works together with speculative decoding."""
    return _is_at_least(version, "1.0.1")
