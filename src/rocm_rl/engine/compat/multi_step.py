"""Let SGLang 0.5.17 take several decode steps for each turn of its scheduler.

The scheduler needs over a millisecond a turn. A small model's step, or any step in a rollout's
tail, is not much longer, so the GPU waits. A burst is a few steps on the same batch, each of which
samples the next one's input on the GPU. The tokens are distributed as they would be without it.

    schedule   `_reserve` takes KV slots for the whole burst
    forward    `_run_burst` launches its steps, and returns the last one as SGLang's result
    process    `_append_earlier_tokens` adds the others, up to a request's stop token

A request that stops in a burst still takes the remaining steps. Their tokens are dropped, and their
slots are freed with the request.
"""

import copy
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

VERSION = "0.5.17"
MAX_STEPS = 8
BURST_SECONDS = 0.016  # new requests and aborts wait for a burst's end, so it must be short
# These classes keep no state but a request's KV slots, and read lengths only when they are called.
CACHE_CLASSES = ("RadixCache", "ChunkCache")
BACKEND_CLASSES = ("TritonAttnBackend", "AiterAttnBackend", "TorchNativeAttnBackend")


@dataclass
class Burst:
    """Each tensor is [steps, requests]. The tokens and log-probs are on the host, once launched."""

    seq_lens: Tensor
    seq_lens_cpu: Tensor
    slots: Tensor
    tokens: Tensor | None = None
    log_probs: Tensor | None = None


class StepClock:
    """The time of a decode step, from one turn of the scheduler to the next."""

    def __init__(self) -> None:
        self.step_seconds = BURST_SECONDS
        self._last_turn = 0.0
        self._last_steps = 1

    def record_turn(self, steps: int) -> None:
        now = time.perf_counter()
        # A turn that follows a pause or a prefill counts only as a slow step.
        seconds = min(BURST_SECONDS, (now - self._last_turn) / self._last_steps)
        self.step_seconds += 0.25 * (seconds - self.step_seconds)
        self._last_turn = now
        self._last_steps = steps

    def steps_in_burst(self) -> int:
        return min(MAX_STEPS, int(BURST_SECONDS / self.step_seconds))


def _engine_allows_bursts(scheduler: Any) -> bool:
    runner = scheduler.tp_worker.model_runner
    args = scheduler.server_args
    return (
        torch.distributed.get_world_size() == 1  # ranks would disagree about the time
        and scheduler.spec_algorithm.is_none()
        and type(scheduler.tree_cache).__name__ in CACHE_CLASSES
        and type(scheduler.req_to_token_pool).__name__ == "ReqToTokenPool"
        and type(runner.attn_backend).__name__ in BACKEND_CLASSES
        and scheduler.token_to_kv_pool_allocator.page_size == 1
        and not runner.model_config.model_is_mrope
        and not (args.enable_lora or args.enable_return_routed_experts)
    )


def _batch_allows_bursts(batch: Any) -> bool:
    """Say whether no request needs the host to see a token before the next one is sampled."""
    info = batch.sampling_info
    needs_host = (
        batch.has_grammar
        or info.penalizer_orchestrator.is_required
        or info.has_custom_logit_processor
        or any(request.stream or request.tokenizer is not None for request in batch.reqs)
    )
    has_other_outputs = (
        batch.return_hidden_states
        or any(batch.top_logprobs_nums or ())
        or any(batch.token_ids_logprobs or ())
        or any(info.return_sampling_masks or ())
    )
    return batch.return_logprob and not needs_host and not has_other_outputs


def _steps_left(request: Any) -> int:
    """Return the tokens that the request may still generate, the scheduled step's included."""
    generated = request.kv_committed_len - len(request.origin_input_ids)
    return int(request.sampling_params.max_new_tokens - generated)


def _most_steps(batch: Any) -> int:
    """Return the longest burst that passes no token limit, and leaves the KV pool room to spare."""
    free_slots = batch.token_to_kv_pool_allocator.available_size()
    free_slots += batch.tree_cache.evictable_size()
    return int(min(free_slots // (2 * len(batch.reqs)), *map(_steps_left, batch.reqs)))


def _reserve(batch: Any, steps: int) -> Burst:
    """Advance a batch that is prepared for one step to the last step of a burst."""
    from sglang.srt.mem_cache.allocation import alloc_token_slots

    more_steps = steps - 1
    more_slots = alloc_token_slots(batch.tree_cache, more_steps * len(batch.reqs))
    more_slots = more_slots.view(more_steps, -1)
    seq_lens = batch.seq_lens + torch.arange(steps, device=more_slots.device)[:, None]
    burst = Burst(
        seq_lens=seq_lens,
        seq_lens_cpu=batch.seq_lens_cpu + torch.arange(steps)[:, None],
        slots=torch.cat([batch.out_cache_loc[None], more_slots]),
    )
    batch.req_to_token_pool.write((batch.req_pool_indices, seq_lens[:-1]), more_slots.int())

    batch.seq_lens = burst.seq_lens[-1]
    batch.seq_lens_cpu = burst.seq_lens_cpu[-1]
    batch.orig_seq_lens = batch.orig_seq_lens + more_steps
    for request in batch.reqs:
        request.decode_batch_idx += more_steps
        request.kv_committed_len += more_steps
        request.kv.kv_allocated_len += more_steps
    return burst


def _run_burst(worker: Any, batch: Any, burst: Burst, forward: Any) -> Any:
    """Launch the burst's steps with `forward`, which is SGLang's, and return the last result."""
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch

    template = ForwardBatch.init_new(
        batch, worker.model_runner, return_hidden_states_before_norm=False
    )
    positions = (burst.seq_lens - 1).to(template.positions.dtype)
    length_sums = burst.seq_lens_cpu.sum(1).tolist()
    results: list[Any] = []
    for step, length_sum in enumerate(length_sums):
        step_batch = copy.copy(template)
        if results:
            step_batch.input_ids = results[-1].next_token_ids.to(template.input_ids.dtype)
        step_batch.positions = positions[step]
        step_batch.seq_lens = burst.seq_lens[step]
        step_batch.seq_lens_cpu = burst.seq_lens_cpu[step]
        step_batch.seq_lens_sum = length_sum
        step_batch.out_cache_loc = burst.slots[step]
        results.append(forward(worker, None, forward_batch=step_batch))

    # The overlap scheduler waits for its own copies, which follow these. The other does not wait.
    tokens = torch.stack([result.next_token_ids for result in results])
    log_probs = torch.stack([result.logits_output.next_token_logprobs for result in results])
    burst.tokens = tokens.to("cpu", non_blocking=batch.enable_overlap)
    burst.log_probs = log_probs.to("cpu", non_blocking=batch.enable_overlap)
    results[-1].burst = burst
    return results[-1]


def _last_step(request: Any, tokens: list[int]) -> int:
    """Return the step at which the request stops, or else the burst's last."""
    if not request.sampling_params.ignore_eos:
        stop_tokens = request.sampling_params.stop_token_ids or ()
        eos_tokens = request.eos_token_ids or ()
        for step, token in enumerate(tokens):
            if token in stop_tokens or token in eos_tokens:
                return step
    return len(tokens) - 1


def _append_earlier_tokens(batch: Any, result: Any) -> int:
    """Leave only each request's last token in the result. Return the number of the others."""
    if result.copy_done is not None:
        result.copy_done.synchronize()
    burst = result.burst
    last_steps = []
    rows = zip(batch.reqs, burst.tokens.T.tolist(), burst.log_probs.T.tolist(), strict=True)
    for request, tokens, log_probs in rows:
        is_running = not (request.finished() or request.is_retracted)
        last_step = _last_step(request, tokens) if is_running else 0
        last_steps.append(last_step)
        request.output_ids.extend(tokens[:last_step])
        if request.return_logprob and last_step:
            request.logprob.output_token_logprobs_idx.extend(tokens[:last_step])
            request.logprob.output_token_logprobs_val.extend(log_probs[:last_step])

    indices = torch.tensor([last_steps])
    result.next_token_ids = burst.tokens.gather(0, indices)[0]
    result.logits_output.next_token_logprobs = burst.log_probs.gather(0, indices)[0]
    return sum(last_steps)


def _free_unused_slots_on_release() -> None:
    """SGLang frees only the slots of a request's tokens, and asserts that it has no others."""
    from sglang.srt.managers.schedule_batch import Req
    from sglang.srt.mem_cache import common

    committed_len = Req.effective_kv_committed_len
    release_rest = common._release_overallocated_kv_indices

    def used_len(request: Any) -> int:
        num_tokens = len(request.origin_input_ids) + len(request.output_ids)
        return int(min(committed_len(request), num_tokens))

    def release_after(request: Any, start: int, end: int, cache: Any) -> None:
        burst_end = committed_len(request)
        if start < burst_end:
            slots = cache.req_to_token_pool.req_to_token[request.req_pool_idx, start:burst_end]
            cache.token_to_kv_pool_allocator.free_segment(slots, start_pos=start)
        release_rest(request, burst_end, end, cache)

    Req.effective_kv_committed_len = used_len
    common._release_overallocated_kv_indices = release_after


def patch_scheduler(module: Any) -> None:
    """Call this with the module `sglang.srt.managers.scheduler`."""
    from sglang.srt.managers.tp_worker import TpModelWorker

    update_running_batch = module.Scheduler.update_running_batch
    forward = TpModelWorker.forward_batch_generation
    process_result = module.Scheduler.process_batch_result
    clock = StepClock()
    reserved: Burst | None = None
    engine_allows_bursts: bool | None = None

    def schedule(scheduler: Any, batch: Any) -> Any:
        nonlocal reserved, engine_allows_bursts
        if engine_allows_bursts is None:
            engine_allows_bursts = _engine_allows_bursts(scheduler)
            if engine_allows_bursts:
                _free_unused_slots_on_release()

        batch = update_running_batch(scheduler, batch)
        steps = 1
        if engine_allows_bursts and not batch.is_empty() and _batch_allows_bursts(batch):
            steps = max(1, min(clock.steps_in_burst(), _most_steps(batch)))
        clock.record_turn(steps)
        if steps > 1:
            reserved = _reserve(batch, steps)
        for _ in range(steps - 1):
            scheduler.new_token_ratio_tracker.decay_step()
        return batch

    def forward_burst(worker: Any, batch: Any, *args: Any, **options: Any) -> Any:
        nonlocal reserved
        burst, reserved = reserved, None
        if burst is None:
            return forward(worker, batch, *args, **options)
        return _run_burst(worker, batch, burst, forward)

    def process(scheduler: Any, batch: Any, result: Any) -> Any:
        if hasattr(result, "burst"):
            scheduler.metrics_reporter.num_generated_tokens += _append_earlier_tokens(batch, result)
        return process_result(scheduler, batch, result)

    module.Scheduler.update_running_batch = schedule
    TpModelWorker.forward_batch_generation = forward_burst
    module.Scheduler.process_batch_result = process
