"""What changes in the plan of a job with images."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from rocm_rl.config.errors import UsageError
from rocm_rl.config.flags import Flags, to_settings
from rocm_rl.config.server_flags import ServerFlags
from rocm_rl.config.settings import DataSettings, Settings
from rocm_rl.models.shape import Config
from rocm_rl.models.vision.config import has_vision_tower
from rocm_rl.rocm.sglang_versions import IMAGES_VARIABLE, host_pixels_flag, pillow_processor_flag
from rocm_rl.rollout.data import fields
from rocm_rl.rollout.data.dataset import split_slice
from rocm_rl.rollout.data.image_column import likely_image_key, multimodal_keys_flag
from rocm_rl.rollout.data.image_parts import image_sources
from rocm_rl.rollout.data.rows import read_rows

PEEKED_ROWS = 100
# For these, SGLang is known to keep our tokens and to count positions as transformers does.
SGLANG_MODEL_TYPES = ("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe")
SGLANG_ENV = {
    IMAGES_VARIABLE: "1",
    # SGLang 0.5.17 would keep an image's embedding across a weight update.
    "SGLANG_VLM_CACHE_SIZE_MB": "0",
    # Otherwise it decodes our tokens, and tokenises the text again.
    "SGLANG_MM_AVOID_RETOKENIZE": "1",
}


def sglang_flags(version: str) -> dict[str, object]:
    """Return the flags under which SGLang prepares an image exactly as the trainer does."""
    flags = pillow_processor_flag(version) | host_pixels_flag(version)
    return flags | {"enable_precise_embedding_interpolation": True}


def _flags_from_data(data: DataSettings) -> Flags:
    """Return the flags that the first rows of a local file call for, if any has an image."""
    name, part = split_slice(data.prompt_data)
    if not Path(name).is_file():
        return {}
    with suppress(UsageError):  # reading the data will report it
        rows = read_rows(Path(name), fields.header_keys(data.input_key), part)
        for row in islice(rows, PEEKED_ROWS):
            messages = fields.messages_of(row, data.input_key, data.tool_key)
            image_key = likely_image_key(row, messages)
            if image_key:
                return {"use_images": True, "multimodal_keys": {"image": image_key}}
            if image_sources(messages):
                return {"use_images": True}
    return {}


def _why_not_sglang(settings: Settings, config: Config) -> str | None:
    if config["model_type"] not in SGLANG_MODEL_TYPES:
        return "SGLang is given images only for Qwen3.5 and Qwen3-VL"
    if settings.images.image_processor_kwargs:
        return "SGLang would count an image's tokens without --image-processor-kwargs"
    return None


def with_image_flags(flags: Flags, config: Config) -> tuple[Flags, list[str]]:
    """Add the flags that follow from a job's images, and return a note on each choice."""
    flags = dict(flags)
    notes = []
    if not flags.get("multimodal_keys") and flags.get("use_images", True):
        if has_vision_tower(config):
            flags |= _flags_from_data(to_settings(flags).data)
        if flags.get("multimodal_keys"):
            flag = multimodal_keys_flag(flags["multimodal_keys"]["image"])
            notes.append(f"The prompts have places for images, which are read as under {flag}.")
    if flags.get("multimodal_keys"):
        flags.setdefault("use_images", True)
    if not flags.get("use_images"):
        return flags, notes

    if not flags.setdefault("apply_chat_template", True):
        raise UsageError(
            "The job has images, and only the chat template knows how to write one. "
            "Drop --no-apply-chat-template, or give --no-use-images."
        )
    if "train_backend" not in flags:
        flags["train_backend"] = "fsdp"
        notes.append("The job has images, so FSDP trains transformers' own model.")
    settings = to_settings(flags)
    reason = _why_not_sglang(settings, config)
    if reason and "engine" not in flags and settings.has_engines:
        flags["engine"] = "transformers"
        notes.append(f"{reason}, so the slower engine on transformers generates.")
    return flags, notes


def image_problems(settings: Settings, config: Config) -> Iterator[str]:
    """Yield what keeps this model or its engine from seeing the job's images."""
    if not settings.images.use_images:
        return
    if not has_vision_tower(config):
        yield f"The job has images, and {settings.model.hf_checkpoint} has no vision tower."
        return
    if settings.engine.engine != "sglang" or not settings.has_engines:
        return
    reason = _why_not_sglang(settings, config)
    if reason:
        yield f"{reason}. Give --engine transformers."
    if "rl_on_policy_target" in ServerFlags.of_job(settings):
        yield "Under --sglang-rl-on-policy-target, SGLang gives images wrong positions. Drop it."
