"""Read the layout of the job that wrote a checkpoint, so that a resume keeps it.

The manifest has the trainer's parallel sizes, and run.json has the rest of the layout.
"""

import json
from contextlib import suppress
from pathlib import Path

from rocm_rl.config.errors import UsageError
from rocm_rl.config.flags import Flags, without
from rocm_rl.config.hub import folder_of
from rocm_rl.config.settings import CheckpointSettings, ParallelSettings, Settings
from rocm_rl.plan.converted import TRACKER
from rocm_rl.plan.layout import Layout
from rocm_rl.plan.placement import gpu_counts
from rocm_rl.plan.search.space import ENGINE_FLAGS, LAYOUT_FLAGS


def layout_record(settings: Settings) -> Flags:
    """Return what a checkpoint's run.json stores of the layout."""
    resources = settings.resources
    record: Flags = {
        "colocate": resources.colocate,
        "actor_num_nodes": resources.actor_num_nodes,
        "optimizer_cpu_offload": settings.optimizer.optimizer_cpu_offload,
    }
    if settings.has_engines:
        _, record["rollout_num_gpus"] = gpu_counts(settings)
        record["rollout_num_gpus_per_engine"] = resources.rollout_num_gpus_per_engine
    return record


def _find_checkpoint(checkpoints: CheckpointSettings, run_dir: Path | None) -> Path | None:
    """Return the checkpoint of --load, which is a checkpoint, a folder of them or a run folder."""
    if not checkpoints.load or ("{run_dir}" in checkpoints.load and not run_dir):
        return None
    folder = folder_of(checkpoints.load, run_dir or Path())
    if not folder or (folder / "manifest.json").exists():
        return folder
    if not (folder / TRACKER).exists() and (folder / "checkpoints").is_dir():
        folder = folder / "checkpoints"
    iteration = checkpoints.ckpt_step
    if iteration is None:
        iteration = int((folder / TRACKER).read_text())
    return folder / f"iter_{iteration:07d}"


def _read_layout(checkpoint: Path, job: Layout) -> Flags:
    trainer = json.loads((checkpoint / "manifest.json").read_bytes())["layout"]
    # A checkpoint without this record is from a job that gave these flags or had their defaults.
    record = layout_record(job.settings)
    with suppress(FileNotFoundError, KeyError):
        record = json.loads((checkpoint / "run.json").read_bytes())["layout"]
    parallel = ParallelSettings.model_validate(without(trainer, ["ranks", "device"]))

    saved = record | parallel.model_dump(exclude_none=True)
    saved["actor_num_gpus_per_node"] = trainer["ranks"] // record["actor_num_nodes"]
    if job.shape.experts:
        saved["expert_tensor_parallel_size"] = parallel.expert_tp_size
    if not job.settings.has_engines:
        saved = without(saved, ENGINE_FLAGS)
    return saved


def _saved_layout(job: Layout, run_dir: Path | None) -> Flags:
    # If the checkpoint is missing or damaged, loading it will say what is wrong.
    with suppress(OSError, ValueError, LookupError, TypeError, ArithmeticError, UsageError):
        checkpoint = _find_checkpoint(job.settings.checkpoints, run_dir)
        if checkpoint:
            return _read_layout(checkpoint, job)
    return {}


def kept_layout(job: Layout, run_dir: Path | None) -> Flags:
    """Return the flags that a resume takes over from its checkpoint.

    A flag that changes the engines frees their part of the layout. Any other change frees all.
    """
    saved = _saved_layout(job, run_dir)
    if not saved or not job.settings.has_trainer:
        return {}
    changed = {name for name in saved if job.flags.get(name, saved[name]) != saved[name]}
    if saved.get("colocate") != job.settings.resources.colocate or changed - set(ENGINE_FLAGS):
        return {}
    if changed:
        saved = without(saved, ENGINE_FLAGS)
    return {name: saved[name] for name in LAYOUT_FLAGS if name in saved}
