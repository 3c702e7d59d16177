"""rocm-rl export: write a checkpoint as a Hugging Face folder. Needs no GPU."""

import argparse
import warnings
from pathlib import Path

from rocm_rl.config.hub import fetch_model
from rocm_rl.config.shape import read_config, shape_of
from rocm_rl.errors import UsageError
from rocm_rl.trainer import store


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("rocm-rl export", description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="a --save folder, or one iter_* folder in it")
    parser.add_argument("out", type=Path, help="a new or empty folder")
    parser.add_argument("--ckpt-step", type=int, help="iteration to export instead of the latest")
    parser.add_argument("--hf-checkpoint", help="the model that training began from, if it has moved")
    options = parser.parse_args(argv)
    if not (checkpoint := store.find(options.checkpoint, options.ckpt_step)):
        raise UsageError(f"{options.checkpoint} holds no checkpoint.")
    manifest = store.read_manifest(checkpoint)
    source = options.hf_checkpoint or (manifest.source if Path(manifest.source).is_dir() else manifest.source_name)
    try:
        store.require_same_model(checkpoint, shape_of(read_config(source)))
    except UsageError as error:
        raise UsageError(f"{error} --hf-checkpoint names the model that training began from.") from None
    warnings.simplefilter("ignore")  # Megatron's notes on absent GPU packages
    from rocm_rl.trainer.export import export

    count = export(checkpoint, fetch_model(source), options.out.absolute())
    print(f"Wrote {count} tensors of iteration {manifest.iteration} to {options.out}")
    return 0
