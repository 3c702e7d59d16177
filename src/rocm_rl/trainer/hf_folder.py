"""A Hugging Face folder: its tensors read one at a time, or written shard by shard."""

import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from rocm_rl.config.hub import SIDE_FILES
from rocm_rl.errors import UsageError

INDEX = "model.safetensors.index.json"


class HfFolder(Mapping[str, Tensor]):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if (folder / INDEX).exists():
            paths = [folder / name for name in set(json.loads((folder / INDEX).read_text())["weight_map"].values())]
        elif not (paths := list(folder.glob("*.safetensors"))):
            raise UsageError(f"{folder} holds no *.safetensors weights.")
        self._files = {}
        for path in sorted(paths):
            try:
                file = safe_open(path, "pt")
            except (OSError, SafetensorError) as error:
                raise UsageError(f"Cannot read {path}: {error}. Was its download cut short?") from None
            self._files.update(dict.fromkeys(file.keys(), file))

    def __getitem__(self, name: str) -> Tensor:
        return self._files[name].get_tensor(name)

    def shape_of(self, name: str) -> list[int]:
        return self._files[name].get_slice(name).get_shape()

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def write_folder(out: Path, shards: Iterable[dict[str, Tensor]], source: Path) -> int:
    """With the config and tokenizer of `source`. Returns the number of tensors."""
    files: dict[str, str] = {}
    size = 0
    for number, tensors in enumerate(shards, 1):
        save_file(tensors, out / f"model-{number:05d}.safetensors", {"format": "pt"})
        files |= dict.fromkeys(tensors, f"model-{number:05d}.safetensors")
        size += sum(tensor.nbytes for tensor in tensors.values())
    for file in source.iterdir():
        if file.suffix in SIDE_FILES:
            shutil.copyfile(file, out / file.name)
    (out / INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": files}, indent=1))
    return len(files)
