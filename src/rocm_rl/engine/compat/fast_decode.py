"""Put the decode attention of --fast-engine into SGLang 0.5.17 or 1.0.1.

SGLang's Triton attention splits a sequence into eight parts at most, so a rollout's last responses
leave most of the GPU idle. Ours replaces it only for plain attention, and not for attention with
sinks, logit caps or a scaled KV cache.

SGLang passes these arguments to its kernel by position:

    0 to 5    q, key pool, value pool, output, cu_seqlens, KV slots
    6, 7      scratch space for the logits and for their log-sum-exps
    8, 9      the number of splits of each sequence, and their maximum
    10        the softmax scale
    11, 12    the scales of the key and value caches
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rocm_rl.engine.compat import graphs
from rocm_rl.engine.kernels import decode

# These options of SGLang's kernel change its result. The first have a value that turns them off.
OFF_VALUES = {"logit_cap": 0, "xai_temperature_len": -1, "has_mla": False}
OFF_WHEN_NONE = ("sinks", "score_mod", "lse_out", "gate_sink")
# So few requests get a trial of their own. Our kernel gains most on them, and may only tie on more.
TAIL_BATCH_SIZE = 16


def _is_plain_attention(args: tuple[Any, ...], options: dict[str, Any]) -> bool:
    if not all(options.get(name, off) == off for name, off in OFF_VALUES.items()):
        return False
    if any(options.get(name) is not None for name in OFF_WHEN_NONE):
        return False
    q = args[0]
    output = args[3]
    cache_scales = args[11:]
    # Decode context parallelism asks for an fp32 output, and reads the log-sum-exps too.
    return cache_scales == (1.0, 1.0) and output.dtype == q.dtype


def install(trial: Callable[..., bool]) -> None:
    """Replace SGLang's kernel with ours, for the shapes at which it passes the trial.

    `trial` takes q, the key pool, the scale, SGLang's kernel at each number of splits that is worth
    timing, and whether the engine runs in graphs.
    """
    from sglang.kernels.ops.attention import decode_attention

    original_forward = decode_attention.decode_attention_fwd
    trial_results: dict[tuple[torch.Size, torch.Size, bool, bool], bool] = {}

    def passes_trial(args: tuple[Any, ...], options: dict[str, Any]) -> bool:
        q, key_pool = args[:2]
        scratch_logits, scratch_lse, num_splits, max_splits, scale = args[6:11]

        def sglang_attend(splits: Tensor, *tensors: Tensor) -> None:
            original_forward(*tensors, scratch_logits, scratch_lse, splits, *args[9:], **options)

        is_tail = len(q) <= TAIL_BATCH_SIZE
        shapes = (q.shape[1:], key_pool.shape[1:], decode.is_small_batch(q, key_pool), is_tail)
        if shapes not in trial_results and not graphs.is_capturing_graph(q):
            sglang_kernels = [
                partial(sglang_attend, torch.full_like(num_splits, splits))
                for splits in (1, max_splits)
            ]
            in_graphs = graphs.is_preparing_graphs()
            trial_results[shapes] = trial(q, key_pool, scale, sglang_kernels, in_graphs)
        return trial_results.get(shapes, False)

    def forward(*args: Any, **options: Any) -> None:
        can_replace = _is_plain_attention(args, options) and decode.is_supported(*args[:3])
        if can_replace and passes_trial(args, options):
            q, key_pool, value_pool, output, cu_seqlens, slots = args[:6]
            scale = args[10]
            decode.attend(q, key_pool, value_pool, output, cu_seqlens, slots, scale)
        else:
            original_forward(*args, **options)

    decode_attention.decode_attention_fwd = forward
