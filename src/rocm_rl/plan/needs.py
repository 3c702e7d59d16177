"""Estimate the disk and host memory that a job needs, and refuse a job that cannot fit."""

import shutil
from collections import Counter
from pathlib import Path
from typing import Protocol

from rocm_rl.config.errors import RunError
from rocm_rl.config.hub import cached_bytes, folder_of, hub_cache
from rocm_rl.config.settings import Settings
from rocm_rl.models.lora.targets import adapter_parameters
from rocm_rl.models.parameters import stored_bytes, text_parameters
from rocm_rl.models.shape import Config, ModelShape, is_hub_id
from rocm_rl.plan.fsdp_memory import fsdp_host_bytes, most_adapter_parameters, shard_ranks
from rocm_rl.plan.model import Memory, Needs, Placement, Plan, PlanBase, Run
from rocm_rl.plan.saving import most_checkpoints, scheduled_saves
from rocm_rl.plan.trainer_memory import BYTES, optimizer_bytes
from rocm_rl.rocm.host import GIB, Host

# The host memory of a rank that holds no model yet: its libraries and their buffers.
GPU_RANK_BYTES = 2 * GIB
CPU_RANK_BYTES = GIB // 2
HOW_TO_OVERRIDE = "--skip-space-check starts it anyway."


class PlacedJob(Protocol):
    """The parts of a `Run` that its host's memory depends on. The layout search has only these."""

    @property
    def settings(self) -> Settings: ...
    @property
    def shape(self) -> ModelShape: ...
    @property
    def placement(self) -> Placement: ...
    @property
    def memory(self) -> Memory: ...


def format_gb(size: float) -> str:
    """Format a number of bytes."""
    gigabytes = size / 1e9
    if size >= 1e10:
        return f"{gigabytes:,.0f} GB"
    return f"{gigabytes:.2g} GB"


def download_bytes(names: list[str | None], config: Config, host: Host) -> int:
    """Return the bytes still to download, for those of the `names` that are hub ids."""
    size = round(stored_bytes(config))
    hub_ids = {name for name in names if name and is_hub_id(name)}
    total = 0
    for hub_id in hub_ids:
        # A host that --target names has no facts, and is assumed to have an empty cache.
        cached = cached_bytes(hub_id) if host.facts else 0
        missing = size - cached
        # The size is an estimate, so a small remainder means that the model is complete.
        if missing > size // 10:
            total += missing
    return total


def _model_parameters(run: PlacedJob) -> int:
    return text_parameters(run.shape, mtp=run.settings.algorithm.enable_mtp_training)


def _trained_parameters(run: PlacedJob) -> int:
    shape = run.shape
    if run.settings.lora.lora_rank and run.settings.uses_fsdp:
        actors = critics = most_adapter_parameters(run.settings, shape)
    elif run.settings.lora.lora_rank:
        actors = critics = sum(adapter_parameters(shape, run.settings.lora))
    else:
        actors = _model_parameters(run)
        output_layer = 0 if shape.tied else shape.vocab * shape.hidden
        critics = text_parameters(shape) - output_layer
    return actors + critics if run.settings.algorithm.has_critic else actors


def checkpoint_bytes(run: PlacedJob) -> int:
    """Return the size of one checkpoint: the trained weights and their optimizer state."""
    settings = run.settings
    per_parameter = BYTES[settings.model.dtype] + optimizer_bytes(settings.optimizer)
    return _trained_parameters(run) * per_parameter


def _checkpoint_peaks(runs: list[Run]) -> dict[str, int]:
    """Return the most bytes that each --save folder holds."""
    peaks: Counter[str] = Counter()
    left_by_earlier_runs: Counter[str] = Counter()
    for run in runs:
        folder = run.settings.checkpoints.save
        if not folder:
            continue
        earlier = left_by_earlier_runs[folder]
        peak = most_checkpoints(run.settings, earlier) * checkpoint_bytes(run)
        peaks[folder] = max(peaks[folder], peak)
        left_by_earlier_runs[folder] = max(earlier, scheduled_saves(run.settings))
    return peaks


def _export_bytes(run: Run) -> int:
    """Return the most bytes that the exports of --save-hf take."""
    settings = run.settings
    pattern = settings.checkpoints.save_hf
    if not pattern:
        return 0
    exports = scheduled_saves(settings)
    is_numbered = "{" in pattern.replace("{run_dir}", "")
    if not is_numbered:
        # An export is complete before the one that it replaces is deleted.
        exports = min(2, exports)
    # A merged adapter may need fp32.
    dtype = "fp32" if settings.lora.lora_rank else settings.model.dtype
    return exports * _model_parameters(run) * BYTES[dtype]


def _trainer_ranks_on_node(run: PlacedJob) -> int:
    return len(run.placement.trainer) // run.settings.resources.actor_num_nodes


def _optimizer_bytes_on_node(run: PlacedJob) -> int:
    total = _trained_parameters(run) * optimizer_bytes(run.settings.optimizer)
    return total // run.settings.resources.actor_num_nodes


def _offloaded_bytes(run: PlacedJob) -> int:
    """Return what one node's trainer ranks offload while the engines generate."""
    settings = run.settings
    if not run.placement.offload_trainer:
        return 0
    parts = ["optimizer", "reference", "teacher", "critic"]
    if settings.lora.lora_rank or not settings.resources.rematerialize_param_from_master_weight:
        parts.append("weights")
    per_rank = sum(run.memory.trainer.get(part, 0) for part in parts)
    return _trainer_ranks_on_node(run) * per_rank


def _offload_folder_bytes(run: Run) -> int:
    total = 0
    if run.settings.resources.offload_train_target == "disk":
        total += _offloaded_bytes(run)
    if run.settings.optimizer.stream_optimizer_state_to_disk:
        total += _optimizer_bytes_on_node(run)
    return total


def _checkpoint_staging_bytes(run: PlacedJob) -> int:
    """Return one node's part of a checkpoint. The ranks of one replica copy it all to the host."""
    parallel = run.settings.parallel
    writers = max(parallel.model_ranks, parallel.expert_ranks)
    if run.settings.uses_fsdp:  # every rank copies its shard
        writers = shard_ranks(run.settings, len(run.placement.trainer))
        return checkpoint_bytes(run) * _trainer_ranks_on_node(run) // writers
    writers_on_node = min(_trainer_ranks_on_node(run), writers)
    return checkpoint_bytes(run) * writers_on_node // writers


def _engine_host_bytes(run: PlacedJob, node: int) -> int:
    """Return the host memory of the engines' ranks on one node."""
    placement = run.placement
    rank_bytes = GPU_RANK_BYTES if placement.devices else CPU_RANK_BYTES
    # No weight update restores a LoRA job's base model, so offloaded engines keep it on the host.
    keeps_base_model = placement.offload_engines and run.settings.sends_adapter
    weights = 0
    if keeps_base_model or not placement.devices:
        weights = _model_parameters(run) * BYTES[run.settings.model.dtype]

    total = 0
    for slots in placement.engines + placement.eval_engines:
        ranks = sum(placement.node_of(slot) == node for slot in slots)
        total += ranks * rank_bytes + weights * ranks // len(slots)
    return total


def _trainer_host_bytes(run: PlacedJob) -> int:
    """Return the host memory of the trainer's ranks on each of its nodes."""
    settings = run.settings
    ranks = _trainer_ranks_on_node(run)
    if run.placement.devices:
        total = ranks * GPU_RANK_BYTES
        if settings.resources.offload_train_target == "cpu":
            total += _offloaded_bytes(run)
    else:
        per_rank = sum(size for part, size in run.memory.trainer.items() if part != "margin")
        total = ranks * (CPU_RANK_BYTES + per_rank)

    if settings.uses_fsdp:
        total += fsdp_host_bytes(settings, run.shape, on_gpu=bool(run.placement.devices))
    optimizer = settings.optimizer
    if optimizer.optimizer_cpu_offload and not optimizer.stream_optimizer_state_to_disk:
        total += _optimizer_bytes_on_node(run)
    if settings.checkpoints.save:
        total += _checkpoint_staging_bytes(run)
    return total


def node_host_bytes(run: PlacedJob, node: int) -> int:
    """Return the host memory that the job needs on one of its nodes."""
    total = _engine_host_bytes(run, node)
    if node < run.placement.trainer_nodes:
        total += _trainer_host_bytes(run)
    return total


def host_bytes(run: PlacedJob) -> int:
    """Return the host memory that the job needs on its fullest node."""
    placement = run.placement
    # Each role fills its nodes in order, so the fullest is the first that has it.
    first_engine_node = min(placement.trainer_nodes, placement.nodes - 1)
    return max(node_host_bytes(run, node) for node in {0, first_engine_node})


def node_disk_bytes(run: Run, node: int, save: Path) -> dict[Path, int]:
    """Return what one node writes, by folder: its offloaded state, and its part of a checkpoint."""
    if node >= run.placement.trainer_nodes:
        return {}
    bytes_by_folder: Counter[Path] = Counter()
    if run.settings.checkpoints.save:
        bytes_by_folder[save] += _checkpoint_staging_bytes(run)
    offload_folder = run.settings.resources.offload_train_disk_dir
    if offload_folder:
        bytes_by_folder[Path(offload_folder).absolute()] += _offload_folder_bytes(run)
    return bytes_by_folder


def needs_of(runs: list[Run], downloads: int) -> Needs:
    """Return the needs of runs that follow one another, and that download `downloads` bytes."""
    checkpoints = sum(_checkpoint_peaks(runs).values())
    exports = max(_export_bytes(run) for run in runs)
    offloaded = max(_offload_folder_bytes(run) for run in runs)
    return Needs(
        disk_bytes=downloads + checkpoints + exports + offloaded,
        host_bytes=max(host_bytes(run) for run in runs),
        download_bytes=downloads,
    )


def _nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.exists())


def require_disk(bytes_by_folder: dict[Path, int], remedies: str) -> None:
    """Refuse a job that would fill a disk. Folders on the same file system add up."""
    bytes_by_device: Counter[int] = Counter()
    for folder, size in bytes_by_folder.items():
        existing = _nearest_existing(folder)
        device = existing.stat().st_dev
        bytes_by_device[device] += size
        needed = bytes_by_device[device]
        free = shutil.disk_usage(existing).free
        if needed > free:
            raise RunError(
                f"too-little-disk: The job will write {format_gb(needed)} to the disk that holds "
                f"{folder}, which has {format_gb(free)} free. {remedies} {HOW_TO_OVERRIDE}"
            )


def require_room_for_downloads(plan: PlanBase) -> None:
    require_disk({hub_cache(): plan.needs.download_bytes}, "Point HF_HOME at a larger disk.")


def require_host_memory(needed: int, free: int | None) -> None:
    if free and needed > free:
        raise RunError(
            f"too-little-host-memory: The job needs {format_gb(needed)} of the host's memory, and "
            f"{format_gb(free)} is free. The optimizer takes less with "
            "--use-precision-aware-optimizer --exp-avg-dtype fp16 --exp-avg-sq-dtype fp16, "
            f"or on more nodes. {HOW_TO_OVERRIDE}"
        )


def _reusable_bytes(run: Run, save: Path, run_dir: Path) -> int:
    """Return the size of the checkpoints in `save` that the job continues or overwrites.

    They are part of the peak, and are already on the disk.
    """
    checkpoints = run.settings.checkpoints
    is_reused = checkpoints.overwrite_checkpoints or folder_of(checkpoints.load, run_dir) == save
    if not is_reused:
        return 0
    return sum(file.stat().st_size for file in save.glob("iter_*/*"))


def require_space(plan: Plan, run_dir: Path) -> None:
    """Refuse a job that needs more host memory or disk than is free.

    On a joined cluster only the shared folders are checked here. Each node checks the rest.
    """
    run = plan.runs[0]
    settings = run.settings
    if settings.scale.skip_space_check:
        return
    is_local = not settings.resources.ray_address
    if is_local:
        require_host_memory(plan.needs.host_bytes, plan.host.facts.get("memory_bytes"))

    bytes_by_folder = {hub_cache(): plan.needs.download_bytes}
    for name, peak in _checkpoint_peaks(plan.runs).items():
        save = folder_of(name, run_dir) or run_dir
        growth = peak - _reusable_bytes(run, save, run_dir)
        bytes_by_folder[save] = max(checkpoint_bytes(run), growth)
    export_folder = folder_of(settings.checkpoints.save_hf, run_dir)
    if export_folder:
        bytes_by_folder[export_folder] = _export_bytes(run)
    offload_folder = settings.resources.offload_train_disk_dir
    if offload_folder and is_local:
        bytes_by_folder[Path(offload_folder).absolute()] = _offload_folder_bytes(run)
    remedies = (
        "Keep fewer checkpoints with --max-actor-ckpt-to-keep, or none with --no-save, "
        "or move --save, --run-dir or HF_HOME."
    )
    require_disk(bytes_by_folder, remedies)
