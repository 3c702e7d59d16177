"""List the layouts that a job could have, as changes of its flags.

A layout has three parts: the trainer's GPUs, how the model is split over them, and the engines.
Each part agrees with the flags that the job already has. Whether it can run is not decided here.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import product

from rocm_rl.config.errors import UsageError
from rocm_rl.config.flags import Flags
from rocm_rl.config.server_flags import ServerFlags
from rocm_rl.config.settings.engine import has_fp8_rollouts
from rocm_rl.models.blocks import blocks_of
from rocm_rl.models.parameters import text_parameters
from rocm_rl.plan.fp8_rollouts import partial_blocks, with_width
from rocm_rl.plan.layout import Layout
from rocm_rl.plan.parallel_rules import divisors
from rocm_rl.plan.placement import nodes_per_engine, place
from rocm_rl.plan.trainer_memory import BYTES, longest_sample

TRAINER_FLAGS = (
    "actor_num_nodes",
    "actor_num_gpus_per_node",
    "tensor_model_parallel_size",
    "sequence_parallel",
    "pipeline_model_parallel_size",
    "decoder_last_pipeline_num_layers",
    "context_parallel_size",
    "expert_model_parallel_size",
    "expert_tensor_parallel_size",
    "optimizer_cpu_offload",
)
ENGINE_FLAGS = ("rollout_num_gpus", "rollout_num_gpus_per_engine")
LAYOUT_FLAGS = TRAINER_FLAGS + ENGINE_FLAGS

MAX_STAGES = 16
CROWDED = 0.4  # weights that take more of an engine's GPUs leave little for the KV cache
MIN_CONTEXT_TOKENS = 8192  # context parallelism leaves each rank at least so many of a sample's


@dataclass(frozen=True)
class Gpus:
    """So many GPUs on each of so many nodes."""

    nodes: int
    per_node: int

    @property
    def count(self) -> int:
        return self.nodes * self.per_node

    @property
    def is_power_of_two(self) -> bool:
        return self.count.bit_count() == 1


def available_gpus(job: Layout) -> Gpus:
    """Return the GPUs that the trainer and the rollout's engines may take."""
    gpus = _job_gpus(job)
    eval_gpus = job.settings.evaluation.own_gpus
    if gpus.nodes == 1 or not gpus.per_node:
        return Gpus(gpus.nodes, per_node=max(0, gpus.per_node - eval_gpus))
    eval_nodes = math.ceil(eval_gpus / gpus.per_node)
    return Gpus(nodes=max(1, gpus.nodes - eval_nodes), per_node=gpus.per_node)


def _job_gpus(job: Layout) -> Gpus:
    """Return the GPUs that a job may take.

    The size of a Ray cluster is unknown before the launch. There a job gets the nodes that --target
    names, or else those that it would reserve without a search.
    """
    resources = job.settings.resources
    per_node = len(job.host.free_gpus)
    if not resources.ray_address:
        return Gpus(nodes=1, per_node=per_node)

    nodes = job.host.nodes
    if nodes == 1:
        nodes = resources.actor_num_nodes
        with suppress(UsageError):
            nodes = place(job.settings, job.host).nodes
    return Gpus(nodes=nodes, per_node=resources.num_gpus_per_node or per_node)


def _powers_of_two(limit: int) -> list[int]:
    return [1 << exponent for exponent in range(limit.bit_length())]


def _round_counts(limit: int) -> list[int]:
    """Return the counts up to `limit` that are worth trying: 1, 2, 3, 4, 6, 8, 12 and so on."""
    counts = {limit, limit - 1}
    for power in _powers_of_two(limit):
        counts |= {power, 3 * power}
    return sorted(count for count in counts if 1 <= count <= limit)


def _options(job: Layout, flag: str, values: list[int]) -> list[int]:
    """Return the job's own value of a flag if it has one, and else `values`."""
    return [job.flags[flag]] if flag in job.flags else values


def _resource_gpus(job: Layout, role: str) -> int | None:
    """Return the GPUs that --resource gives a role, if it names that role."""
    resource = job.settings.resources.resource
    return resource[role][1] if role in resource else None


def trainer_gpus(job: Layout, available: Gpus) -> list[Gpus]:
    """Return the sets of GPUs that the trainer could have, the largest first."""
    total = _resource_gpus(job, "actor")
    node_counts = _round_counts(available.nodes)
    if total:  # --resource fixes the trainer's GPUs, but not over how many nodes they are spread
        node_counts = sorted({*node_counts, *divisors(available.count)})

    choices = []
    for nodes in _options(job, "actor_num_nodes", node_counts):
        if total:
            sizes = [total // nodes] if total % nodes == 0 else []
        elif nodes == 1 or "actor_num_nodes" in job.flags:
            sizes = _round_counts(available.per_node)
        else:
            sizes = [available.per_node]
        for per_node in _options(job, "actor_num_gpus_per_node", sizes):
            if nodes <= available.nodes and per_node <= available.per_node:
                choices.append(Gpus(nodes, per_node))
    return sorted(choices, key=lambda gpus: -gpus.count)


def _last_stage_flags(job: Layout, stages: int) -> Flags:
    """Return the size of the last stage, if the layers do not divide among the stages.

    The last stage gets fewer layers than the others where it can, since it also has the head.
    """
    layers = job.shape.layers
    if layers % stages == 0 or "decoder_last_pipeline_num_layers" in job.flags:
        return {}
    rounded_down = layers // stages
    last_stage = layers - (rounded_down + 1) * (stages - 1)
    if last_stage < 1:
        last_stage = layers - rounded_down * (stages - 1)
    return {"decoder_last_pipeline_num_layers": last_stage}


def _expert_splits(job: Layout, stage_gpus: int, tp: int) -> Iterator[Flags]:
    """Yield the ways to split the experts over the GPUs of one pipeline stage."""
    if not job.shape.experts or job.settings.uses_fsdp:
        yield {}
        return
    experts = job.shape.experts.n_routed_experts
    ep_sizes = [size for size in divisors(stage_gpus) if experts % size == 0]
    for ep, expert_tp in product(
        _options(job, "expert_model_parallel_size", ep_sizes),
        _options(job, "expert_tensor_parallel_size", sorted({1, tp})),
    ):
        if stage_gpus % (ep * expert_tp) == 0:
            yield {"expert_model_parallel_size": ep, "expert_tensor_parallel_size": expert_tp}


def _cp_sizes(job: Layout) -> list[int]:
    # A user's loss would see only a part of each sample, and may not have been written for that.
    if job.settings.algorithm.custom_algorithm_path:
        return [1]
    return _powers_of_two(max(1, longest_sample(job.settings, job.shape) // MIN_CONTEXT_TOKENS))


def trainer_splits(job: Layout, gpus: Gpus) -> Iterator[Flags]:
    """Yield the ways to split the model over these GPUs. Tensor parallelism stays within a node."""
    shape = job.shape
    split_sizes = [*blocks_of(shape).tp_split_sizes().values(), shape.vocab]
    tp_sizes = [tp for tp in divisors(gpus.per_node) if all(n % tp == 0 for n in split_sizes)]
    pp_sizes = [pp for pp in divisors(gpus.count) if pp <= min(MAX_STAGES, shape.layers)]

    cp_sizes = _cp_sizes(job)
    if job.settings.uses_fsdp:  # it shards the weights, and splits no computation
        tp_sizes = pp_sizes = cp_sizes = [1]
    for tp, pp, cp in product(
        _options(job, "tensor_model_parallel_size", tp_sizes),
        _options(job, "pipeline_model_parallel_size", pp_sizes),
        _options(job, "context_parallel_size", cp_sizes),
    ):
        if gpus.count % (tp * pp * cp):
            continue
        flags: Flags = {"actor_num_nodes": gpus.nodes} if job.settings.resources.ray_address else {}
        flags["actor_num_gpus_per_node"] = gpus.per_node
        flags["tensor_model_parallel_size"] = tp
        if tp > 1:
            flags["sequence_parallel"] = job.flags.get("sequence_parallel", True)
        flags["pipeline_model_parallel_size"] = pp
        flags |= _last_stage_flags(job, pp)
        flags["context_parallel_size"] = cp
        if gpus.count > tp * pp * cp:  # without it, replicas wait for the one with most tokens
            flags["balance_data"] = job.flags.get("balance_data", True)
        for expert_flags in _expert_splits(job, gpus.count // pp, tp):
            yield flags | expert_flags


def _widest_engine(job: Layout, available: Gpus) -> int:
    """Return the most GPUs to try for an engine.

    Across nodes every layer waits for the network, so only a model that crowds a node gets more.
    """
    gpu = job.host.gpu
    weight_bytes = text_parameters(job.shape) * BYTES[job.settings.model.dtype]
    gpus = available.per_node
    while gpu and 0 < gpus < available.count and weight_bytes > CROWDED * gpus * gpu.memory:
        gpus *= 2
    return min(gpus, available.count)


def _count_engines(width: int, nodes: int, gpus_per_node: int) -> int:
    """Return how many engines fit on nodes that each have so many GPUs for them."""
    if width <= gpus_per_node:
        return nodes * (gpus_per_node // width)
    if not gpus_per_node:
        return 0
    engine_nodes = nodes_per_engine(width, gpus_per_node)
    return 0 if width % engine_nodes else nodes // engine_nodes


def _engine_widths(job: Layout, available: Gpus) -> list[int]:
    """Return the tensor-parallel sizes that an engine could have."""
    shape = job.shape
    sizes = [shape.heads, shape.ffn]
    if shape.experts:
        sizes.append(shape.experts.moe_intermediate_size)
    if shape.delta_net:
        sizes.append(shape.delta_net.linear_num_key_heads)

    # SGLang divides an engine's ranks among its expert groups, and among its copies of attention.
    server = ServerFlags.of_job(job.settings)
    narrowest = math.lcm(server.number("ep_size", 1), server.attention_dp)

    widths = []
    for width in _powers_of_two(_widest_engine(job, available)):
        if width % narrowest:
            continue
        splits_blocks = partial_blocks(
            shape, with_width(server, width), job.settings.engine.fp8_block
        )
        if splits_blocks and has_fp8_rollouts(job.settings):
            continue
        # SGLang splits the KV heads among the ranks, or gives each head to several of them.
        splits_kv_heads = shape.kv_heads % width == 0 or width % shape.kv_heads == 0
        if all(size % width == 0 for size in sizes) and (splits_kv_heads or shape.latent):
            widths.append(width)
    return _options(job, "rollout_num_gpus_per_engine", widths)


def engine_choices(job: Layout, available: Gpus, trainer: Gpus) -> Iterator[Flags]:
    """Yield each width of an engine, with as many engines as the trainer leaves room for."""
    settings = job.settings
    if not settings.has_engines:
        yield {}
        return

    given_gpus = job.flags.get("rollout_num_gpus") or _resource_gpus(job, "rollout")
    for width in _engine_widths(job, available):
        if settings.resources.colocate and settings.has_trainer:
            engines = _count_engines(width, trainer.nodes, trainer.per_node)
        else:
            engines = trainer.nodes * ((available.per_node - trainer.per_node) // width)
            engines += _count_engines(width, available.nodes - trainer.nodes, available.per_node)
        gpus = given_gpus or engines * width
        if 0 < gpus <= engines * width and gpus % width == 0:
            yield {"rollout_num_gpus": gpus, "rollout_num_gpus_per_engine": width}
