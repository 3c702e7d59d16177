"""What one engine's decode step and prefill cost."""

from dataclasses import dataclass, replace

from rocm_rl.config.server_flags import ServerFlags
from rocm_rl.models.blocks import blocks_of
from rocm_rl.plan.draft_lengths import longest_by_batch_size
from rocm_rl.plan.forecast.hardware import Group, Hardware
from rocm_rl.plan.forecast.job import Job
from rocm_rl.plan.trainer_memory import BYTES

# The assumed chance that a drafted token is accepted, if those before it were.
TRAINED_DRAFT_ACCEPTANCE = 0.65
NGRAM_ACCEPTANCE = 0.4
COLLECTIVES_PER_LAYER = 2  # one after attention, and one after the MLP


@dataclass(frozen=True)
class StepTimes:
    """What an engine's work costs, in seconds."""

    fixed: float  # the latencies of a decode step's kernels and collectives
    per_cached_token: float  # attention, when it is bound by the GPU's memory bandwidth
    per_token_of_longest: float  # attention, when too few requests run to fill the GPU
    prefill_pass: float
    per_prefilled_token: float
    dense_weights: float = 0  # to read the weights that every token meets
    expert_weights: float = 0  # to read all routed experts
    expert_share: float = 0  # of the experts, that one request visits in a step
    matmuls_per_request: float = 0  # when they are bound by the GPU's FLOPs
    per_request: float = 0  # sampling, recurrent states, and the collectives' bytes
    scheduler: float = 0  # the host's work. No step is shorter
    tokens_per_step: float = 1  # of one request. It is more with speculative decoding
    # If the draft's length adapts: each batch size from which other costs apply, in rising order.
    larger_batches: tuple[tuple[int, "StepTimes"], ...] = ()

    def weights(self, requests: float) -> float:
        """Return the seconds of a step's matrix products."""
        experts_touched = 1 - (1 - self.expert_share) ** requests
        reading = self.dense_weights + experts_touched * self.expert_weights
        return max(reading, requests * self.matmuls_per_request)

    def step(self, requests: float, cached_tokens: float, longest: float) -> float:
        """Return the seconds in which each running request gets one more token."""
        for batch_size, times in reversed(self.larger_batches):
            if requests >= batch_size:
                return times.step(requests, cached_tokens, longest)
        attention = max(self.per_cached_token * cached_tokens, self.per_token_of_longest * longest)
        on_gpu = self.fixed + self.weights(requests) + attention + requests * self.per_request
        return max(on_gpu, self.scheduler) / self.tokens_per_step

    def decode_step(self, contexts: list[float]) -> float:
        """Return `step` for requests that have these contexts."""
        return self.step(len(contexts), sum(contexts), max(contexts))


@dataclass(frozen=True)
class _Speculation:
    """The defaults describe a step without speculation."""

    verified_tokens: int = 1  # for each request
    draft_passes: int = 0
    tokens_per_step: float = 1


def _tokens_per_step(draft_length: int, acceptance: float) -> float:
    return sum(acceptance**drafted for drafted in range(draft_length + 1))


def _model_draft(length: int) -> _Speculation:
    """Describe a step in which a draft model proposes a chain of so many tokens."""
    return _Speculation(
        verified_tokens=length + 1,
        draft_passes=length,
        tokens_per_step=_tokens_per_step(length, TRAINED_DRAFT_ACCEPTANCE),
    )


def _speculation(server: ServerFlags) -> _Speculation:
    if "speculative_algorithm" not in server:
        return _Speculation()
    verified = server.number("speculative_num_draft_tokens", 4)
    if server.text("speculative_algorithm").upper() == "NGRAM":
        tokens_per_step = _tokens_per_step(verified - 1, NGRAM_ACCEPTANCE)
        return _Speculation(verified_tokens=verified, tokens_per_step=tokens_per_step)
    chain = _model_draft(server.number("speculative_num_steps", 3))
    return replace(chain, verified_tokens=verified)


def kv_bytes_per_token(job: Job, server: ServerFlags) -> float:
    """Return what a token takes in the KV cache of one engine rank."""
    attention_tp = max(1, server.tp // server.attention_dp)
    # The config would only add a sparse-attention index, which no trained family has.
    width = blocks_of(job.shape).attention.kv_cache_width(attention_tp, config={})
    is_fp8 = server.text("kv_cache_dtype").startswith("fp8")
    value_bytes = 1 if is_fp8 else BYTES[job.settings.model.dtype]
    return job.work.attention_layers * width * value_bytes / server.attention_dp


def step_times(job: Job, hardware: Hardware) -> StepTimes:
    """Return the costs of one of the job's engines."""
    server = ServerFlags.of_job(job.settings)
    larger_batches = tuple(
        (batch_size, _step_times(job, hardware, server, _model_draft(length)))
        for batch_size, length in longest_by_batch_size(server).items()
    )
    times = _step_times(job, hardware, server, _speculation(server))
    return replace(times, larger_batches=larger_batches)


def _step_times(
    job: Job, hardware: Hardware, server: ServerFlags, speculation: _Speculation
) -> StepTimes:
    shape = job.shape
    work = job.work
    efficiency = hardware.efficiency
    tp = Group.strided(server.tp, stride=1, node_gpus=job.placement.per_node)

    layer_latency = efficiency.layer_latency + COLLECTIVES_PER_LAYER * hardware.latency(tp)
    if job.settings.sends_adapter:
        layer_latency += efficiency.lora_layer_latency

    dtype_bytes = BYTES[job.settings.model.dtype]
    is_fp8 = shape.fp8 or "fp8" in server.text("quantization")
    read_parameter = (1 if is_fp8 else dtype_bytes) / tp.size / hardware.memory_rate
    read_head = work.head * dtype_bytes / tp.size / hardware.memory_rate  # it is never in FP8
    multiply_add = 2 / tp.size / (hardware.rates.flops * efficiency.engine_flops)
    kv_rate = hardware.rates.memory * efficiency.kv_bandwidth

    active = work.dense + work.active_experts
    # A draft model is one layer and the head.
    drafts = speculation.draft_passes * (active / shape.layers + work.head)
    all_reduce = hardware.all_reduce(shape.hidden * dtype_bytes, tp)
    collectives_per_token = COLLECTIVES_PER_LAYER * shape.layers * all_reduce
    prefill_attention = work.per_token_pair * job.lengths.prompt
    state = 2 * work.state_bytes / tp.size / hardware.memory_rate  # it is read and written
    tokens = speculation.verified_tokens
    return StepTimes(
        fixed=(shape.layers + speculation.draft_passes) * layer_latency,
        per_cached_token=kv_bytes_per_token(job, server) / kv_rate,
        per_token_of_longest=work.attention_layers * efficiency.attention_latency,
        prefill_pass=efficiency.prefill_pass,
        per_prefilled_token=(active + prefill_attention) * multiply_add + collectives_per_token,
        dense_weights=(work.dense + drafts) * read_parameter + read_head,
        expert_weights=work.experts * read_parameter,
        expert_share=1 - (1 - work.expert_share) ** tokens,
        matmuls_per_request=(tokens * (active + work.head) + drafts) * multiply_add,
        per_request=tokens * (efficiency.request_latency + collectives_per_token) + state,
        scheduler=efficiency.scheduler_step,
        tokens_per_step=speculation.tokens_per_step,
    )
