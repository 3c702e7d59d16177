"""Collect the history that a launch inherits from the checkpoint that it resumes."""

import json
from itertools import takewhile
from pathlib import Path

from rocm_rl.config.hub import folder_of
from rocm_rl.run.report.history import History, Resume, Row, read_history
from rocm_rl.run.report.run_folder import RunFolder, read_jsonl
from rocm_rl.trainer.checkpoint.store import MANIFEST, Manifest

# The files' times may come from the clocks of two nodes, or from a copy.
CLOCK_TOLERANCE_SECONDS = 30


def inherited_history(checkpoint: Path | None, manifest: Manifest | None, run_dir: Path) -> History:
    """Return what led to the checkpoint, with this resume marked. A new job inherits nothing."""
    if not checkpoint or not manifest:
        return History()
    # By default, a checkpoint is RUN/checkpoints/iter_N. That holds even if RUN has been moved.
    places = [run_dir, checkpoint.parent.parent]
    history = read_history(checkpoint)
    if history:
        if history.run_dir:
            places.append(Path(history.run_dir))
        history = history.replace(rows=_with_rows_after_save(history.rows, places))
    else:
        history = _history_from_run_folders(checkpoint, [*places, *_subfolders(run_dir.parent)])

    resume = Resume(rollouts=manifest.iteration + 1, optimizer_steps=manifest.optimizer_steps)
    history = history.up_to(resume.rollouts)
    return history.replace(resumes=[*history.resumes, resume], run_dir=None)


def _subfolders(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def _runs_in(place: Path) -> list[Path]:
    """Return the folder itself, and those to which its earlier runs have been moved."""
    return [place, *_subfolders(place / "earlier")]


def _rows_after(step_row: Row, run: Path) -> list[Row]:
    """Return what the run logged between this step and its next rollout, if it made this step."""
    try:
        rows = list(read_jsonl(RunFolder(run).metrics))
    except OSError:
        return []
    if step_row not in rows:
        return []
    following = rows[rows.index(step_row) + 1 :]
    return list(takewhile(lambda row: "rollout/step" not in row, following))


def _with_rows_after_save(rows: list[Row], places: list[Path]) -> list[Row]:
    """Add the saved rollout's timings and evaluation, which were logged after the save."""
    step_indices = [
        index for index, row in enumerate(rows) if "train/step" in row or "critic/step" in row
    ]
    if not step_indices:
        return rows
    last_step = step_indices[-1]
    endings = [rows[last_step + 1 :]]
    for place in dict.fromkeys(places):
        endings += [_rows_after(rows[last_step], run) for run in _runs_in(place)]
    return rows[: last_step + 1] + max(endings, key=len)


# Checkpoints of earlier releases hold no history. Their runs are found by where they saved.


def _has_saved_beside(checkpoint: Path, run: Path, place: Path) -> bool:
    """Say whether a run saved to the checkpoint's folder, and began before it was written."""
    plan_file = run / "plan.json"
    try:
        settings = json.loads(plan_file.read_bytes())["runs"][0]["settings"]
        save = folder_of(settings["checkpoints"]["save"], place) or RunFolder(place).checkpoints
        head_start = (checkpoint / MANIFEST).stat().st_mtime - plan_file.stat().st_mtime
    except (OSError, ValueError, LookupError, TypeError):
        return False
    return save.resolve() == checkpoint.parent.resolve() and head_start > -CLOCK_TOLERANCE_SECONDS


def _history_from_run_folders(checkpoint: Path, places: list[Path]) -> History:
    """Join the runs in the order of their starts. Each replaces the rollouts that it repeated."""
    runs = set()
    for place in places:
        for run in _runs_in(place):
            if _has_saved_beside(checkpoint, run, place):
                runs.add(run.resolve())

    history = History()
    for run in sorted(runs, key=lambda run: (run / "plan.json").stat().st_mtime):
        folder = RunFolder(run)
        rollouts = folder.series("rollout/step")
        steps = folder.series("train/step")
        if not rollouts or not steps:
            continue
        if rollouts[0] == 0:
            history = History()
        else:
            resume = Resume(rollouts=int(rollouts[0]), optimizer_steps=int(steps[0]))
            history = history.up_to(resume.rollouts)
            history = history.replace(resumes=[*history.resumes, resume])
        history = history.continued_in(run)
    return history
