"""Find the faults that block a job on any stack: an impossible split, or too few GPUs.

A job with such a fault is still planned, and the plan names the fix. fixes.py adds the fault of a
job that does not fit in memory.
"""

from rocm_rl.config.errors import Problems
from rocm_rl.config.server_flags import ServerFlags
from rocm_rl.config.settings import Settings
from rocm_rl.models.blocks import ModelBlocks
from rocm_rl.models.shape import ModelShape
from rocm_rl.plan.parallel_rules import megatron_split_problems
from rocm_rl.rocm.catalogue import ApplicableFault, describe_fault
from rocm_rl.rocm.host import Host


def _tp_faults(label: str, tp: int, sizes: dict[str, int], heads: int) -> list[ApplicableFault]:
    """Return a fault if `tp` does not divide one of the named sizes."""
    undivided = [name for name, size in sizes.items() if size % tp]
    if not undivided:
        return []
    valid_tps = []
    for candidate in range(1, heads + 1):
        if all(size % candidate == 0 for size in sizes.values()):
            valid_tps.append(str(candidate))
    name = undivided[0]
    cause = f"{label} {tp} does not divide the model's {name} ({sizes[name]})."
    fix = f"These do: {', '.join(valid_tps)}."
    return [describe_fault("heads-not-divisible", "blocking", cause=cause, fix=fix)]


def engine_tp_faults(server: ServerFlags, shape: ModelShape) -> list[ApplicableFault]:
    attention_tp = max(1, server.tp // server.attention_dp)
    sizes = {"attention heads": shape.heads}
    return _tp_faults("The engine's TP", attention_tp, sizes, shape.heads)


def trainer_tp_faults(
    settings: Settings, shape: ModelShape, is_native: bool = True
) -> list[ApplicableFault]:
    tp = settings.parallel.tensor_model_parallel_size
    sizes = ModelBlocks(shape).tp_split_sizes()
    # Other frameworks pad the vocabulary, and let several ranks share a KV head.
    if is_native:
        sizes["vocabulary"] = shape.vocab
    elif tp % shape.kv_heads == 0:
        sizes.pop("KV heads", None)
    return _tp_faults("TP", tp, sizes, shape.heads)


def job_tp_faults(
    settings: Settings, shape: ModelShape, is_native: bool = True
) -> list[ApplicableFault]:
    """Return the faults of the trainer's tensor parallelism, and of the engines'."""
    trainer_faults = trainer_tp_faults(settings, shape, is_native)
    return trainer_faults + engine_tp_faults(ServerFlags.of_job(settings), shape)


def megatron_split_faults(
    settings: Settings, shape: ModelShape, check_stages: bool
) -> list[ApplicableFault]:
    """Return a fault if Megatron would refuse the layout of another framework's job."""
    problems = Problems()
    problems.add(megatron_split_problems(settings, shape, check_stages))
    if not problems.messages:
        return []
    return [describe_fault("layout-not-divisible", "blocking", cause=" ".join(problems.messages))]


def too_few_gpus(
    host: Host, needed: int, needed_if_colocated: int | None = None
) -> list[ApplicableFault]:
    free = len(host.free_gpus)
    if host.platform == "cpu" or needed <= free:
        return []
    cause = f"Too few GPUs: the job needs {needed}, and {free} are free."
    if host.busy_gpus:
        cause += f" GPU {', '.join(host.busy_gpus)}: in use by other processes."
    if needed_if_colocated and needed_if_colocated <= free:
        fix = "Add --colocate, so that the trainer and the engines share GPUs."
        return [describe_fault("too-few-gpus", "blocking", cause=cause, fix=fix)]
    return [describe_fault("too-few-gpus", "blocking", cause=cause)]


def too_few_nodes(host: Host, needed: int) -> list[ApplicableFault]:
    """Return a fault if a target of several nodes has too few.

    A single host stands for each node of a Ray cluster, whose size is known only at the launch.
    """
    if host.nodes == 1 or needed <= host.nodes:
        return []
    cause = f"Too few GPUs: the job needs {needed} nodes, and the target has {host.nodes}."
    return [describe_fault("too-few-gpus", "blocking", cause=cause)]
