"""One file for each model family, named by its `model_type`, each with a class `Family`."""

import importlib

from rocm_rl.config.shape import ModelShape
from rocm_rl.trainer.families.llama import Family


def family_of(shape: ModelShape) -> Family:
    return importlib.import_module(f"{__name__}.{shape.family}").Family(shape)
