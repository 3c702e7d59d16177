"""Refuse weights that the trainer or the engines would fail on, or read unlike transformers.

The plan checks the folders that are on this machine. A launch checks again, after its downloads.
"""

import math
import shlex
from collections.abc import Mapping
from pathlib import Path

from rocm_rl.config.errors import UsageError
from rocm_rl.config.settings import Settings
from rocm_rl.models.blocks.moe import STACKED_GATE_UP
from rocm_rl.models.fp8 import SCALE_SUFFIX, stored_format
from rocm_rl.models.lora import peft
from rocm_rl.models.rope_scaling import with_rope_flags
from rocm_rl.models.shape import ModelShape, read_config, shape_of
from rocm_rl.models.tensor_sizes import may_stay_untrained, tensor_sizes
from rocm_rl.models.weight_files import (
    StoredTensor,
    has_separate_head,
    stored_tensors,
    text_model_name,
)
from rocm_rl.plan.converted import require_copy

FLOAT_TYPES = ("BF16", "F16", "F32")
FP8_TYPE = "F8_E4M3"


def _how_to_save_again(model: object) -> str:
    """Return the end of a sentence that tells the user to have transformers save the model."""
    code = (
        "import sys, transformers as t; old, new = sys.argv[1:]; "
        "t.AutoModelForCausalLM.from_pretrained(old, dtype='auto').save_pretrained(new); "
        "t.AutoTokenizer.from_pretrained(old).save_pretrained(new)"
    )
    command = f'python -c "{code}" {shlex.quote(str(model))} NEW_FOLDER'
    return f"save it again, and give NEW_FOLDER instead: {command}"


def _without_fp8_scales(folder: Path, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Return the tensors but the scales, once each FP8 weight has proved to have the right ones."""
    weights = {name: tensor for name, tensor in tensors.items() if tensor.dtype == FP8_TYPE}
    if not weights:
        return tensors
    fp8 = stored_format(read_config(str(folder)))
    if not fp8:
        raise UsageError(
            f"{folder} holds {next(iter(weights))} in FP8, and its config.json has no "
            "quantization_config that says how."
        )
    for name, weight in weights.items():
        if "model.visual." in name:
            raise UsageError(f"{folder} has an FP8 vision tower. Use the model's bf16 release.")
        blocks = tuple(math.ceil(size / fp8.block) for size in weight.shape[-2:])
        scales = tensors.get(name + SCALE_SUFFIX)
        expected_shape = weight.shape[:-2] + blocks
        if not scales or scales.shape != expected_shape or scales.dtype not in FLOAT_TYPES:
            raise UsageError(
                f"{folder} holds {name} in FP8, and no {name}{SCALE_SUFFIX} with a factor for each "
                f"block of {fp8.block} by {fp8.block}, which its config.json calls for."
            )
    scale_names = {name + SCALE_SUFFIX for name in weights}
    return {name: tensor for name, tensor in tensors.items() if name not in scale_names}


def _read_tensors(folder: Path, shape: ModelShape) -> dict[str, StoredTensor]:
    """Return the folder's tensors, under the names that the trainer looks for."""
    if (folder / peft.CONFIG).exists():
        raise UsageError(
            f"{folder} holds a PEFT adapter, which transformers would apply and the trainer would "
            "not. Move it to a folder of its own, and give that as --lora-adapter-path or merge it "
            "with PEFT."
        )
    tensors = _without_fp8_scales(folder, stored_tensors(folder))
    if not tensors and any(folder.glob("pytorch_model*.bin")):
        raise UsageError(
            f"{folder} holds its weights as .bin files, and only safetensors are read. "
            f"Have transformers {_how_to_save_again(folder)}"
        )
    if shape.nested:
        return tensors
    return {text_model_name(name): tensor for name, tensor in tensors.items()}


def _check_tensors(
    folder: Path, shape: ModelShape, tensors: Mapping[str, StoredTensor], with_mtp: bool
) -> None:
    """Refuse tensors whose names, types or shapes are not those that the config calls for."""
    expected = tensor_sizes(shape, tensors, with_mtp)
    advice = f"If transformers loads the model, have it {_how_to_save_again(folder)}"

    missing = [name for name in expected if name not in tensors]
    if missing and all(name.startswith(shape.mtp_prefix) for name in missing):
        raise UsageError(
            f"{folder} lacks {missing[0]}, so --enable-mtp-training has no MTP layer to train. "
            "transformers leaves that layer out when it saves a model."
        )
    if missing:
        raise UsageError(f"{folder} lacks {missing[0]} ({len(missing)} missing in all). {advice}")

    unexpected = tensors.keys() - expected.keys() - shape.copies().keys()
    for name in sorted(unexpected):
        if not may_stay_untrained(name, shape):
            raise UsageError(
                f"{folder} holds {name}, which a {shape.family} trainer has no place for. {advice}"
            )

    for name, size in expected.items():
        stored = tensors[name]
        if stored.dtype not in (*FLOAT_TYPES, FP8_TYPE):
            raise UsageError(
                f"{folder} holds {name} as {stored.dtype}. Use the model's bf16 release."
            )
        if stored.shape != size:
            raise UsageError(
                f"{folder} holds {name} with the shape {list(stored.shape)}, and its config.json "
                f"calls for {list(size)}. Correct config.json."
            )


def _check_loads_in_sglang(
    folder: Path, shape: ModelShape, tensors: Mapping[str, StoredTensor]
) -> None:
    moe = shape.traits.moe
    if not moe or moe.stacked:
        return
    if any(name.endswith(STACKED_GATE_UP) for name in tensors):
        raise UsageError(
            f"{folder} holds each layer's experts as one tensor, which SGLang does not load into a "
            f"{shape.family} model. Have transformers {_how_to_save_again(folder)}"
        )


def _require_same_config(ref_load: str, planned: ModelShape, stored: ModelShape) -> None:
    """Refuse a --ref-load whose own config is not the one that its weights would run under."""
    ignored = {"max_positions"}
    if planned.fp8 or stored.fp8:  # the other one may be the same model in bf16
        ignored |= {"fp8", "unsupported"}
    if planned.rope["rope_type"] == stored.rope["rope_type"] == "default":
        ignored.add("rope")
    for name, value in planned:
        stored_value = getattr(stored, name)
        if name not in ignored and stored_value != value:
            raise UsageError(
                f"--ref-load {ref_load} is another model than --hf-checkpoint: its {name} is "
                f"{stored_value}, not {value}. Give it as --hf-checkpoint, and drop --ref-load."
            )


def _check_teacher(folder: Path) -> None:
    shape = shape_of(read_config(str(folder)))
    tensors = _read_tensors(folder, shape)
    if tensors:
        _check_tensors(folder, shape, tensors, with_mtp=False)


def check_weights(
    settings: Settings,
    shape: ModelShape,
    weights: Path,
    teacher: Path | None,
    copies: Mapping[str, str],
) -> None:
    """Check the trainer's initial weights, its teacher's, and the converted `copies`, by flag.

    A folder that holds only a config is enough to plan and to rehearse, so it passes.
    """
    if not settings.has_trainer:
        return
    ref_load = settings.model.ref_load
    if ref_load and (weights / "config.json").exists():
        stored_shape = shape_of(with_rope_flags(read_config(str(weights)), settings.model))
        _require_same_config(ref_load, planned=shape, stored=stored_shape)
    # Of a model on the hub, the plan saw only the config.
    if shape.tied and has_separate_head(weights):
        raise UsageError(
            f"{weights} holds an output head of its own, though its config ties that to the "
            f"embedding. To train it with that head, give --hf-checkpoint {weights}"
        )

    tensors = _read_tensors(weights, shape)
    if settings.uses_fsdp:  # transformers decides what a folder must hold, as the trainer loads it
        return
    if tensors:
        _check_tensors(weights, shape, tensors, with_mtp=settings.algorithm.enable_mtp_training)
        if settings.has_engines and settings.engine.engine == "sglang":
            _check_loads_in_sglang(weights, shape, tensors)
        # A converted copy is of the bf16 release, so only the tensors that are not FP8 can match.
        exact = {name: tensor for name, tensor in tensors.items() if tensor.dtype != FP8_TYPE}
        for flag, checkpoint in copies.items():
            require_copy(flag, Path(checkpoint), shape, exact)
    if teacher and teacher.is_dir():
        _check_teacher(teacher)


def check_local_weights(settings: Settings, shape: ModelShape, copies: Mapping[str, str]) -> None:
    """Check what can be checked before any download."""
    weights = Path(settings.model.ref_load or settings.model.hf_checkpoint)
    algorithm = settings.algorithm
    teacher = None
    if algorithm.teacher == "megatron" and algorithm.opd_teacher_load:
        teacher = Path(algorithm.opd_teacher_load)
    check_weights(settings, shape, weights, teacher, copies)


def require_safetensors(name: str, folder: Path) -> None:
    """Refuse a fetched model that has no weights. Only safetensors are fetched from the hub."""
    if not stored_tensors(folder):
        raise UsageError(
            f"{name} holds no *.safetensors weights. "
            f"If it has .bin files, have transformers {_how_to_save_again(name)}"
        )
