"""A folder of checkpoints, in Megatron's layout. One becomes the latest only when it is whole and on disk.

latest_checkpointed_iteration.txt
iter_0000002/            Megatron's files, and manifest.json with the checksum of each
iter_0000003.partial/    being written
earlier/1/               what another job had saved here, as a folder of this same form
"""

import hashlib
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from rocm_rl.config.lora_settings import Lora
from rocm_rl.config.lora_targets import adapted
from rocm_rl.config.settings import MomentType
from rocm_rl.config.shape import ModelShape, shape_of
from rocm_rl.errors import RunError, UsageError
from rocm_rl.trainer import pickles

TRACKER, MANIFEST = "latest_checkpointed_iteration.txt", "manifest.json"
VERSION = 3  # the newest that this release reads


class Manifest(BaseModel, frozen=True):
    version: int = 1  # the oldest format that can hold it
    iteration: int
    prompts_used: int
    optimizer_steps: int
    config: dict[str, Any]  # the model's config.json
    source: str  # the Hugging Face folder that training began from
    source_name: str
    mtp: bool
    layout: dict[str, Any]
    moments: dict[str, MomentType] = {}  # the stored type of each that is not fp32. fp16 is scaled as in adam.py
    lora: Lora | None = None  # if it holds adapters, and none of the model
    hashes: dict[str, str] | None = None  # of weights and optimizer state, by layer
    files: dict[str, str] = {}  # SHA-256


def version_for(moments: dict[str, MomentType], lora: Lora | None) -> int:
    """A release that would misread a checkpoint refuses it by this."""
    if lora or "param" in moments:
        return 3
    return 2 if moments else 1


def checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            digest.update(block)
    return digest.hexdigest()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def iterations(folder: Path) -> dict[int, Path]:
    """A `.replaced` folder counts only where a save was killed between taking it away and putting its heir there."""
    paths = sorted(folder.glob("iter_*"), reverse=True)
    return {int(m[1]): path for path in paths if (m := re.fullmatch(r"iter_(\d+)(\.replaced)?", path.name))}


def draft_folder(folder: Path, iteration: int) -> Path:
    return folder / f"iter_{iteration:07d}.partial"


def start_draft(folder: Path, iteration: int) -> None:
    for abandoned in folder.glob("iter_*.partial"):
        shutil.rmtree(abandoned)
    draft_folder(folder, iteration).mkdir(parents=True)


def _archive(folder: Path, checkpoints: list[Path]) -> None:
    archived = next(place for number in count(1) if not (place := folder / "earlier" / str(number)).exists())
    archived.mkdir(parents=True)
    for path in checkpoints:
        path.rename(archived / path.stem)
    (archived / TRACKER).write_text(str(max(iterations(archived))))


def publish(
    folder: Path, manifest: Manifest, keep: int | None, archive: bool = False, retain: int | None = None
) -> None:
    """With `archive` all that is there already is another job's, and moves aside.

    With `retain`, an earlier checkpoint stays only if its number of rounds is a multiple of that.
    """
    draft = draft_folder(folder, manifest.iteration)
    final, replaced = draft.with_suffix(""), draft.with_suffix(".replaced")
    (draft / MANIFEST).write_text(manifest.model_dump_json(indent=1))
    for path in (*draft.iterdir(), draft):
        _sync(path)
    if final.exists():
        shutil.rmtree(replaced, ignore_errors=True)
        final.rename(replaced)
    draft.rename(final)
    tracker = folder / f"{TRACKER}.new"
    tracker.write_text(str(manifest.iteration))
    _sync(tracker)
    tracker.replace(folder / TRACKER)
    _sync(folder)
    others = [path for path in (*iterations(folder).values(), replaced) if path != final and path.exists()]
    if archive and others:
        _archive(folder, others)
    shutil.rmtree(replaced, ignore_errors=True)
    # Later iterations are those that --ckpt-step went back from. They are not ours to count or to delete.
    ours = [path for number, path in sorted(iterations(folder).items()) if number <= manifest.iteration]
    kept = [path for path in ours if path == final or not retain or (int(path.stem[5:]) + 1) % retain == 0]
    for old in set(ours) - set(kept[-keep:] if keep else kept):
        shutil.rmtree(old.rename(old.with_suffix(".partial")))


def find(folder: Path, step: int | None = None) -> Path | None:
    """None only where nothing was ever saved."""
    if (folder / MANIFEST).exists():
        return folder
    if folder.is_file() or (folder / "config.json").exists():
        raise UsageError(f"{folder} is not a checkpoint folder. A Hugging Face model goes to --hf-checkpoint.")
    saved = iterations(folder)
    present = f"It holds: {', '.join(map(str, sorted(saved))) or 'none'}."
    if step is None and not (folder / TRACKER).exists():
        if saved:
            raise RunError(f"{folder} has checkpoints but no {TRACKER}. Choose one with --ckpt-step. {present}")
        return None
    named = str(step) if step is not None else (folder / TRACKER).read_text(errors="replace").strip()
    if not named.isdecimal() or int(named) not in saved:
        error = RunError if step is None else UsageError
        raise error(f"{folder} has no iteration {named!r}{f', which {TRACKER} names' * (step is None)}. {present}")
    return saved[int(named)]


def _damaged(checkpoint: Path, cause: str) -> RunError:
    return RunError(f"The checkpoint {checkpoint} is damaged: {cause}. --ckpt-step can name an earlier one.")


def read_manifest(checkpoint: Path) -> Manifest:
    try:
        manifest = Manifest.model_validate_json((checkpoint / MANIFEST).read_bytes())
    except (OSError, ValidationError):
        raise _damaged(checkpoint, f"its {MANIFEST} is missing or unreadable (or rocm-rl did not write it)") from None
    if manifest.version > VERSION:
        raise UsageError(f"{checkpoint} has format {manifest.version}; this release reads up to {VERSION}.")
    return manifest


def verify(checkpoint: Path) -> Manifest:
    manifest = read_manifest(checkpoint)

    def check(name: str) -> None:
        if not (checkpoint / name).is_file():
            raise _damaged(checkpoint, f"{name} is missing")
        if checksum(checkpoint / name) != manifest.files[name]:
            raise _damaged(checkpoint, f"the checksum of {name} has changed")

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(check, manifest.files))
    pickles.refuse_foreign_code(checkpoint)
    return manifest


def require_same_model(checkpoint: Path, shape: ModelShape) -> None:
    theirs = shape_of(read_manifest(checkpoint).config)
    if differing := [name for name, value in shape if getattr(theirs, name) != value and name != "max_positions"]:
        name = differing[0]
        raise UsageError(
            f"{checkpoint} is another model's: its {name} is {getattr(theirs, name)}, not {getattr(shape, name)}. "
            "Use another folder."
        )


def _adapters(lora: Lora | None, shape: ModelShape) -> object:
    if not (lora and lora.lora_rank):
        return None
    return lora.scale, [(one, one.sizes(lora)) for one in adapted(shape, lora)]


def require_same_adapters(checkpoint: Path, lora: Lora, shape: ModelShape) -> None:
    theirs = read_manifest(checkpoint).lora
    if _adapters(theirs, shape) == _adapters(lora, shape):
        return
    if not theirs:
        raise UsageError(
            f"{checkpoint} holds a whole model, and no adapter. To put adapters on it, `rocm-rl export` it and give "
            "the result as --hf-checkpoint."
        )
    shared = " --experts-shared-outer-loras" if theirs.experts_shared_outer_loras else ""
    excluded = f" --exclude-modules {','.join(theirs.exclude_modules)}" if theirs.exclude_modules else ""
    raise UsageError(
        f"{checkpoint} holds other adapters than this job's. It resumes with --lora-rank {theirs.lora_rank} "
        f"--lora-alpha {theirs.lora_alpha:g} --lora-type {theirs.lora_type} "
        f"--target-modules {','.join(theirs.target_modules)}{excluded}{shared}"
    )
