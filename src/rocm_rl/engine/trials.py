"""Test each kernel of --fast-engine against SGLang's own, for its results and its speed.

A trial runs once, on the engine's GPU and at the job's sizes.
"""

import os
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from rocm_rl.engine.kernels import decode, sampling
from rocm_rl.engine.server import NOTE_PREFIX
from rocm_rl.rocm.sglang_versions import TOKENS_VARIABLE

REPEATS = 10
MIN_GAIN = 0.02  # our kernel must save this share of the time, or SGLang's own stays
# Below this size, as in a miniature, either sampler takes only the time of its launches.
MIN_TIMED_VOCAB = 16_384
MAX_SLOTS = 1 << 24  # of all sequences in the attention's trial. No KV pool holds more tokens
POOL_BYTES = 256 << 20  # for the keys, and again for the values. It exceeds a GPU's caches
# The largest relative errors. In bf16, two correct models differ by a few percent at their ends.
MAX_KERNEL_ERROR = 0.02
MAX_MODEL_ERROR = 0.1
NO_FASTER = "it is no faster"

# It takes logits, and returns the sampled tokens and their log-probs.
SampleFunction = Callable[[Tensor], tuple[Tensor, Tensor]]


def sampler_passes(logits: Tensor, temperatures: Tensor, sglang_sample: SampleFunction) -> bool:
    """Say whether our sampler should replace SGLang's."""
    return _run_trial(
        "sampler", lambda: _try_sampler(logits, temperatures, sglang_sample), logits.device
    )


def decode_attention_passes(
    q: Tensor,
    keys: Tensor,
    scale: float,
    sglang_kernels: list[Callable[..., None]],
    in_graphs: bool,
) -> bool:
    """Say whether our kernel should replace SGLang's kernel, for tensors of these shapes.

    `sglang_kernels` are that kernel in several settings. They take the same tensors as ours.
    """
    trial = partial(_try_decode_attention, q, keys, scale, sglang_kernels, in_graphs)
    return _run_trial("decode attention", trial, q.device)


def fused_layers_pass(
    our_step: Callable[[], Tensor],
    sglang_step: Callable[[], Tensor],
    results_of: Callable[[Callable[[], Tensor]], list[Tensor]],
    device: torch.device,
) -> bool:
    """Say whether our decode step should replace SGLang's. `results_of` runs one to compare it."""

    def trial() -> str | None:
        our_results = results_of(our_step)
        pairs = zip(our_results, results_of(sglang_step), strict=True)
        errors = [_relative_error(*pair) for pair in pairs]
        results_agree = all(error < MAX_MODEL_ERROR for error in errors)
        sglang_seconds = measure_seconds(sglang_step, in_graph=True)
        our_seconds = measure_seconds(our_step, in_graph=True)
        batch_size = len(our_results[0])
        _log_figures("fused decode step", batch_size, errors, our_seconds, sglang_seconds)
        return _failure(results_agree, our_seconds, sglang_seconds)

    return _run_trial("fused decode step", trial, device)


def _run_trial(kernel_name: str, trial: Callable[[], str | None], device: torch.device) -> bool:
    """Run a trial, which returns why its kernel fails or else None. The random state is kept."""
    devices = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(devices):
        try:
            failure = trial()
        except Exception as error:  # a compiler may raise anything
            message = " ".join(str(error).split())
            failure = f"it raised {type(error).__name__}: {message[:200]}"
    if not failure:
        return True

    # A kernel that is only slower is not a fault, so that goes to the log and not to the screen.
    prefix = "" if failure.startswith(NO_FASTER) else NOTE_PREFIX
    print(f"{prefix}The {kernel_name} of --fast-engine stays off: {failure}.", flush=True)
    return False


def measure_seconds(work: Callable[[], Any], in_graph: bool = False) -> float:
    """Return the shortest time of `REPEATS` calls, since the trainer may be using the GPU too.

    In a graph, as in the engine's decode steps, the host's time to launch kernels does not count.
    """
    work()
    if in_graph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            work()
        work = graph.replay

    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPEATS + 1)]
    for event in events:
        work()
        event.record()
    torch.cuda.synchronize()
    return float(min(start.elapsed_time(end) for start, end in pairwise(events))) / 1000


def _relative_error(result: Tensor, expected: Tensor) -> float:
    error = (result.float() - expected.float()).norm()
    return float(error / expected.float().norm())


def _log_figures(
    kernel_name: str,
    batch_size: int,
    errors: list[float],
    our_seconds: float,
    sglang_seconds: float,
) -> None:
    shown_errors = ", ".join(f"{error:.2g}" for error in errors)
    print(
        f"Trial of the {kernel_name} on a batch of {batch_size}: {1000 * our_seconds:.3f} ms "
        f"against SGLang's {1000 * sglang_seconds:.3f}. Relative error: {shown_errors}.",
        flush=True,
    )


def _failure(results_agree: bool, our_seconds: float, sglang_seconds: float) -> str | None:
    if not results_agree:
        return "its results differ from SGLang's"
    if our_seconds > (1 - MIN_GAIN) * sglang_seconds:
        return f"{NO_FASTER}, at {our_seconds / sglang_seconds:.2f} times the time of SGLang's"
    return None


def _try_sampler(logits: Tensor, temperatures: Tensor, sglang_sample: SampleFunction) -> str | None:
    """Compare the rows' log-sum-exps, since the two samplers draw different tokens."""

    def implied_logsumexp(tokens: Tensor, log_probs: Tensor) -> Tensor:
        token_logits = logits.float().gather(1, tokens.long()[:, None])[:, 0]
        return token_logits / temperatures.flatten() - log_probs

    # SGLang's sampler overwrites the logits. It runs first, so that a rank on which our kernel
    # raises has already made its collectives.
    sglang_tokens, sglang_log_probs = sglang_sample(logits.clone())
    expected = implied_logsumexp(sglang_tokens, sglang_log_probs)
    sglang_seconds = measure_seconds(lambda: sglang_sample(logits.clone()))

    noise = sampling.noise_for(logits)
    tokens, log_probs = sampling.sample(logits, temperatures, noise)
    plain_tokens, _ = sampling.plain_sample(logits, temperatures, noise)
    results_agree = tokens.equal(plain_tokens) and torch.allclose(
        implied_logsumexp(tokens, log_probs), expected, rtol=0, atol=1e-3
    )

    our_seconds = 0.0
    if logits.shape[1] >= MIN_TIMED_VOCAB:
        our_seconds = measure_seconds(lambda: sampling.draw(logits.clone(), temperatures))
    return _failure(results_agree, our_seconds, sglang_seconds)


def _trial_seq_len(batch_size: int) -> int:
    """Return a sequence's length in the attention's trial: half of the job's longest sample."""
    longest_sample = int(os.environ.get(TOKENS_VARIABLE, 1024))
    seq_len = min(longest_sample // 2, MAX_SLOTS // batch_size)
    return max(8, seq_len)


def _try_decode_attention(
    q: Tensor,
    keys: Tensor,
    scale: float,
    sglang_kernels: list[Callable[..., None]],
    in_graphs: bool,
) -> str | None:
    """Compare the kernels on random values. `q` gives only its shape."""
    batch_size = len(q)
    seq_len = _trial_seq_len(batch_size)
    total_tokens = batch_size * seq_len
    pool_size = min(total_tokens, POOL_BYTES // keys[0].nbytes)
    pool_shape = (pool_size, *keys.shape[1:])

    q = torch.randn_like(q)
    key_pool = q.new_empty(pool_shape).normal_().to(keys.dtype)
    value_pool = q.new_empty(pool_shape).normal_().to(keys.dtype)
    cu_seqlens = seq_len * torch.arange(batch_size + 1, dtype=torch.int32, device=q.device)
    cu_seqlens[1:-1:2] += seq_len // 8  # so that some sequences are split
    slots = torch.arange(total_tokens, device=q.device) % pool_size
    output = torch.empty_like(q)
    expected = torch.empty_like(q)

    # For AMD GPUs, Triton builds another kernel if a tensor exceeds 2 GB, as the real pool may.
    decode.attend(q, keys, keys, output, cu_seqlens, slots % len(keys), scale)

    our_run = partial(decode.attend, q, key_pool, value_pool, output, cu_seqlens, slots, scale)
    sglang_runs = [
        partial(kernel, q, key_pool, value_pool, expected, cu_seqlens, slots)
        for kernel in sglang_kernels
    ]
    if keys.dtype in decode.FP8_DTYPES:
        # SGLang rounds the queries and the probabilities to FP8 too, and is no reference.
        decode.plain_attend(q, key_pool, value_pool, expected, cu_seqlens, slots, scale)
    else:
        sglang_runs[-1]()
    our_run()
    error = _relative_error(output, expected)

    sglang_seconds = min(measure_seconds(run, in_graphs) for run in sglang_runs)
    our_seconds = measure_seconds(our_run, in_graphs)
    _log_figures("decode attention", batch_size, [error], our_seconds, sglang_seconds)
    return _failure(error < MAX_KERNEL_ERROR, our_seconds, sglang_seconds)
