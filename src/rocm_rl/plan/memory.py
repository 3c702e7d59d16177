"""Estimate an engine's memory on each GPU, and how it shares that GPU with the trainer."""

import math
from dataclasses import dataclass

from rocm_rl.config.server_flags import ServerFlags
from rocm_rl.config.settings import Settings
from rocm_rl.models.blocks import blocks_of
from rocm_rl.models.fp8 import without_quantization
from rocm_rl.models.lora.targets import adapter_parameters
from rocm_rl.models.parameters import fp8_bytes, stored_bytes
from rocm_rl.models.shape import Config, ModelShape, is_mxfp4, shape_of
from rocm_rl.plan.draft_lengths import adaptive_lengths
from rocm_rl.plan.fsdp_memory import fsdp_memory
from rocm_rl.plan.model import Memory, Placement
from rocm_rl.plan.trainer_memory import BYTES, longest_sample, trainer_memory
from rocm_rl.rocm.host import GIB, Host

# What each process takes for its context, collectives' buffers, graphs and fragmentation.
RUNTIME_BYTES = 3 * GIB
# Per logit: bf16 from the head, then fp32 logits, probabilities, log-probs and the sampler's copy.
LOGIT_BYTES = 18
# The recurrent states that SGLang sets aside per running request, if its radix cache is on.
STATE_SLOTS = 5
# SGLang 0.5.17 counts a request twice while its prefill is split. Without a spare slot, the last
# request of a rollout starts only when another has ended, which can double the rollout's time.
SPARE_REQUESTS = 1
MIN_REQUESTS = 16  # an engine is sized for at least this many
# The default ceilings of --mem-fraction-static, on a GPU with and without a trainer.
SHARED_GPU_FRACTION = 0.7
OWN_GPU_FRACTION = 0.85
# Above this context length, SGLang cuts its fraction to this share, to leave AITER a workspace.
AITER_CONTEXT = 8192
AITER_SHARE = 0.85
AITER_PARTITION = 256  # its workspace has an fp32 output for each so many tokens of the context
DRAFT_GRAPH_BYTES = GIB // 2  # assumed for the graphs of one draft length
# What stays on the GPU beside the weights of a trainer that is idle, but not offloaded.
RESIDENT_PARTS = ("gradients", "optimizer", "reference", "teacher", "critic")


@dataclass(frozen=True)
class EngineCosts:
    """The bytes that one rank of an engine needs."""

    weights: float
    prefill: float
    # For each request:
    kv_cache: float
    state: float
    logits: float

    @property
    def per_request(self) -> float:
        """The bytes that one request takes from SGLang's static pools."""
        return self.kv_cache + self.state


def _engine_costs(
    server: ServerFlags, config: Config, tokens: int, dtype_bytes: int, adapter_bytes: int
) -> EngineCosts:
    """Return the costs of an engine whose requests have `tokens` tokens each."""
    shape = shape_of(config)
    blocks = blocks_of(shape)
    tp = server.tp
    stages = server.number("pp_size", 1)

    attention = [layer.attention for layer in blocks.layers]
    logit_rows = 1
    if "speculative_algorithm" in server:
        attention.append(blocks.attention)  # the draft model's layer
        logit_rows = server.number("speculative_num_draft_tokens", 4)
    lengths = adaptive_lengths(server)
    if lengths:
        logit_rows = lengths[-1] + 1

    kv_width = sum(block.kv_cache_width(tp, config) for block in attention)
    kv_bytes = 1 if server.text("kv_cache_dtype").startswith("fp8") else dtype_bytes
    state_bytes = sum(block.recurrent_state_bytes() for block in attention)
    state_slots = 1 if "disable_radix_cache" in server else STATE_SLOTS
    size_of_weights = fp8_bytes if "fp8" in server.text("quantization") else stored_bytes
    prefill_width = 4 * shape.hidden + 3 * blocks.mlp.prefill_width / tp
    return EngineCosts(
        weights=size_of_weights(config, dtype_bytes) / tp / stages + adapter_bytes,
        prefill=server.prefill_chunk * prefill_width * dtype_bytes,
        kv_cache=kv_width * kv_bytes * tokens / stages,
        state=state_bytes / tp * state_slots / stages,
        logits=shape.vocab * LOGIT_BYTES * logit_rows,
    )


def _draft_length_bytes(server: ServerFlags, shape: ModelShape, requests: int) -> float:
    """Return what --speculative-adaptive takes beyond a draft of one length.

    Each length has its own graphs and attention backends. A backend holds buffers for every request
    at the model's full context: Triton's are KV indices, and AITER's is a workspace.
    """
    lengths = adaptive_lengths(server)
    if not lengths:
        return 0
    first = server.number("speculative_num_steps", lengths[len(lengths) // 2])
    positions = requests * server.number("context_length", shape.max_positions)
    workspace = BYTES["fp32"] * shape.heads * shape.head_dim / server.tp / AITER_PARTITION
    if shape.latent:  # that kernel needs none
        workspace = 0

    total = 0.0
    for length in set(lengths) - {first}:
        backends = max(2, length + 1)  # one verifies, one follows that, and the others draft
        indices = 8 * (length + 1)  # an int64 for each verified token
        total += DRAFT_GRAPH_BYTES + backends * positions * max(indices, workspace)
    return total


def admits_by_length(settings: Settings, shape: ModelShape) -> bool:
    """Return whether more requests may run at once than fit at their full length.

    When its pool is full, SGLang puts some requests back in the queue.
    """
    passthrough = settings.engine.passthrough
    if "max_running_requests" in passthrough or "max_total_tokens" in passthrough:
        return False
    # A recurrent state takes the same room at any length.
    if blocks_of(shape).has_recurrent_state:
        return False
    # A request that was put back is prefilled again, and may then get other experts.
    return not settings.algorithm.use_rollout_routing_replay


def _pool_share(server: ServerFlags, shape: ModelShape, host: Host) -> float:
    """Return the share of --mem-fraction-static that SGLang really gives to weights and pools."""
    on_aiter = host.platform == "rocm" and server.text("attention_backend") in ("", "aiter")
    if on_aiter and server.number("context_length", shape.max_positions) > AITER_CONTEXT:
        return AITER_SHARE
    return 1


def _fraction_ceiling(
    server: ServerFlags, costs: EngineCosts, capacity: int, share: float, is_shared: bool
) -> float:
    """Return the user's --mem-fraction-static, or a default that holds the weights and a pool."""
    smallest_pools = costs.weights + MIN_REQUESTS * costs.per_request
    needed = math.ceil(100 * smallest_pools / capacity / share) / 100
    usual = SHARED_GPU_FRACTION if is_shared else OWN_GPU_FRACTION
    return server.fraction(max(needed, usual))


def server_memory(
    server: ServerFlags,
    config: Config,
    capacity: int,
    *,
    tokens: int,
    demand: int,
    dtype_bytes: int = 2,
    trainer_bytes: int = 0,
    adapter_bytes: int = 0,
    fraction: float | None = None,
    by_length: bool = False,
    share: float = 1,
) -> Memory:
    """Return the memory on a GPU of an engine that runs up to `demand` requests of `tokens` each.

    Args:
        trainer_bytes: what a trainer holds on the same GPU while the engine generates.
        fraction: --mem-fraction-static. If None, the largest one that fits is chosen.
        by_length: see `admits_by_length`.
        share: the part of that fraction that the weights and the pools get.
    """
    costs = _engine_costs(server, config, tokens, dtype_bytes, adapter_bytes)
    most_requests = server.number("max_running_requests", demand)
    draft_lengths = _draft_length_bytes(server, shape_of(config), most_requests)
    free = capacity - trainer_bytes - RUNTIME_BYTES - costs.prefill - draft_lengths
    if fraction is None:
        logits = most_requests * costs.logits
        largest = math.floor(100 * (free - logits) / capacity) / 100
        ceiling = _fraction_ceiling(server, costs, capacity, share, is_shared=bool(trainer_bytes))
        fraction = max(0.01, min(ceiling, largest))

    # The static memory holds the weights and the pools. The logits lie outside it.
    static = max(fraction * capacity, costs.weights + costs.kv_cache + costs.state)
    fit_in_pools = int((share * fraction * capacity - costs.weights) // costs.per_request)
    limit = min(demand, int((free - static) // costs.logits))
    if not by_length:
        limit = min(limit, fit_in_pools)
    running = server.number("max_running_requests", max(1, limit))

    state = min(running, max(1, fit_in_pools)) * costs.state
    remaining = static - costs.weights - state
    workspace = min((1 - share) * fraction * capacity, remaining)
    kv_pool = remaining - workspace
    requests_in_limit = server.pool_limit / tokens
    # Cached recurrent states take a share of the pools, however few tokens are allowed.
    caches_states = costs.state and "disable_radix_cache" not in server
    if not caches_states:
        kv_pool = min(kv_pool, requests_in_limit * costs.kv_cache)

    parts = {
        "weights": costs.weights,
        "kv_pool": kv_pool,
        "recurrent_state": state,
        "prefill": costs.prefill,
        "logits": running * costs.logits,
    }
    if draft_lengths:
        parts["draft_lengths"] = draft_lengths
    if workspace > 0:
        parts["attention_workspace"] = workspace
    peak = round(trainer_bytes + RUNTIME_BYTES + sum(parts.values()))
    return Memory(
        capacity=capacity,
        engine={name: round(size) for name, size in parts.items()},
        peak=peak,
        fits=fit_in_pools > 0 and peak <= capacity,
        mem_fraction_static=fraction,
        max_running_requests=running,
        requests_that_fit=int(max(0, min(fit_in_pools, requests_in_limit))),
    )


def _trainer_bytes_in_rollout(trainer: dict[str, int], placement: Placement) -> int:
    """Return the most that the trainer holds on an engine's GPU while that engine is loaded."""
    is_colocated = placement.transfer == "ipc"
    if not is_colocated:
        return 0
    if not placement.offload_engines:
        return RUNTIME_BYTES + sum(trainer.values())
    # They take turns, but the weight update needs the trainer's weights beside the engine.
    held = RUNTIME_BYTES + trainer["weights"]
    if not placement.offload_trainer:
        held += sum(trainer.get(part, 0) for part in RESIDENT_PARTS)
    return held


def job_memory(
    settings: Settings,
    config: Config,
    host: Host,
    placement: Placement,
    keep_fraction: bool,
    native: bool = True,
) -> Memory:
    """Return the memory on a job's fullest GPU.

    Without `keep_fraction`, --sglang-mem-fraction-static is only a ceiling. `native` is false for a
    job that another framework runs.
    """
    shape = shape_of(config)
    trainer = {}
    if placement.trainer and settings.uses_fsdp:
        trainer = fsdp_memory(settings, shape, len(placement.trainer))
    elif placement.trainer:
        trainer = trainer_memory(settings, shape, len(placement.trainer), whole_logits=not native)
    if not host.gpu:
        return Memory(capacity=None, trainer=trainer, peak=sum(trainer.values()), fits=True)

    capacity = host.gpu.memory
    training_peak = sum(trainer.values()) + RUNTIME_BYTES
    if not placement.engines:
        fits = training_peak <= capacity
        return Memory(capacity=capacity, trainer=trainer, peak=training_peak, fits=fits)
    if placement.transfer == "ipc" and placement.offload_engines:
        training_peak += RUNTIME_BYTES  # that of the offloaded engine

    adapter_bytes = 0
    if native and placement.trainer and is_mxfp4(config):
        config = without_quantization(config)
    if settings.sends_adapter:
        adapter_bytes = BYTES["bf16"] * sum(adapter_parameters(shape, settings.lora))
    responses = max(MIN_REQUESTS, settings.started_samples)
    requests = min(settings.engine.sglang_server_concurrency, responses)
    server = ServerFlags.of_job(settings)
    engine = server_memory(
        server,
        config,
        capacity,
        tokens=longest_sample(settings, shape),
        demand=requests + SPARE_REQUESTS,
        dtype_bytes=2 if settings.model.dtype == "bf16" else 4,
        trainer_bytes=_trainer_bytes_in_rollout(trainer, placement),
        adapter_bytes=adapter_bytes,
        fraction=server.fraction(0) if keep_fraction else None,
        by_length=native and admits_by_length(settings, shape),
        share=_pool_share(server, shape, host),
    )
    with_trainer = {
        "trainer": trainer,
        "peak": max(engine.peak, training_peak),
        "fits": engine.fits and training_peak <= capacity,
    }
    return engine.model_copy(update=with_trainer)
