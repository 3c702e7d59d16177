"""Read the files that flags name, and that change the plan.

A dry run may be for another machine, so a missing file is only a warning until the job runs.
"""

from pathlib import Path

from rocm_rl.config.engine_groups import with_engine_groups
from rocm_rl.config.errors import UsageError
from rocm_rl.config.eval_sets import read_eval_config
from rocm_rl.config.flags import Flags, option
from rocm_rl.config.settings import LoraSettings, Settings
from rocm_rl.models.lora import peft
from rocm_rl.models.lora.targets import adapted_projections
from rocm_rl.models.shape import ModelShape, is_hub_id, read_config, shape_of

SFT_EVAL_KEYS = {"name", "path", "input_key", "label_key", "tool_key"}


def with_named_files(given_flags: Flags, shape: ModelShape) -> Flags:
    """Return a copy of the flags, with those that the named files stand for."""
    flags = dict(given_flags)
    if "sglang_config" in flags and Path(flags["sglang_config"]).exists():
        file = flags.pop("sglang_config")
        flags = with_engine_groups(flags, file)
    if "eval_config" in flags and Path(flags["eval_config"]).exists():
        _check_eval_config(flags["eval_config"], is_sft=flags.get("loss_type") == "sft_loss")
    if "lora_adapter_path" in flags:
        folder = Path(flags["lora_adapter_path"]).absolute()
        if folder.exists() or not flags.get("lora_rank"):  # with no rank, nothing can be planned
            flags |= _adapter_flags(folder, given_flags, shape)
    return flags


def _check_eval_config(file: str, is_sft: bool) -> None:
    """Refuse a wrong key already in the plan, and also one that this job would not use."""
    for eval_set in read_eval_config(file):
        sampling_keys = sorted(eval_set.model_fields_set - SFT_EVAL_KEYS)
        if is_sft and sampling_keys:
            raise UsageError(
                f"--eval-config {file}: SFT's evaluation samples nothing. "
                f"Remove {', '.join(sampling_keys)}."
            )


def _adapter_flags(folder: Path, given_flags: Flags, shape: ModelShape) -> Flags:
    """Return the LoRA flags of a stored adapter. Refuse given flags that contradict it."""
    uses_fsdp = given_flags.get("train_backend") == "fsdp"
    stored = peft.flags_for_fsdp(folder) if uses_fsdp else peft.flags_of(folder, shape)
    for name in ("lora_rank", "lora_alpha"):
        if name in given_flags and given_flags[name] != stored[name]:
            raise UsageError(
                f"{option(name)} contradicts the adapter's, which is {stored[name]:g}. "
                "Drop the flag."
            )

    flags = dict(stored)
    for name in ("target_modules", "exclude_modules"):
        if name in given_flags:
            flags[name] = given_flags[name]
    if uses_fsdp:  # only the trainer knows which modules the flags name
        return flags | {"lora_adapter_path": str(folder)}
    if adapted_projections(shape, LoraSettings(**flags)) != adapted_projections(
        shape, LoraSettings(**stored)
    ):
        raise UsageError(
            f"The adapter in {folder} has other modules. "
            "Drop --target-modules and --exclude-modules."
        )
    flags["lora_type"] = given_flags.get("lora_type", "canonical_lora")
    flags["lora_adapter_path"] = str(folder)
    return flags


def teacher_shape(settings: Settings, student: ModelShape) -> ModelShape | None:
    """Return the shape of a teacher in the trainer, or the student's if its folder is missing."""
    name = settings.algorithm.opd_teacher_load
    if not name or settings.algorithm.teacher != "megatron":
        return None
    if is_hub_id(name) or Path(name).exists():
        return shape_of(read_config(name))
    return student


def absent_files(settings: Settings) -> list[str]:
    """Return a message for each named file that this machine lacks."""
    paths = {
        "--custom-config-path": settings.plugins.custom_config_path,
        "--sglang-config": settings.engine.sglang_config,
        "--lora-adapter-path": settings.lora.lora_adapter_path,
        "--forecast-from": settings.forecast.forecast_from,
    }
    messages = []
    for flag, path in paths.items():
        if path and not Path(path).exists():
            messages.append(f"{flag}: there is no {path}.")
    return messages


def require_files(settings: Settings) -> None:
    messages = absent_files(settings)
    if messages:
        raise UsageError(messages[0])
