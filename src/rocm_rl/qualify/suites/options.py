"""Tell a suite where its model and data are."""

from dataclasses import dataclass, field
from pathlib import Path

from rocm_rl.config.errors import UsageError

DATA_SETS = {
    "dapo": "zhuzilin/dapo-math-17k/dapo-math-17k.jsonl",
    "aime": "zhuzilin/aime-2024/aime-2024.jsonl",
    "geo3k": "chenhegu/geo3k_imgurl/train.parquet",
    "gsm8k": "openai/gsm8k/main/test-00000-of-00001.parquet",
}


@dataclass(frozen=True)
class Options:
    """Where models and data are, and the user's own flags for every run."""

    model_dir: Path | None = None
    data_dir: Path | None = None
    flags: list[str] = field(default_factory=list)

    def model(self, hub_id: str) -> str:
        """Return DIR/OWNER/NAME or DIR/NAME if it exists, and otherwise the hub id."""
        return _local_copy(self.model_dir, hub_id) or hub_id

    def data(self, name: str) -> str:
        hub_path = DATA_SETS[name]
        return _local_copy(self.data_dir, hub_path) or f"hf://datasets/{hub_path}"

    def without_flags(self) -> "Options":
        return Options(self.model_dir, self.data_dir)


def _local_copy(folder: Path | None, hub_path: str) -> str | None:
    """Look in the folder for the whole path, and then for ever shorter ends of it."""
    if not folder:
        return None
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder.")
    parts = hub_path.split("/")
    for start in range(len(parts)):
        candidate = folder.absolute().joinpath(*parts[start:])
        if candidate.exists():
            return str(candidate)
    return None
