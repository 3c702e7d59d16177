"""The places where --fast-engine enters SGLang 0.5.17 or 1.0.1: its sampler, decode attention, replies and updates.

SGLang's sampler goes over the logits a dozen times, and its Triton attention always takes two launches. Only the plain
cases are replaced: not greedy, truncated or seeded sampling, nor attention with sinks, caps or scaled caches.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# The options of SGLang's decode attention that change its result, each with the value that turns it off.
OFF = {"logit_cap": 0, "xai_temperature_len": -1, "has_mla": False}
ABSENT = ("sinks", "score_mod", "lse_out", "gate_sink")


def _samples_plainly(info: Any) -> bool:
    if facts := getattr(info, "facts", None):  # 1.0.1
        no_extras = info.sampling_seeds is None and info.sampling_mask_batch_indices is None
        return no_extras and not (facts.all_greedy or facts.truncates)
    special = info.is_all_greedy, info.need_top_p_sampling, info.need_top_k_sampling, info.need_min_p_sampling
    extras = info.has_custom_logit_processor, *(info.return_sampling_masks or ())
    return not any(special) and not any(extras) and info.sampling_seed is None


def replace_sampler(sample: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> None:
    """`sample` takes logits and temperatures, and returns tokens and their log-probs."""
    from sglang.srt.layers import sampler

    def forward(self: Any, output: Any, info: Any, scored: bool, tops: Any, named: Any, *rest: Any, **more: Any) -> Any:
        more_log_probs = scored and (any(tops) or any(named) or sampler.SGLANG_RETURN_ORIGINAL_LOGPROB)
        if more or more_log_probs or not len(output.next_token_logits) or not _samples_plainly(info):
            return original(self, output, info, scored, tops, named, *rest, **more)
        tokens, log_probs = sample(output.next_token_logits, info.temperatures)
        torch._assert_async(log_probs.sum() < torch.inf, "The logits hold NaN or infinity.")  # as torch's sampler would
        if scored:
            output.next_token_logprobs = log_probs
        self._sync_token_ids_across_tp(tokens, info)
        return tokens

    original, sampler.Sampler.forward = sampler.Sampler.forward, forward


def replace_decode_attention(attend: Callable[..., None], suits: Callable[[Tensor, Tensor, Tensor], bool]) -> None:
    """`attend` takes queries, both pools, the output, the sequences' edges, their slots, and the scale."""
    from sglang.kernels.ops.attention import decode_attention

    def forward(*args: Any, **options: Any) -> None:
        plain = all(options.get(name, off) == off for name, off in OFF.items())
        plain &= all(options.get(name) is None for name in ABSENT)
        if plain and args[11:] == (1.0, 1.0) and suits(*args[:3]):  # those two are the caches' scales
            attend(*args[:6], args[10])
        else:
            original(*args, **options)

    original, decode_attention.decode_attention_fwd = decode_attention.decode_attention_fwd, forward


def reply_in_columns() -> None:
    """In the HTTP process. A plain reply's log-probs and tokens go as two lists, not as a list for each token."""
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

    def add(self: Any, meta: dict[str, Any], state: Any, tops: int, named: Any, *rest: Any, **more: Any) -> None:
        if tops or named or state.obj.logprob_start_len not in (None, -1):
            original(self, meta, state, tops, named, *rest, **more)
        else:
            meta["log_probs_and_tokens"] = state.output_token_logprobs_val, state.output_token_logprobs_idx

    original, TokenizerManager.add_logprob_to_meta_info = TokenizerManager.add_logprob_to_meta_info, add


def keep_bucket_views() -> None:
    """The trainer offers every bucket of every push in one buffer. SGLang would map it and cut it up anew each time."""
    from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
    from sglang.srt.weight_sync.tensor_bucket import FlattenedTensorBucket

    def load(self: Any, flattened_tensor_bucket_dict: dict[str, Any]) -> tuple[bool, str]:
        buffer, metadata = flattened_tensor_bucket_dict["flattened_tensor"], flattened_tensor_bucket_dict["metadata"]
        if buffer.data_ptr() not in kept:  # kept views hold their buffer, so no other can take its address
            kept.clear()
        layouts = kept.setdefault(buffer.data_ptr(), {})
        if (names := tuple(entry.name for entry in metadata)) not in layouts:
            layouts[names] = FlattenedTensorBucket(flattened_tensor=buffer, metadata=metadata).reconstruct_tensors()
        self.get_model().load_weights(list(layouts[names]))
        if buffer.is_cuda:
            torch.cuda.synchronize()  # the reply frees the trainer to refill the buffer
        return True, "Success"

    kept: dict[int, dict[tuple[str, ...], list[tuple[str, Tensor]]]] = {}
    WeightUpdater._update_weights_from_flattened_bucket = load
