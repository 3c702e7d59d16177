"""Write an export in block-wise FP8, the format of DeepSeek's and Qwen's FP8 releases."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from torch import Tensor

from rocm_rl.config.errors import UsageError
from rocm_rl.models.families import FAMILIES
from rocm_rl.models.fp8 import Fp8Format, stored_format
from rocm_rl.models.fp8_tensors import quantized
from rocm_rl.models.shape import Config, read_json_object, shape_of
from rocm_rl.plan.fp8_rollouts import largest_block
from rocm_rl.trainer.checkpoint.side_files import CONFIG


class Fp8Export:
    """Quantises the files of an export, and then describes them in its config."""

    def __init__(self, config: Config) -> None:
        """`config` is that of the model that training began from."""
        shape = shape_of(config)
        if shape.family not in FAMILIES:
            raise UsageError(f"--dtype fp8 is for these families: {', '.join(FAMILIES)}.")
        block = largest_block(shape)
        if not block:
            raise UsageError("--dtype fp8: this model's sizes are not multiples of 64.")
        self.format = stored_format(config) or Fp8Format(block=block)
        self._kept_modules: list[str] = []
        self.note = "FP8 rounds away small changes. Evaluate this export, and keep the checkpoint."
        if shape.family == "llama":
            self.note += " SGLang by itself skips an FP8 Llama's scales, so use `rocm-rl serve`."

    def quantize(self, files: Iterable[dict[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
        for tensors in files:
            for name, tensor in tensors.items():
                if tensor.dim() == 2 and not self.format.quantizes(name):
                    self._kept_modules.append(name.removesuffix(".weight"))
            yield dict(quantized(tensors.items(), self.format))

    def update_config(self, folder: Path) -> None:
        """Name every matrix that was left alone, since not all loaders know which those are."""
        fp8 = self.format.model_copy(update={"kept_modules": tuple(self._kept_modules)})
        config = fp8.added_to(read_json_object(folder / CONFIG))
        (folder / CONFIG).write_text(json.dumps(config, indent=1), encoding="utf-8")
