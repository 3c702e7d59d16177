"""A folder of checkpoints, in Megatron's layout.

    latest_checkpointed_iteration.txt    the tracker, which names the latest checkpoint
    iter_0000002/            Megatron's files, and manifest.json with the checksum of each
    iter_0000003.partial/    a draft, which is being written
    earlier/1/               checkpoints that a job did not continue, as a folder of this same form

A checkpoint becomes the latest only when it is complete and on disk. This module needs no torch.
"""

import hashlib
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from rocm_rl.config.errors import RunError, UsageError
from rocm_rl.config.files import write_atomically
from rocm_rl.config.settings import LoraSettings, MomentType
from rocm_rl.trainer.checkpoint import pickles

TRACKER = "latest_checkpointed_iteration.txt"
MANIFEST = "manifest.json"
FSDP_VERSION = 4
VERSION = 4  # the newest format that this release reads
READ_BYTES = 1 << 24
VERIFY_THREADS = 16


class Manifest(BaseModel, frozen=True):
    """What a checkpoint holds, and what it depends on."""

    version: int = 1  # the oldest format that can hold it
    backend: str = "megatron"  # the --train-backend that wrote it
    iteration: int
    prompts_used: int
    optimizer_steps: int
    critic_steps: int | None = None  # set if it holds PPO's critic too
    config: dict[str, Any]  # the model's config.json
    source: str  # the Hugging Face folder that training began from
    source_name: str
    # The folder of --hf-checkpoint. Under --ref-load, `source` is another.
    tokenizer_source: str | None = None
    chat_template: str | None = None  # the text of --chat-template-path
    image_options: dict[str, Any] = {}  # those of --image-processor-kwargs
    stop_tokens: list[int] = []  # tokens that the model was trained to end its turns with
    # The fingerprints of weights that the checkpoint depends on and does not hold, by their role.
    fingerprints: dict[str, str] = {}
    resumed_from: int | None = None  # the iteration in this same folder that its job resumed from
    temporary: bool = False  # it was saved for --save-minutes, and the next save replaces it
    mtp: bool
    layout: dict[str, Any]
    # The type of each optimizer state that is not fp32. optimizer/state_format.py scales fp16.
    moments: dict[str, MomentType] = {}
    lora: LoraSettings | None = None  # set if it holds adapters, and none of the model's weights
    hashes: dict[str, str] | None = None  # of the weights and the optimizer's state, by layer
    files: dict[str, str] = {}  # the SHA-256 of each


def version_for(moments: dict[str, MomentType], lora: LoraSettings | None) -> int:
    """Return a checkpoint's format version, by which a release that would misread it refuses it."""
    if lora or "param" in moments:
        return 3
    return 2 if moments else 1


def checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(READ_BYTES):
            digest.update(block)
    return digest.hexdigest()


# Reading


def iterations(folder: Path) -> dict[int, Path]:
    """Return the folder's checkpoints by iteration.

    A `.replaced` folder counts only if a save was killed before the new checkpoint took its place.
    """
    checkpoints = {}
    # In reverse order, iter_N comes after iter_N.replaced, and so takes precedence.
    for path in sorted(folder.glob("iter_*"), reverse=True):
        match = re.fullmatch(r"iter_(\d+)(\.replaced)?", path.name)
        if match:
            checkpoints[int(match[1])] = path
    return checkpoints


def iterations_after(folder: Path, iteration: int | None) -> list[Path]:
    """Return the checkpoints that are later than `iteration`, or all of them if that is None."""
    return [
        path
        for number, path in iterations(folder).items()
        if iteration is None or number > iteration
    ]


def find(folder: Path, step: int | None = None) -> Path | None:
    """Return the latest checkpoint, or that of `step`, in a checkpoint folder or a run folder.

    Return None if the folder has no checkpoint at all. `folder` may also be a checkpoint itself.
    """
    if (folder / MANIFEST).exists():
        return folder
    is_run_folder = (folder / "checkpoints" / TRACKER).exists() and (folder / "plan.json").exists()
    if is_run_folder and not (folder / TRACKER).exists():
        folder = folder / "checkpoints"
    if folder.is_file() or (folder / "config.json").exists():
        raise UsageError(
            f"{folder} is not a checkpoint folder. A Hugging Face model goes to --hf-checkpoint."
        )

    saved = iterations(folder)
    listing = ", ".join(map(str, sorted(saved))) or "none"
    if step is not None:
        if step not in saved:
            raise UsageError(f"{folder} has no iteration '{step}'. It holds: {listing}.")
        return saved[step]

    if not (folder / TRACKER).exists():
        if not saved:
            return None
        raise RunError(
            f"{folder} has checkpoints but no {TRACKER}. Choose one with --ckpt-step. "
            f"It holds: {listing}."
        )
    latest = (folder / TRACKER).read_text(errors="replace").strip()
    if not latest.isdecimal() or int(latest) not in saved:
        raise RunError(
            f"{folder} has no iteration {latest!r}, which {TRACKER} names. It holds: {listing}."
        )
    return saved[int(latest)]


def read_manifest(checkpoint: Path) -> Manifest:
    try:
        manifest = Manifest.model_validate_json((checkpoint / MANIFEST).read_bytes())
    except (OSError, ValidationError):
        cause = f"its {MANIFEST} is missing or unreadable (or rocm-rl did not write it)"
        raise _damaged(checkpoint, cause) from None
    if manifest.version > VERSION:
        raise UsageError(
            f"{checkpoint} has format {manifest.version}; this release reads up to {VERSION}."
        )
    return manifest


def verify(checkpoint: Path) -> Manifest:
    """Check every file's checksum, and that the pickles hold no code. Return the manifest."""
    manifest = read_manifest(checkpoint)

    def check_file(name: str) -> None:
        if not (checkpoint / name).is_file():
            raise _damaged(checkpoint, f"{name} is missing")
        if checksum(checkpoint / name) != manifest.files[name]:
            raise _damaged(checkpoint, f"the checksum of {name} has changed")

    with ThreadPoolExecutor(VERIFY_THREADS) as pool:
        list(pool.map(check_file, manifest.files))
    pickles.refuse_foreign_code(checkpoint)
    return manifest


def _damaged(checkpoint: Path, cause: str) -> RunError:
    return RunError(
        f"The checkpoint {checkpoint} is damaged: {cause}. --ckpt-step can name an earlier one."
    )


# Writing


def draft_folder(folder: Path, iteration: int) -> Path:
    return folder / f"iter_{iteration:07d}.partial"


def start_draft(folder: Path, iteration: int) -> None:
    """Create an empty draft, and delete any that a killed job has left."""
    for abandoned in folder.glob("iter_*.partial"):
        shutil.rmtree(abandoned)
    draft_folder(folder, iteration).mkdir(parents=True)


def publish(
    folder: Path,
    manifest: Manifest,
    keep: int | None,
    archive: bool = False,
    retain: int | None = None,
) -> None:
    """Make the draft the latest checkpoint, and delete the earlier ones that need not be kept.

    With `archive`, the checkpoints that this job does not continue move aside. Those are the ones
    after the iteration that it resumed from, or all of them if it did not resume from this folder.
    """
    draft = draft_folder(folder, manifest.iteration)
    (draft / MANIFEST).write_text(manifest.model_dump_json(indent=1), encoding="utf-8")
    for path in (*draft.iterdir(), draft):
        _fsync(path)

    final = draft.with_suffix("")
    replaced = draft.with_suffix(".replaced")
    if final.exists():
        shutil.rmtree(replaced, ignore_errors=True)
        final.rename(replaced)
    draft.rename(final)
    write_atomically(folder / TRACKER, str(manifest.iteration), durable=True)
    _fsync(folder)

    if archive:
        candidates = [*iterations_after(folder, manifest.resumed_from), replaced]
        not_continued = [path for path in candidates if path != final and path.exists()]
        if not_continued:
            _archive(folder, not_continued)
    shutil.rmtree(replaced, ignore_errors=True)
    _delete_old_checkpoints(folder, manifest, keep, retain)


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def _archive(folder: Path, checkpoints: list[Path]) -> None:
    """Move checkpoints into a new checkpoint folder, `earlier/N`."""
    number = 1
    while (folder / "earlier" / str(number)).exists():
        number += 1
    archive = folder / "earlier" / str(number)
    archive.mkdir(parents=True)
    for path in checkpoints:
        path.rename(archive / path.stem)
    latest = max(iterations(archive))
    (archive / TRACKER).write_text(str(latest))


def _delete_old_checkpoints(
    folder: Path, latest: Manifest, keep: int | None, retain: int | None
) -> None:
    """Keep the newest `keep` checkpoints whose count of rollouts is a multiple of `retain`."""
    # Later iterations are those that --ckpt-step went back from. They are not counted or deleted.
    earlier = {
        number: path
        for number, path in sorted(iterations(folder).items())
        if number < latest.iteration
    }
    kept = [number for number, path in earlier.items() if not _is_temporary(path)]
    if retain:
        kept = [number for number in kept if (number + 1) % retain == 0]
    if keep and not latest.temporary:  # a temporary checkpoint must not displace a lasting one
        kept = [*kept, latest.iteration][-keep:]
    for number, path in earlier.items():
        if number not in kept:
            # Rename it first, so that a half-deleted folder never looks like a checkpoint.
            shutil.rmtree(path.rename(path.with_suffix(".partial")))


def _is_temporary(checkpoint: Path) -> bool:
    try:
        return read_manifest(checkpoint).temporary
    except RunError:
        return False
