"""Count the GPUs of the trainer and of the engines, and decide where each of them runs."""

import math
from collections.abc import Sequence
from itertools import chain, pairwise

from rocm_rl.config.errors import RunError, UsageError
from rocm_rl.config.settings import Settings
from rocm_rl.models.shape import ModelShape
from rocm_rl.plan.model import Placement
from rocm_rl.rocm.host import Host

# The roles of Relax's --resource. Here the shared ones run on the trainer's GPUs.
SHARED_ROLES = ("reference", "actor_fwd")
ROLES = ("actor", "rollout", *SHARED_ROLES, "advantages")
# Far beyond any machine. A plan lists every GPU, so a mistyped count would fill the host's memory.
MAX_GPUS = 8192
MAX_GPUS_PER_NODE = 1024


def _require_plausible(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise UsageError(f"{count:,} GPUs were asked for {what}. At most {limit:,} can be planned.")


def _requested_gpus(settings: Settings, role: str, flag: str, flag_gpus: int | None) -> int | None:
    """Return the GPUs that --resource gives a role, or else those of the role's own flag."""
    if role not in settings.resources.resource:
        return flag_gpus
    replicas, gpus = settings.resources.resource[role]
    if replicas != 1 or not gpus:
        raise UsageError(
            f"--resource: {role} needs one replica and at least one GPU, "
            f"as in [1, {replicas * gpus or 1}]."
        )
    if flag_gpus not in (None, gpus):
        raise UsageError(
            f"--resource gives {role} {gpus} GPUs, but {flag} says {flag_gpus}. Change one of them."
        )
    return gpus


def _trainer_gpus(settings: Settings) -> int:
    resources = settings.resources
    nodes = resources.actor_num_nodes
    per_node = resources.actor_num_gpus_per_node
    flag_gpus = per_node * nodes if per_node else None
    gpus = _requested_gpus(settings, "actor", "--actor-num-gpus-per-node", flag_gpus)
    if not gpus:
        gpus = max(settings.parallel.model_ranks, settings.parallel.expert_ranks)
        if resources.colocate:
            gpus = max(gpus, resources.rollout_num_gpus_per_engine)
    gpus_per_node = (gpus + nodes - 1) // nodes
    return gpus_per_node * nodes


def gpu_counts(settings: Settings) -> tuple[int, int]:
    """Return the GPUs of the trainer, and those of all engines together."""
    resources = settings.resources
    unknown_roles = sorted(resources.resource.keys() - set(ROLES))
    if unknown_roles:
        raise UsageError(
            f"--resource names {unknown_roles[0]!r}. The roles are {', '.join(ROLES)}."
        )

    engine_tp = resources.rollout_num_gpus_per_engine
    trainer = _trainer_gpus(settings)
    rollout = _requested_gpus(settings, "rollout", "--rollout-num-gpus", resources.rollout_num_gpus)
    if not rollout:
        rollout = trainer if resources.colocate else engine_tp

    node_gpus = resources.num_gpus_per_node or 0
    _require_plausible(
        trainer, MAX_GPUS, "the trainer, by --actor-num-*, --resource or the parallel sizes"
    )
    _require_plausible(engine_tp, MAX_GPUS_PER_NODE, "one engine, by --rollout-num-gpus-per-engine")
    _require_plausible(rollout, MAX_GPUS, "the engines, by --rollout-num-gpus or --resource")
    _require_plausible(settings.evaluation.own_gpus, MAX_GPUS, "evaluation, by --eval-num-gpus")
    _require_plausible(node_gpus, MAX_GPUS_PER_NODE, "each node, by --num-gpus-per-node")
    if rollout % engine_tp:
        raise UsageError(
            f"{rollout} rollout GPUs cannot form engines of "
            f"--rollout-num-gpus-per-engine {engine_tp}."
        )
    if resources.colocate and rollout > trainer:
        raise UsageError(
            f"--colocate puts engines on the trainer's {trainer} GPUs; {rollout} were asked for."
        )
    return trainer, rollout


def slots_needed(settings: Settings) -> int:
    """Return how many GPUs the job takes in all."""
    trainer, rollout = gpu_counts(settings)
    if not settings.has_trainer:
        return rollout
    eval_gpus = settings.evaluation.own_gpus
    if settings.resources.colocate or not settings.has_engines:
        return trainer + eval_gpus
    return trainer + rollout + eval_gpus


def data_parallel_size(settings: Settings, trainer_gpus: int) -> int:
    # A job with too few GPUs is still planned, so that all its problems can be named.
    return max(1, trainer_gpus // settings.parallel.model_ranks)


def pipeline_stages(settings: Settings, shape: ModelShape) -> list[Sequence[int]]:
    """Return the layers of each pipeline stage."""
    if settings.parallel.virtual_stages == 1:
        return list(_consecutive_stages(settings, shape))
    return [tuple(chain(*chunks)) for chunks in virtual_stages(settings, shape)]


def virtual_stages(settings: Settings, shape: ModelShape) -> list[list[range]]:
    """Return each stage's chunks of layers. A sample passes all stages once for each chunk."""
    count = settings.parallel.virtual_stages
    lap_starts = [lap * shape.layers // count for lap in range(count)]
    return [
        [range(first + stage.start // count, first + stage.stop // count) for first in lap_starts]
        for stage in _consecutive_stages(settings, shape)
    ]


def stage_sizes(settings: Settings, shape: ModelShape) -> list[int]:
    """Return the number of layers on each pipeline stage."""
    return [len(stage) for stage in _consecutive_stages(settings, shape)]


def _consecutive_stages(settings: Settings, shape: ModelShape) -> list[range]:
    pp = settings.parallel.pipeline_model_parallel_size
    last_stage_layers = settings.parallel.decoder_last_pipeline_num_layers or shape.layers // pp
    earlier_layers = shape.layers - last_stage_layers
    starts = [earlier_layers * stage // max(1, pp - 1) for stage in range(pp)]
    return [range(start, end) for start, end in pairwise([*starts, shape.layers])]


def require_gpus(host: Host) -> None:
    """Fail on a host whose GPUs cannot be used, or that shows none."""
    if host.is_amd and "rocm" not in host.stack:
        raise RunError(
            "This host has /dev/kfd, but torch is not a ROCm build. "
            "Use a ROCm image, or pass --rehearse."
        )
    if not (host.free_gpus or host.busy_gpus):
        raise RunError(
            "This host should have GPUs and shows none. Check the device permissions, "
            f"the container's devices and {host.mask_variable}. "
            "To rehearse on the CPU instead, pass --rehearse."
        )


def devices_for(host: Host, count: int) -> list[str]:
    """Return the host's first free GPUs. A `?` stands for a missing one, which blocks the plan."""
    _require_plausible(count, MAX_GPUS_PER_NODE, "one node (several nodes need --ray-address)")
    if host.platform == "cpu":
        return []
    require_gpus(host)
    devices = list(host.free_gpus[:count])
    return devices + ["?"] * (count - len(devices))


def _first_slots(nodes: int, count: int, per_node: int) -> list[int]:
    """Return the first `count` slots of each node."""
    slots: list[int] = []
    for node in range(nodes):
        slots += range(node * per_node, node * per_node + count)
    return slots


def nodes_per_engine(engine_tp: int, gpus_per_node: int) -> int:
    """Return the fewest nodes that hold an engine, if each has so many GPUs for it."""
    return math.ceil(engine_tp / gpus_per_node)


def _spanning_engine_slots(
    first_node: int, *, room: int, per_node: int, engine_tp: int, count: int
) -> list[list[int]]:
    """Give each engine nodes of its own, and equally many of the first `room` slots of each."""
    nodes = nodes_per_engine(engine_tp, room)
    if engine_tp % nodes:
        raise UsageError(
            f"An engine of --rollout-num-gpus-per-engine {engine_tp} needs {nodes} nodes of "
            f"{room} GPUs, and does not divide evenly among them. Use a multiple of {room}."
        )
    slots = _first_slots(nodes, engine_tp // nodes, per_node)
    engines = []
    for index in range(count):
        offset = (first_node + index * nodes) * per_node
        engines.append([offset + slot for slot in slots])
    return engines


def _engine_slots(
    trainer_slots: list[int], *, colocated: bool, per_node: int, engine_tp: int, count: int
) -> list[list[int]]:
    """Put engines on the trainer's slots, or on the first that it leaves.

    An engine spans nodes only if no single node can hold it.
    """
    nodes = trainer_slots[-1] // per_node + 1
    trainer_gpus_per_node = sum(slot < per_node for slot in trainer_slots)
    room = trainer_gpus_per_node if colocated else per_node
    if engine_tp > room:
        first_node = 0 if colocated else nodes
        engines = _spanning_engine_slots(
            first_node, room=room, per_node=per_node, engine_tp=engine_tp, count=count
        )
        if colocated and engines[-1][-1] > trainer_slots[-1]:
            raise UsageError(
                f"The trainer's nodes hold fewer than {count} engines of {engine_tp} GPUs."
            )
        return engines

    if not colocated:
        nodes += count  # at worst, each engine takes a node of its own
    taken = set(trainer_slots)

    engines = []
    for node in range(nodes):
        node_slots = range(node * per_node, (node + 1) * per_node)
        usable = [slot for slot in node_slots if (slot in taken) == colocated]
        for index in range(len(usable) // engine_tp):
            engines.append(usable[index * engine_tp : (index + 1) * engine_tp])
        if len(engines) >= count:
            return engines[:count]
    raise UsageError(
        f"The trainer's GPUs on each node hold {len(engines)} engines of {engine_tp} GPUs, "
        f"not {count}."
    )


def _eval_engine_slots(settings: Settings, taken: set[int], per_node: int) -> list[list[int]]:
    """Put the engines of --eval-num-gpus on the first slots that the other roles leave."""
    evaluation = settings.evaluation
    if not evaluation.own_gpus:
        return []
    return _engine_slots(
        sorted(taken),
        colocated=False,
        per_node=per_node,
        engine_tp=evaluation.eval_num_gpus_per_engine,
        count=evaluation.own_gpus // evaluation.eval_num_gpus_per_engine,
    )


def _cluster_node_gpus(settings: Settings, host: Host) -> int:
    """Return the GPUs on each node of the Ray cluster to join, or 0 if that is unknown."""
    return settings.resources.num_gpus_per_node or len(host.free_gpus)


def engines_span_nodes(settings: Settings, host: Host) -> bool:
    """Say whether the job joins a Ray cluster, and no single node of it can hold an engine."""
    resources = settings.resources
    if not (resources.ray_address and settings.has_engines):
        return False
    room = _cluster_node_gpus(settings, host)
    if resources.colocate and settings.has_trainer:
        room = _trainer_gpus(settings) // resources.actor_num_nodes
    return 0 < room < resources.rollout_num_gpus_per_engine


def _place_one_role(settings: Settings, host: Host) -> Placement:
    """Place a job that has only a trainer, or only engines."""
    resources = settings.resources
    gpus = slots_needed(settings)
    used_per_node = gpus // resources.actor_num_nodes if settings.has_trainer else gpus
    per_node = used_per_node
    if resources.ray_address:
        per_node = _cluster_node_gpus(settings, host) or per_node
    devices = devices_for(host, per_node)

    trainer: list[int] = []
    engines: list[list[int]] = []
    if settings.has_trainer:
        trainer = _first_slots(resources.actor_num_nodes, used_per_node, per_node)
    else:
        engine_tp = resources.rollout_num_gpus_per_engine
        engines = _engine_slots(
            list(range(gpus)),
            colocated=True,
            per_node=per_node,
            engine_tp=engine_tp,
            count=gpus // engine_tp,
        )
    return Placement(
        devices=devices,
        per_node=per_node,
        trainer=trainer,
        engines=engines,
        transfer="broadcast",
        offload_trainer=False,
        offload_engines=False,
    )


def _offloads_engines(settings: Settings, host: Host) -> bool:
    resources = settings.resources
    if not resources.colocate or resources.offload_rollout is False:
        return False
    has_memory_saver = settings.engine.engine == "sglang" and "torch_memory_saver" in host.stack
    if host.platform != "cpu" and not has_memory_saver:
        if resources.offload_rollout:
            raise UsageError("--offload-rollout needs SGLang and the package torch_memory_saver.")
        return False
    if settings.loop.freezes_requests:
        raise UsageError(
            "--pause-generation-mode in_place keeps the engines' KV caches during training. "
            "Add --no-offload-rollout."
        )
    return True


def place(settings: Settings, host: Host, may_colocate: bool = False) -> Placement:
    """Place the trainer and the engines on the host.

    With `may_colocate` they share GPUs if there are too few, as in a rehearsal on a small host.
    """
    if not (settings.has_trainer and settings.has_engines):
        return _place_one_role(settings, host)
    resources = settings.resources
    trainer, rollout = gpu_counts(settings)
    trainer_per_node = trainer // resources.actor_num_nodes
    engine_tp = resources.rollout_num_gpus_per_engine
    eval_gpus = settings.evaluation.own_gpus
    lacks_gpus = host.platform != "cpu" and trainer + rollout + eval_gpus > len(host.free_gpus)
    colocated = resources.colocate or (may_colocate and lacks_gpus and rollout <= trainer)

    per_node = max(trainer, rollout) if colocated else trainer + rollout
    per_node += eval_gpus
    if resources.ray_address:
        per_node = _cluster_node_gpus(settings, host) or per_node
        per_node = max(per_node, trainer_per_node)

    offload_engines = _offloads_engines(settings, host)
    devices = devices_for(host, per_node)
    trainer_slots = _first_slots(resources.actor_num_nodes, trainer_per_node, per_node)
    engines = _engine_slots(
        trainer_slots,
        colocated=colocated,
        per_node=per_node,
        engine_tp=engine_tp,
        count=rollout // engine_tp,
    )
    return Placement(
        devices=devices,
        per_node=per_node,
        trainer=trainer_slots,
        engines=engines,
        eval_engines=_eval_engine_slots(settings, set(trainer_slots).union(*engines), per_node),
        transfer="ipc" if colocated else "broadcast",
        offload_trainer=resources.colocate and resources.offload_train is not False,
        offload_engines=offload_engines,
    )


def place_on_one_gpu(settings: Settings, host: Host) -> Placement:
    """Place a job as on a host with enough GPUs, but with this host's first GPU in every slot."""
    repeated_gpu = host.free_gpus[:1] * slots_needed(settings)
    placement = place(settings, host.model_copy(update={"free_gpus": repeated_gpu}))
    return placement.model_copy(update={"shares_gpu": True})
