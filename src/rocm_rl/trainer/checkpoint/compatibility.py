"""Refuse to load a checkpoint into a job that has another model, or other adapters."""

from functools import partial
from pathlib import Path

from rocm_rl.config.errors import UsageError
from rocm_rl.config.settings import LoraSettings
from rocm_rl.models.lora.targets import adapted_projections, patterns
from rocm_rl.models.shape import ModelShape, shape_of
from rocm_rl.trainer.checkpoint.store import read_manifest

# The context length, and whether the weights that training began from are stored in FP8.
MAY_DIFFER = ("tower", "max_positions", "fp8", "unsupported")


def require_same_model(checkpoint: Path, shape: ModelShape) -> None:
    """Raise unless the checkpoint's model has this shape, but for `MAY_DIFFER`."""
    saved_shape = shape_of(read_manifest(checkpoint).config)
    for name, value in shape:
        saved_value = getattr(saved_shape, name)
        if saved_value != value and name not in MAY_DIFFER:
            raise UsageError(
                f"{checkpoint} is another model's: its {name} is {saved_value}, not {value}. "
                "Use another folder."
            )


def require_same_backend(checkpoint: Path, backend: str) -> None:
    saved_backend = read_manifest(checkpoint).backend
    if saved_backend != backend:
        raise UsageError(
            f"{checkpoint} resumes only with --train-backend {saved_backend}. To change the "
            "backend, `rocm-rl export` it and give the result as --hf-checkpoint."
        )


def require_same_adapters(checkpoint: Path, lora: LoraSettings, shape: ModelShape) -> None:
    """Raise unless the checkpoint has the adapters that `lora` describes, or neither has any."""
    manifest = read_manifest(checkpoint)
    saved_lora = manifest.lora
    describe = partial(_describe_adapters, shape=shape, backend=manifest.backend)
    if describe(saved_lora) == describe(lora):
        return
    if not saved_lora:
        raise UsageError(
            f"{checkpoint} holds a whole model, and no adapter. To put adapters on it, "
            "`rocm-rl export` it and give the result as --hf-checkpoint."
        )
    raise UsageError(
        f"{checkpoint} holds other adapters than this job's. It resumes with {_flags(saved_lora)}"
    )


def _describe_adapters(lora: LoraSettings | None, shape: ModelShape, backend: str) -> object:
    """Return a value that is equal for two settings if they give the same adapters."""
    if not lora or not lora.lora_rank:
        return None
    if backend == "fsdp":
        modules = [set(patterns(words)) for words in (lora.target_modules, lora.exclude_modules)]
        return lora.lora_rank, lora.scale, modules
    sizes = [
        (projection, projection.sizes(lora)) for projection in adapted_projections(shape, lora)
    ]
    return lora.scale, sizes


def _flags(lora: LoraSettings) -> str:
    flags = [
        f"--lora-rank {lora.lora_rank}",
        f"--lora-alpha {lora.lora_alpha:g}",
        f"--lora-type {lora.lora_type}",
        f"--target-modules {','.join(lora.target_modules)}",
    ]
    if lora.exclude_modules:
        flags.append(f"--exclude-modules {','.join(lora.exclude_modules)}")
    if lora.experts_shared_outer_loras:
        flags.append("--experts-shared-outer-loras")
    return " ".join(flags)
