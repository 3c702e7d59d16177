"""Implement --save-hf, which exports each checkpoint in Hugging Face's format as it is saved.

As in Miles, a LoRA adapter is merged into the model and also written to its `adapter/`, and a
finished export has a file named `.complete`.
"""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from rocm_rl.config.errors import UsageError
from rocm_rl.config.hub import folder_of
from rocm_rl.run.report.screen import Screen
from rocm_rl.trainer.checkpoint import store

if TYPE_CHECKING:  # these import Ray, which must wait until the cluster is set up
    from rocm_rl.trainer.group import TrainerGroup
    from rocm_rl.trainer.worker import TrainerWorker

MARKER = ".complete"


def export_folder(pattern: str, run_dir: Path, rollout_id: int) -> Path:
    """Return the folder that --save-hf names for one checkpoint."""
    try:
        # `folder_of` fills in {run_dir}.
        name = pattern.format(rollout_id, rollout_id=rollout_id, run_dir="{run_dir}")
    except (LookupError, ValueError, AttributeError, TypeError):
        raise UsageError(
            f"--save-hf {pattern}: only {{rollout_id}} and {{run_dir}} can stand in braces."
        ) from None
    folder = folder_of(name, run_dir)
    assert folder
    return folder.resolve()


def _is_occupied(path: Path) -> bool:
    """Say whether the path is a file, or a folder that is not empty."""
    if not path.exists():
        return False
    return path.is_file() or any(path.iterdir())


def check_export_folder(pattern: str, run_dir: Path, inputs: list[Path]) -> None:
    """Refuse a --save-hf that would replace the user's own files, or one of the job's `inputs`."""
    out = export_folder(pattern, run_dir, rollout_id=0)
    for folder in (run_dir, *inputs):
        if folder.resolve().is_relative_to(out):
            raise UsageError(
                f"--save-hf {pattern} would replace {folder}, which the job needs. "
                "Name a new folder."
            )
    is_export = (out / MARKER).exists()
    if not is_export and _is_occupied(out):
        raise UsageError(f"--save-hf: {out} already exists and is not empty. Name a new folder.")
    if any(parent.is_file() for parent in out.parents):
        raise UsageError(f"--save-hf: {out} lies under a file. Name a new folder.")


def _write_marker(export: Path, save: Path, iteration: int) -> None:
    files = sorted(path.name for path in export.iterdir())
    marker = {"save": str(save), "iteration": iteration, "files": files}
    (export / MARKER).write_text(json.dumps(marker))


def _is_own_earlier_export(out: Path, save: Path, iteration: int) -> bool:
    """Say whether `out` holds only what this job exported before `iteration`."""
    try:
        marker = json.loads((out / MARKER).read_bytes())
        files = {entry.name for entry in out.iterdir()}
        is_untouched = files == {*marker["files"], MARKER}
        return is_untouched and marker["save"] == str(save) and marker["iteration"] < iteration
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _move_aside(out: Path) -> Path:
    number = 1
    while out.with_name(f"{out.name}.earlier-{number}").exists():
        number += 1
    return out.rename(out.with_name(f"{out.name}.earlier-{number}"))


def write_export(
    save: Path, iteration: int, out: Path, continues: bool, trust_remote_code: bool = False
) -> list[str]:
    """Export one iteration of the folder `save` to `out`, and return notes for the user.

    If the job `continues` the checkpoints in `save`, its earlier export is replaced. Anything else
    at `out` is moved aside.
    """
    from rocm_rl.trainer.checkpoint import export  # it imports Megatron

    checkpoint = store.iterations(save)[iteration]
    manifest = store.read_manifest(checkpoint)
    with export.draft_beside(out) as draft:
        exported = export.write_model(
            checkpoint, manifest, Path(manifest.source), draft, trust_remote_code=trust_remote_code
        )
        notes = [exported.note] if exported.note else []
        if manifest.lora:
            (draft / "adapter").mkdir()
            export.write_peft(checkpoint, manifest, draft / "adapter")
        _write_marker(draft, save, iteration)

        if continues and _is_own_earlier_export(out, save, iteration):
            out.rename(draft.with_name("replaced"))  # it is deleted with the draft's parent
        elif _is_occupied(out):
            new_place = _move_aside(out)
            notes.append(f"What was in {out} has moved to {new_place}.")
        draft.replace(out)
    return notes


def _export_on_first_rank(
    worker: "TrainerWorker", save: Path, iteration: int, out: Path, continues: bool
) -> list[str]:
    """Wait for the save on each rank, and then export it on rank 0."""
    worker.finish_saving()
    if worker.rank != 0:
        return []
    return write_export(save, iteration, out, continues, worker.run.settings.fsdp.trust_remote_code)


class SaveHf:
    """The driver's side of --save-hf."""

    def __init__(self, pattern: str, run_dir: Path, save: Path, resumes: bool) -> None:
        """`resumes` says whether the job continues from a checkpoint in the folder `save`."""
        self._pattern = pattern
        self._run_dir = run_dir
        self._save = save
        self._continues = resumes

    def export(self, trainers: "TrainerGroup", iteration: int, screen: Screen) -> None:
        """Export the checkpoint that the trainer has just been told to save."""
        out = export_folder(self._pattern, self._run_dir, iteration)
        notes_by_rank = trainers.run(
            _export_on_first_rank, self._save, iteration, out, self._continues
        )
        self._continues = True
        for note in notes_by_rank[0]:
            screen.service("export", note)
        screen.service("export", f"iteration {iteration} is in {out}")
