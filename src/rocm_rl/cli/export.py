"""rocm-rl export: write a checkpoint as a Hugging Face folder, or its adapter as a PEFT folder.

It needs no GPU.
"""

import argparse
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from rocm_rl.config.errors import UsageError
from rocm_rl.config.hub import fetch_model
from rocm_rl.models.rope_scaling import with_trained_rope
from rocm_rl.models.shape import read_config, shape_of, with_tied_head
from rocm_rl.models.weight_files import weight_files
from rocm_rl.plan.converted import refuse_foreign_checkpoint
from rocm_rl.trainer.checkpoint import compatibility, store

if TYPE_CHECKING:
    from rocm_rl.trainer.checkpoint.export import Exported

TORCH_TYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp8": "float8_e4m3fn"}


def add_changed_weights_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--allow-changed-weights",
        action="store_true",
        help="go on although the base model is not the one that was trained on",
    )


def source_of(checkpoint: Path, hf_checkpoint: str | None) -> str:
    """Return the name of the model that training began from, unless the user has given it."""
    manifest = store.read_manifest(checkpoint)
    if hf_checkpoint:
        source = hf_checkpoint
    elif Path(manifest.source).is_dir():
        source = manifest.source
    else:
        source = manifest.source_name
    try:
        config = with_trained_rope(read_config(source), manifest.config)
        if shape_of(manifest.config).tied:
            # It was trained with no head of its own, whatever the folder stores.
            config = with_tied_head(config, True)
        compatibility.require_same_model(checkpoint, shape_of(config))
    except UsageError as error:
        advice = "--hf-checkpoint names the model that training began from."
        raise UsageError(f"{error} {advice}") from None
    return source


def _source_folder(checkpoint: Path, hf_checkpoint: str | None, as_adapter: bool) -> Path | None:
    """Return the starting model's folder. An adapter can be written without it."""
    if hf_checkpoint or not as_adapter:
        return fetch_model(source_of(checkpoint, hf_checkpoint))
    source = Path(store.read_manifest(checkpoint).source)
    return source if weight_files(source) else None


def _write(checkpoint: Path, options: argparse.Namespace, as_adapter: bool) -> "Exported":
    source = _source_folder(checkpoint, options.hf_checkpoint, as_adapter)
    manifest = store.verify(checkpoint)
    warnings.simplefilter("ignore")  # Megatron's notes on absent GPU packages
    import torch

    from rocm_rl.trainer.checkpoint import export, fingerprints

    if source and not options.allow_changed_weights:
        fingerprints.require_same_source(checkpoint, source)
    dtype = getattr(torch, TORCH_TYPES[options.dtype]) if options.dtype else None
    out = options.out.resolve()
    with export.draft_beside(out) as draft:
        if as_adapter:
            is_folder = options.hf_checkpoint and Path(options.hf_checkpoint).is_dir()
            base = str(source) if is_folder else options.hf_checkpoint
            exported = export.write_peft(checkpoint, manifest, draft, base, dtype)
        else:
            assert source
            exported = export.write_model(
                checkpoint, manifest, source, draft, dtype, options.trust_remote_code
            )
        draft.replace(out)
    return exported


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("rocm-rl export", description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="a --save folder, or one iter_* folder in it")
    parser.add_argument("out", type=Path, help="a new or empty folder")
    parser.add_argument("--ckpt-step", type=int, help="iteration to export instead of the latest")
    parser.add_argument(
        "--hf-checkpoint", help="the model that training began from, if it has moved"
    )
    parser.add_argument(
        "--merge",
        action="store_true",
        help="merge an adapter into its base model, and write the whole model",
    )
    parser.add_argument(
        "--dtype",
        choices=TORCH_TYPES,
        help="type of the weights. fp8 quantises the layers' matrices in blocks "
        "(default: the starting model's, or fp32 if that would lose what was learnt)",
    )
    parser.add_argument(
        "--trust-remote-code",
        action="store_true",
        help="run the Python files that come with the model, if FSDP trained it with them",
    )
    add_changed_weights_option(parser)
    return parser.parse_args(argv)


def main(argv: list[str]) -> int:
    options = _parse(argv)
    refuse_foreign_checkpoint(options.checkpoint)
    checkpoint = store.find(options.checkpoint, options.ckpt_step)
    if not checkpoint:
        raise UsageError(f"{options.checkpoint} holds no checkpoint.")
    if options.out.exists() and (options.out.is_file() or any(options.out.iterdir())):
        raise UsageError(f"{options.out} already exists and is not empty. Name a new folder.")

    manifest = store.read_manifest(checkpoint)
    as_adapter = bool(manifest.lora) and not options.merge
    if as_adapter and options.dtype == "fp8":
        raise UsageError("An adapter cannot be written in FP8. Add --merge for the whole model.")
    exported = _write(checkpoint, options, as_adapter)
    if exported.note:
        print(exported.note)
    form = ", as a PEFT adapter" if as_adapter else ""
    print(
        f"Wrote {exported.tensors} tensors of iteration {manifest.iteration} to {options.out}{form}"
    )
    return 0
