"""Write the folders from which SGLang serves a checkpoint or a PEFT adapter."""

import shutil
from pathlib import Path

import torch

from rocm_rl.config.errors import UsageError
from rocm_rl.config.settings import LoraSettings
from rocm_rl.engine.sglang_adapter import server_config, server_tensors
from rocm_rl.models.lora import peft
from rocm_rl.models.lora.files import write_adapter
from rocm_rl.models.shape import read_config, shape_of
from rocm_rl.models.weight_files import INDEX, weight_files
from rocm_rl.trainer.checkpoint import export, fingerprints, side_files, store
from rocm_rl.trainer.lora.names import adapter_rules, in_peft_form, read_adapter


def _is_checkpoint(trained: Path) -> bool:
    return (trained / store.MANIFEST).exists()


def require_same_base(trained: Path, base: Path) -> None:
    """Refuse a base model that the checkpoint, or an adapter that we exported, did not have."""
    if _is_checkpoint(trained):
        fingerprints.require_same_source(trained, base)
        return
    expected = peft.base_fingerprint_of(trained)
    if expected and expected != fingerprints.base_fingerprint(base):
        raise UsageError(
            f"{base} has other base weights than those that the adapter in {trained} was trained "
            "with. Give that model as --hf-checkpoint, "
            "or --allow-changed-weights if you mean to change it."
        )


def whole_model(
    checkpoint: Path, source: Path, scratch: Path, on_gpu: bool, trust_remote_code: bool
) -> Path:
    """Export a checkpoint of a whole model, and return its folder."""
    dtype = torch.bfloat16 if on_gpu else None  # SGLang would run an fp32 model in fp16 there
    export.write_model(
        checkpoint, store.verify(checkpoint), source, scratch, dtype, trust_remote_code
    )
    return scratch


def _copy_adapter_settings(adapter: Path, model: Path) -> None:
    template = adapter / side_files.CHAT_TEMPLATE
    if template.exists():
        side_files.set_chat_template(model, template.read_text(encoding="utf-8-sig"))
    generation_config = adapter / side_files.GENERATION_CONFIG
    if generation_config.exists():
        shutil.copyfile(generation_config, model / generation_config.name)


def base_with_adapter(
    trained: Path, lora: LoraSettings, base: Path, scratch: Path
) -> tuple[Path, list[str]]:
    """Return a folder of the base model, and SGLang's arguments that load the adapter.

    `trained` is a checkpoint or a PEFT folder. The model gets its chat template and stop tokens.
    """
    shape = shape_of(read_config(str(base)))
    model = scratch / "model"
    model.mkdir()
    for file in (*weight_files(base), *base.glob(INDEX)):
        (model / file.name).symlink_to(file)
    if _is_checkpoint(trained):
        manifest = store.verify(trained)
        tensors = export.stored_adapter(trained, shape, lora)
        side_files.copy_side_files(side_files.tokenizer_folder(manifest, base), model)
        side_files.add_trained_settings(model, manifest)
    else:
        rules = adapter_rules(shape, lora)
        tensors = in_peft_form(dict(read_adapter(trained, shape, rules)), rules)
        side_files.copy_side_files(base, model)
        _copy_adapter_settings(trained, model)

    adapter = scratch / "adapter"
    adapter.mkdir()
    tensors = server_tensors(tensors, shape, lora)
    write_adapter(adapter, tensors, server_config(shape, lora))
    return model, ["--lora-paths", f"{peft.SERVED_ADAPTER}={adapter}"]
