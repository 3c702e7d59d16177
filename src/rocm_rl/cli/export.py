"""rocm-rl export: write a checkpoint as a Hugging Face folder, or a LoRA checkpoint as a PEFT folder. Needs no GPU."""

import argparse
import warnings
from pathlib import Path

from rocm_rl.config.hub import fetch_model
from rocm_rl.config.shape import read_config, shape_of
from rocm_rl.errors import UsageError
from rocm_rl.trainer import store


def source_of(checkpoint: Path, given: str | None) -> str:
    """The model that training began from."""
    manifest = store.read_manifest(checkpoint)
    source = given or (manifest.source if Path(manifest.source).is_dir() else manifest.source_name)
    try:
        store.require_same_model(checkpoint, shape_of(read_config(source)))
    except UsageError as error:
        raise UsageError(f"{error} --hf-checkpoint names the model that training began from.") from None
    return source


def write(checkpoint: Path, source: Path, out: Path, merge: bool = False) -> int:
    warnings.simplefilter("ignore")  # Megatron's notes on absent GPU packages
    from rocm_rl.trainer.export import export

    return export(checkpoint, source, out.absolute(), merge)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("rocm-rl export", description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="a --save folder, or one iter_* folder in it")
    parser.add_argument("out", type=Path, help="a new or empty folder")
    parser.add_argument("--ckpt-step", type=int, help="iteration to export instead of the latest")
    parser.add_argument("--hf-checkpoint", help="the model that training began from, if it has moved")
    parser.add_argument("--merge", action="store_true", help="of LoRA, write a whole model in place of a PEFT folder")
    options = parser.parse_args(argv)
    if not (checkpoint := store.find(options.checkpoint, options.ckpt_step)):
        raise UsageError(f"{options.checkpoint} holds no checkpoint.")
    manifest = store.read_manifest(checkpoint)
    as_adapter = manifest.lora and not options.merge
    source = Path(manifest.source) if as_adapter else fetch_model(source_of(checkpoint, options.hf_checkpoint))
    count = write(checkpoint, source, options.out, options.merge)
    form = ", as a PEFT adapter" if as_adapter else ""
    print(f"Wrote {count} tensors of iteration {manifest.iteration} to {options.out}{form}")
    return 0
