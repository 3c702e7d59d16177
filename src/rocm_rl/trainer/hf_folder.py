"""The tensors of a Hugging Face folder, read one at a time from its safetensors shards."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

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

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)
