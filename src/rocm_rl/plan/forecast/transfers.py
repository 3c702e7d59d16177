"""Forecast the weight update, and the offloading with which two roles share a GPU."""

import math

from rocm_rl.config.settings.engine import has_fp8_rollouts
from rocm_rl.plan.forecast.hardware import Group, Hardware
from rocm_rl.plan.forecast.job import Job
from rocm_rl.plan.forecast.training import DISK_RATE
from rocm_rl.plan.fsdp_memory import shard_ranks
from rocm_rl.plan.trainer_memory import BYTES

BUCKET_COPIES = 4  # gathered, converted, packed and received
ADAPTER_UPDATE_SECONDS = 0.28  # an adapter goes through a folder. Measured at rank 32 of a 9B model
QUANTIZE_SECONDS = 5e-5  # to launch the FP8 kernel for one matrix. Assumed
MATRICES_PER_LAYER = 7
MATRICES_PER_EXPERT = 3
# Gradients are dropped.
OFFLOADED_PARTS = ("weights", "optimizer", "reference", "teacher", "critic")


def _count_fp8_matrices(job: Job) -> int:
    experts = job.shape.experts.n_routed_experts if job.shape.experts else 0
    in_experts = MATRICES_PER_EXPERT * experts * job.work.expert_layers
    return MATRICES_PER_LAYER * job.shape.layers + in_experts


def weight_update_seconds(job: Job, hardware: Hardware) -> float:
    """Return the seconds of one weight update."""
    settings = job.settings
    placement = job.placement
    efficiency = hardware.efficiency
    if settings.sends_adapter:
        return ADAPTER_UPDATE_SECONDS

    model_bytes = job.work.parameters * BYTES[settings.model.dtype]
    buckets = math.ceil(model_bytes / settings.resources.update_weight_buffer_size)
    seconds = efficiency.update_latency + buckets * efficiency.bucket_latency
    seconds += BUCKET_COPIES * model_bytes / hardware.memory_rate

    # Whole tensors are gathered from the ranks that hold one copy of the model.
    parallel = settings.parallel
    ranks = parallel.tensor_model_parallel_size * parallel.pipeline_model_parallel_size
    if job.shape.experts:
        ranks = max(ranks, parallel.expert_ranks)
    if settings.uses_fsdp:
        ranks = shard_ranks(settings, len(placement.trainer))
    seconds += hardware.all_gather(model_bytes, Group.strided(ranks, 1, job.trainer_gpus_per_node))

    sent_bytes = model_bytes
    if has_fp8_rollouts(settings):
        seconds += QUANTIZE_SECONDS * _count_fp8_matrices(job)
        sent_bytes -= (job.work.dense + job.work.experts) * (BYTES[settings.model.dtype] - 1)
    if placement.transfer == "broadcast":
        receivers = sum(map(len, placement.engines))
        rate = hardware.network_rate if placement.nodes > 1 else hardware.link_rate(1 + receivers)
        seconds += sent_bytes / rate
    return seconds


def offload_seconds(job: Job, hardware: Hardware) -> float:
    """Return the seconds of a step in which the trainer and the engines leave and come back."""
    seconds = 0.0
    if job.placement.offload_engines:
        seconds += hardware.efficiency.offload_latency
        if job.settings.sends_adapter:  # no weight update brings the base model back
            seconds += 2 * job.memory.engine.get("weights", 0) / hardware.host_rate
    if job.placement.offload_trainer:
        resources = job.settings.resources
        moved = {part: job.memory.trainer.get(part, 0) for part in OFFLOADED_PARTS}
        if resources.rematerialize_param_from_master_weight:
            del moved["weights"]
        rate = DISK_RATE if resources.offload_train_target == "disk" else hardware.host_rate
        seconds += 2 * sum(moved.values()) / rate
    return seconds
