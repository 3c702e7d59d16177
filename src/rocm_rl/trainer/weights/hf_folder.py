"""Read a Hugging Face folder one tensor at a time, or write one file by file."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from rocm_rl.config.errors import UsageError
from rocm_rl.models.fp8 import SCALE_SUFFIX, stored_format, without_quantization
from rocm_rl.models.fp8_tensors import dequantize
from rocm_rl.models.shape import is_mxfp4, read_json_object
from rocm_rl.models.weight_files import INDEX, text_model_name, weight_files, with_default_mode
from rocm_rl.trainer.checkpoint.side_files import CONFIG, copy_side_files


def _open_safetensors(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (OSError, SafetensorError) as error:
        raise UsageError(f"Cannot read {path}: {error}. Was its download cut short?") from None


class HfFolder(Mapping[str, Tensor]):
    """The tensors of a folder, under the names that its config calls for. They load on access.

    FP8 weights are dequantised to fp32, and their scales are not listed.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        paths = weight_files(folder)
        if not paths:
            raise UsageError(f"{folder} holds no *.safetensors weights.")
        config_path = folder / CONFIG
        is_text_only = config_path.exists() and "text_config" not in read_json_object(config_path)

        self._files: dict[str, Any] = {}
        self._stored_names: dict[str, str] = {}
        for path in paths:
            file = _open_safetensors(path)
            for stored_name in file.keys():  # noqa: SIM118 (it is not a dict)
                name = text_model_name(stored_name) if is_text_only else stored_name
                self._files[name] = file
                self._stored_names[name] = stored_name
        self._names = dict.fromkeys(name for name in self._files if not name.endswith(SCALE_SUFFIX))

    def shape_of(self, name: str) -> list[int]:
        """Return a tensor's shape without reading its values."""
        return self._files[name].get_slice(self._stored_names[name]).get_shape()

    def is_quantized(self, name: str) -> bool:
        return name + SCALE_SUFFIX in self._files

    def as_stored(self, name: str) -> Tensor:
        """Return a tensor without dequantising it. `name` may also be that of a scale."""
        return self._files[name].get_tensor(self._stored_names[name])

    def __getitem__(self, name: str) -> Tensor:
        if not self.is_quantized(name):
            return self.as_stored(name)
        scales = self.as_stored(name + SCALE_SUFFIX)
        return dequantize(self.as_stored(name), scales)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def write_folder(out: Path, shards: Iterable[dict[str, Tensor]], source: Path) -> int:
    """Write a file for each shard, and copy the config and tokenizer of `source`.

    The copied config describes weights that are not quantised. Return the number of tensors.
    """
    weight_map: dict[str, str] = {}
    total_size = 0
    for number, tensors in enumerate(shards, start=1):
        with with_default_mode(out / f"model-{number:05d}.safetensors") as path:
            save_file(tensors, path, {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, path.name)
        total_size += sum(tensor.nbytes for tensor in tensors.values())

    copy_side_files(source, out)
    if (out / CONFIG).exists():
        config = read_json_object(out / CONFIG)
        if stored_format(config) or is_mxfp4(config):
            (out / CONFIG).write_text(json.dumps(without_quantization(config), indent=1))
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    (out / INDEX).write_text(json.dumps(index, indent=1))
    return len(weight_map)
