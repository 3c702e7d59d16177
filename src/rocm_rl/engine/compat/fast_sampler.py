"""Put the sampler of --fast-engine into SGLang 0.5.17 or 1.0.1.

SGLang's sampler reads the logits a dozen times. Ours replaces it only for plain sampling, and not
for greedy, truncated or seeded sampling.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rocm_rl.engine.compat.graphs import is_capturing_graph


def _is_plain_sampling(info: Any) -> bool:
    facts = getattr(info, "facts", None)
    if facts:  # 1.0.1
        return not (
            facts.all_greedy
            or facts.truncates
            or info.sampling_seeds is not None
            or info.sampling_mask_batch_indices is not None
        )
    return not (
        info.is_all_greedy
        or info.need_top_p_sampling
        or info.need_top_k_sampling
        or info.need_min_p_sampling
        or info.has_custom_logit_processor
        or any(info.return_sampling_masks or ())
        or info.sampling_seed is not None
    )


def _is_true_on_all_ranks(value: bool, group: Any, device: torch.device) -> bool:
    if dist.get_world_size(group) == 1:
        return value
    minimum = torch.tensor(int(value), device=device)
    dist.all_reduce(minimum, dist.ReduceOp.MIN, group)
    return bool(minimum)


def install(
    sample: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]], trial: Callable[..., bool]
) -> None:
    """Replace SGLang's sampler with `sample`, if that passes the trial.

    `sample` takes logits and temperatures, and returns tokens and their log-probs. `trial` takes
    the same, and SGLang's sampler as a function of the logits. It runs once.
    """
    from sglang.srt.layers import sampler

    original_forward = sampler.Sampler.forward
    trial_result: bool | None = None

    def passes_trial(self: Any, output: Any, info: Any, args: tuple[Any, ...]) -> bool:
        nonlocal trial_result
        logits = output.next_token_logits

        def sglang_sample(trial_logits: Tensor) -> tuple[Tensor, Tensor]:
            trial_output = copy.copy(output)
            trial_output.next_token_logits = trial_logits
            no_top_log_probs = [0] * len(logits)
            no_token_ids = [None] * len(logits)
            tokens = original_forward(
                self, trial_output, info, True, no_top_log_probs, no_token_ids, *args
            )
            return tokens, trial_output.next_token_logprobs

        if trial_result is None and not is_capturing_graph(logits):
            passed = trial(logits, info.temperatures, sglang_sample)
            # Ranks with different samplers would draw different tokens.
            trial_result = _is_true_on_all_ranks(passed, self.tp_sync_group, logits.device)
        return bool(trial_result)

    def forward(
        self: Any,
        output: Any,
        info: Any,
        return_logprob: bool,
        top_logprobs_nums: Any,
        token_ids_logprobs: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        needs_other_log_probs = return_logprob and (
            any(top_logprobs_nums)
            or any(token_ids_logprobs)
            or sampler.SGLANG_RETURN_ORIGINAL_LOGPROB
        )
        is_plain = (
            not kwargs
            and not needs_other_log_probs
            and len(output.next_token_logits) > 0
            and _is_plain_sampling(info)
        )
        if not (is_plain and passes_trial(self, output, info, args)):
            log_prob_options = (return_logprob, top_logprobs_nums, token_ids_logprobs)
            return original_forward(self, output, info, *log_prob_options, *args, **kwargs)

        tokens, log_probs = sample(output.next_token_logits, info.temperatures)
        # torch's sampler, which SGLang uses, fails on such logits too.
        torch._assert_async(log_probs.sum() < torch.inf, "The logits hold NaN or infinity.")
        if return_logprob:
            output.next_token_logprobs = log_probs
        self._sync_token_ids_across_tp(tokens, info)
        return tokens

    sampler.Sampler.forward = forward
