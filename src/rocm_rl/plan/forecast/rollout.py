"""Forecast a rollout, by integrating the decode step over the distribution of the lengths.

The bulk of a rollout reads the KV cache. Its tail is the longest response, in nearly empty steps.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

from rocm_rl.config.server_flags import ServerFlags
from rocm_rl.plan.forecast.decode import StepTimes, kv_bytes_per_token, step_times
from rocm_rl.plan.forecast.hardware import Hardware
from rocm_rl.plan.forecast.job import Job
from rocm_rl.plan.forecast.lengths import Lengths

SPANS = 12  # into which the positions of the longest response are cut
USED_POOL_SHARE = 0.9  # of the KV pool, while requests wait. The rest lets the running ones grow


@dataclass(frozen=True)
class Engines:
    """A job's engines, which are all alike."""

    count: int
    times: StepTimes
    kv_tokens: float = math.inf  # of one engine
    max_requests: float = math.inf


@dataclass(frozen=True)
class RolloutTime:
    seconds: float
    bound: str  # what takes most of them


@dataclass(frozen=True)
class _Span:
    """Some decode steps of a batch whose responses all started together."""

    steps: float
    running_share: float  # of the batch
    context: float  # of a running request


def _spans(lengths: Lengths, longest: float) -> list[_Span]:
    positions = [longest * index / SPANS for index in range(SPANS + 1)]
    moments = [lengths.moments_up_to(position) for position in positions]
    spans = []
    for (mean_before, square_before), (mean, square) in pairwise(moments):
        tokens = mean - mean_before  # that the average response generates in this span
        mean_position = (square - square_before) / (2 * tokens)
        steps = longest / SPANS
        spans.append(_Span(steps, tokens / steps, lengths.prompt + mean_position))
    return spans


def _running_on_busiest(engines: Engines, batch: float, running_share: float) -> float:
    """Return how many of its batch still run on the engine that finishes last."""
    mean = batch * running_share
    deviation = math.sqrt(mean * max(0, 1 - running_share))
    # The largest of n normal values is about sqrt(2 ln n) deviations above their mean. An engine is
    # not the busiest at every moment, so it gets less than that.
    excess = deviation * math.sqrt(math.log(engines.count))
    return max(1, min(batch, mean + excess))


def _steady_batch(engines: Engines, lengths: Lengths, requests: float) -> float:
    """Return how many of an engine's `requests` run at once, if each that ends is replaced."""
    fit_in_pool = USED_POOL_SHARE * engines.kv_tokens / lengths.mean_context
    return max(1, min(requests, engines.max_requests, fit_in_pool))


def _steady_step(engines: Engines, lengths: Lengths, batch: float) -> float:
    return engines.times.step(batch, batch * lengths.mean_context, lengths.mean_context)


def _prefill_seconds(engines: Engines, tokens: float) -> float:
    return engines.times.prefill_pass + tokens * engines.times.per_prefilled_token


def _bulk_bound(engines: Engines, lengths: Lengths, requests: float) -> float:
    """Return the seconds in which an engine reads the KV cache of so many whole responses."""
    cached_tokens = requests * lengths.mean * lengths.mean_context
    return cached_tokens * engines.times.per_cached_token / engines.times.tokens_per_step


def whole_rollout(
    engines: Engines, lengths: Lengths, samples: int, prefilled_prompts: int
) -> RolloutTime:
    """Return the time until the last of `samples` responses has ended."""
    requests = math.ceil(samples / engines.count)
    spans = _spans(lengths, lengths.longest_of(samples))

    # The last batch is the largest that can start together and run to its end.
    peak_tokens_per_request = max(span.running_share * span.context for span in spans)
    fit_in_pool = engines.kv_tokens / peak_tokens_per_request
    last_batch = max(1, min(requests, engines.max_requests, fit_in_pool))
    last_batch_seconds = 0.0
    for span in spans:
        running = _running_on_busiest(engines, last_batch, span.running_share)
        step = engines.times.step(running, running * span.context, span.context)
        last_batch_seconds += span.steps * step

    # The other requests pass through a full engine before it.
    batch = _steady_batch(engines, lengths, last_batch)
    queue_steps = (requests - last_batch) * lengths.mean / batch
    queue_seconds = queue_steps * _steady_step(engines, lengths, batch)

    prompts = math.ceil(prefilled_prompts / engines.count)
    prefill_seconds = _prefill_seconds(engines, prompts * lengths.prompt)

    alone = sum(span.steps * engines.times.step(1, span.context, span.context) for span in spans)
    causes = {
        "the longest response": alone,
        "reading the KV cache": _bulk_bound(engines, lengths, requests),
        "requests that wait for room in an engine": queue_seconds,
        "the prompts' prefill": prefill_seconds,
    }
    seconds = prefill_seconds + queue_seconds + last_batch_seconds
    return RolloutTime(seconds, bound=max(causes, key=causes.__getitem__))


def _streamed_rollout(job: Job, engines: Engines, prefilled_prompts: int) -> RolloutTime:
    """Return the time in which engines that never drain finish one rollout's responses."""
    settings, lengths = job.settings, job.lengths
    requests = settings.rollout_samples / engines.count

    # A group keeps its place until its longest response ends.
    running_share = lengths.mean / lengths.longest_of(settings.rollout.n_samples_per_prompt)
    batch = _steady_batch(
        engines, lengths, running_share * settings.started_samples / engines.count
    )
    # No response may take more rollouts than the staleness allows.
    longest = lengths.longest_of(settings.rollout_samples)
    steps = max(requests * lengths.mean / batch, longest / (settings.loop.staleness + 1))
    batch = max(1, requests * lengths.mean / steps)
    decode_seconds = steps * _steady_step(engines, lengths, batch)

    prefilled = prefilled_prompts * lengths.prompt / engines.count
    if not settings.loop.freezes_requests:  # a weight update drops the running requests' KV cache
        prefilled += batch * lengths.mean_context / settings.loop.update_weights_interval
    prefill_seconds = _prefill_seconds(engines, prefilled)

    reading = _bulk_bound(engines, lengths, requests)
    causes = {
        "reading the KV cache": reading,
        "decode steps with few requests": decode_seconds - reading,
        "the prompts' prefill": prefill_seconds,
    }
    return RolloutTime(prefill_seconds + decode_seconds, bound=max(causes, key=causes.__getitem__))


def _prefills_per_group(job: Job, server: ServerFlags) -> float:
    """Return how many of a group's requests compute its prompt.

    SGLang caches a prompt only after its prefill pass, so all copies in that pass are computed. On
    average a group starts in the middle of a pass.
    """
    group_size = job.settings.rollout.n_samples_per_prompt
    if "disable_radix_cache" in server:
        return group_size
    prompts_in_half_a_pass = server.prefill_chunk / 2 / max(1, job.lengths.prompt)
    return min(group_size, max(1, prompts_in_half_a_pass))


def rollout_time(job: Job, hardware: Hardware) -> RolloutTime:
    """Return the time that the job's engines take for one rollout."""
    settings, memory = job.settings, job.memory
    server = ServerFlags.of_job(settings)
    token_bytes = kv_bytes_per_token(job, server)
    has_pool = token_bytes and "kv_pool" in memory.engine
    engines = Engines(
        count=len(job.placement.engines),
        times=step_times(job, hardware),
        kv_tokens=memory.engine["kv_pool"] / token_bytes if has_pool else math.inf,
        max_requests=memory.max_running_requests or math.inf,
    )

    samples = settings.rollout_samples if settings.loop.streams else settings.started_samples
    groups = samples // settings.rollout.n_samples_per_prompt
    prefilled_prompts = round(groups * _prefills_per_group(job, server))
    if settings.loop.streams:
        return _streamed_rollout(job, engines, prefilled_prompts)
    return whole_rollout(engines, job.lengths, samples, prefilled_prompts)
