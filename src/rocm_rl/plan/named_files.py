"""Files that flags name and that change the plan. A dry run may be for another machine, so it only warns of one."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, NonNegativeInt, PositiveInt, ValidationError

from rocm_rl.config import peft
from rocm_rl.config.flags import PASSTHROUGH, Flags, option
from rocm_rl.config.lora_settings import Lora
from rocm_rl.config.lora_targets import adapted
from rocm_rl.config.settings import Settings
from rocm_rl.config.shape import ModelShape, is_hub_id, read_config, shape_of
from rocm_rl.config.yaml_files import read_yaml
from rocm_rl.errors import UsageError

ONE_KIND = "Engines here all serve the trained model, at one width: give --rollout-num-gpus-per-engine."


class EngineGroup(BaseModel, extra="forbid"):
    worker_type: Literal["regular", "placeholder"] = "regular"
    num_gpus: NonNegativeInt
    num_gpus_per_engine: PositiveInt | None = None
    overrides: dict[str, Any] = {}


def _engine_flags(file: str, given: Flags) -> Flags:
    """Of --sglang-config."""
    try:
        model, *others = read_yaml(file, "--sglang-config")["sglang"]
        groups = [EngineGroup(**group) for group in model.get("server_groups") or model["engine_groups"]]
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"--sglang-config {file}: {first['loc'][0]}: {first['msg'].lower()}. {ONE_KIND}") from None
    except (LookupError, TypeError, ValueError, AttributeError):
        raise UsageError(f"--sglang-config {file} must list models under `sglang`, with `server_groups`.") from None
    groups = [group for group in groups if group.worker_type == "regular"]
    usual = model.get("num_gpus_per_engine") or given.get("rollout_num_gpus_per_engine", 1)
    kinds = [(group.num_gpus_per_engine or usual, group.overrides) for group in groups]
    is_trained = model.get("update_weights", True) and model.get("model_path") in (None, given.get("hf_checkpoint"))
    if others or not is_trained or not kinds or kinds.count(kinds[0]) < len(kinds):
        raise UsageError(f"--sglang-config {file} has a model that is not trained, or engines that differ. {ONE_KIND}")
    width, overrides = kinds[0]
    flags: Flags = {"rollout_num_gpus": sum(group.num_gpus for group in groups), "rollout_num_gpus_per_engine": width}
    for name, value in overrides.items():
        if value is not False:
            words = value if isinstance(value, list) else [] if value is True else [value]
            flags[PASSTHROUGH + name.replace("-", "_")] = list(map(str, words))
    return flags


def _adapter_flags(folder: Path, given: Flags, shape: ModelShape) -> Flags:
    stored = peft.flags_of(folder, shape)
    for name in ("lora_rank", "lora_alpha"):
        if given.get(name, stored[name]) != stored[name]:
            raise UsageError(f"{option(name)} contradicts the adapter's, which is {stored[name]:g}. Drop the flag.")
    asked = stored | {name: given[name] for name in ("target_modules", "exclude_modules") if name in given}
    if adapted(shape, Lora(**asked)) != adapted(shape, Lora(**stored)):
        raise UsageError(f"The adapter in {folder} has other modules. Drop --target-modules and --exclude-modules.")
    return asked | {"lora_type": given.get("lora_type", "canonical_lora"), "lora_adapter_path": str(folder)}


def with_named_files(given: Flags, shape: ModelShape) -> Flags:
    flags = dict(given)
    if "sglang_config" in flags and Path(flags["sglang_config"]).exists():
        flags |= _engine_flags(flags.pop("sglang_config"), given)
    if "lora_adapter_path" in flags:
        folder = Path(flags["lora_adapter_path"]).absolute()
        if folder.exists() or not flags.get("lora_rank"):
            flags |= _adapter_flags(folder, given, shape)
    return flags


def teacher_shape(settings: Settings, student: ModelShape) -> ModelShape | None:
    """Of one in the trainer. If it is not here, it is taken to be like the student."""
    name = settings.algorithm.opd_teacher_load
    if not name or settings.algorithm.teacher != "megatron":
        return None
    return shape_of(read_config(name)) if is_hub_id(name) or Path(name).exists() else student


def absent_files(settings: Settings) -> list[str]:
    names = {
        "--custom-config-path": settings.plugins.custom_config_path,
        "--sglang-config": settings.engine.sglang_config,
        "--lora-adapter-path": settings.lora.lora_adapter_path,
    }
    return [f"{flag}: there is no {name}." for flag, name in names.items() if name and not Path(name).exists()]


def require_files(settings: Settings) -> None:
    if absent := absent_files(settings):
        raise UsageError(absent[0])
