"""Models and data by name: a local path as it is, anything else from the Hugging Face hub into its cache."""

import os
from pathlib import Path

from rocm_rl.errors import UsageError

HUB = "hf://"
SIDE_FILES = (".json", ".txt", ".jinja", ".model", ".py")  # what a model's folder holds beside its weights


def cache_dir() -> Path:
    """Where rocm-rl keeps what it can make again."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rocm-rl"
    return Path(os.environ.get("ROCM_RL_CACHE") or default).absolute()


def fetch_file(name: str) -> Path:
    """`name` is a path, hf://OWNER/MODEL/FILE or hf://datasets/OWNER/NAME/FILE."""
    if not name.startswith(HUB):
        return Path(name).absolute()
    from huggingface_hub import hf_hub_download

    kind = "dataset" if name.startswith(f"{HUB}datasets/") else "model"
    parts = name.removeprefix(HUB).removeprefix("datasets/").split("/", 2)
    if len(parts) < 3:
        raise UsageError(f"{name} names no file. Write hf://datasets/OWNER/NAME/FILE.")
    try:
        return Path(hf_hub_download("/".join(parts[:2]), parts[2], repo_type=kind))
    except Exception as error:
        raise _unavailable(name, error) from None


def fetch_model(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name).absolute()
    from huggingface_hub import snapshot_download

    wanted = [f"*{suffix}" for suffix in (".safetensors", *SIDE_FILES)]
    try:
        return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns=["*/*"]))
    except Exception as error:
        raise _unavailable(name, error) from None


def _unavailable(name: str, error: Exception) -> UsageError:
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    return UsageError(f"{name} is not on this machine, and the hub did not supply it: {reason}")
