"""Put the decode step of `dense_step.py` into the graphs of SGLang 0.5.17 or 1.0.1.

Outside a graph SGLang keeps its own step, since a Triton kernel takes the host longer to launch.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rocm_rl.cluster.compat import import_hooks
from rocm_rl.engine.compat import dense_step, fp8_linears, graphs
from rocm_rl.engine.kernels import fp8_projections, projections

# The modules of these models, and their classes.
MODELS = {"llama": "LlamaModel", "qwen2": "Qwen2Model", "qwen3": "Qwen3Model"}


def _results_of(model: Any, num_tokens: int, step: Callable[[], Tensor]) -> list[Tensor]:
    """Run a trial's step. Return its output, and the first layer's queries, keys and values.

    The step writes to the slots from 1 on. They and slot 0, to which a warm-up's tokens attend, get
    the same values before each step, and their own again afterwards.
    """
    slots = [
        pool[: num_tokens + 1]
        for layer_id in range(len(model.layers))
        for pool in dense_step.kv_pool().get_kv_buffer(layer_id)
    ]
    filling = torch.arange(slots[0].numel(), device=slots[0].device).cos().view(slots[0].shape)
    # The slots are copied as bytes, since not every operator of torch takes FP8.
    filling = filling.to(slots[0].dtype).view(torch.uint8)
    slot_bytes = [values.view(torch.uint8) for values in slots]
    saved = [values.clone() for values in slot_bytes]
    queries = []
    first_attention = model.layers[0].self_attn.attn
    hook = first_attention.register_forward_pre_hook(lambda _, args: queries.append(args[0]))
    try:
        torch._foreach_copy_(slot_bytes, [filling] * len(slots))
        with fp8_linears.activations_unrounded(model):
            output = step()
        return [output, queries[0].flatten(1), slots[0].clone(), slots[1].clone()]
    finally:
        hook.remove()
        torch._foreach_copy_(slot_bytes, saved)


def _passes_trial(
    trial: Callable[..., bool],
    our_step: Callable[..., Tensor],
    sglang_step: Callable[..., Tensor],
    model: Any,
    batch: Any,
) -> bool:
    """Run the trial on rows that differ in token, position and slot, as a warm-up's do not."""
    num_tokens = len(batch.out_cache_loc)
    counting = torch.arange(1, num_tokens + 1, device=batch.out_cache_loc.device)
    input_ids = counting % model.config.vocab_size
    positions = 7 * counting % model.config.max_position_embeddings
    trial_batch = copy.copy(batch)
    trial_batch.out_cache_loc = counting.to(batch.out_cache_loc.dtype)
    return trial(
        partial(our_step, model, input_ids, positions, trial_batch),
        partial(sglang_step, model, input_ids, positions, trial_batch),
        partial(_results_of, model, num_tokens),
        counting.device,
    )


def _step_for(model: Any, num_tokens: int) -> tuple[Callable[..., Tensor], int | None]:
    """Return our step for this batch, and the tile of its kernels. Each pair has its own trial."""
    if dense_step.has_fp8_weights(model):
        if num_tokens <= fp8_projections.MAX_TOKENS:
            return dense_step.step_in_fp8, fp8_projections.padded_tokens(num_tokens)
    elif num_tokens <= projections.MAX_TOKENS:
        return dense_step.step_on_few_tokens, projections.padded_tokens(num_tokens)
    return dense_step.step_on_many_tokens, None


def _patch_model(class_name: str, trial: Callable[..., bool], module: Any) -> None:
    model_class = getattr(module, class_name)
    if "forward" not in vars(model_class):  # it inherits one that is patched
        return
    original_forward = model_class.forward
    trial_results: dict[tuple[int, int | None], bool] = {}

    def forward(
        model: Any,
        input_ids: Tensor,
        positions: Tensor,
        forward_batch: Any,
        *more: Any,
        **options: Any,
    ) -> Any:
        is_plain_step = (
            not torch.compiler.is_compiling()
            and forward_batch.forward_mode.is_decode()
            and all(value is None for value in [*more, *options.values()])
            and graphs.is_preparing_graphs()
        )
        if is_plain_step:
            our_step, tile = _step_for(model, len(input_ids))
            key = (id(model), tile)
            if key not in trial_results and not graphs.is_capturing_graph(input_ids):
                trial_results[key] = dense_step.is_supported(model) and _passes_trial(
                    trial, our_step, original_forward, model, forward_batch
                )
            if trial_results.get(key):
                return our_step(model, input_ids, positions, forward_batch)
        return original_forward(model, input_ids, positions, forward_batch, *more, **options)

    model_class.forward = forward


def install(trial: Callable[..., bool]) -> None:
    """Replace SGLang's decode step with ours, for the batch sizes at which that passes the trial.

    `trial` takes our step, SGLang's, a function that returns a step's results, and the device.
    """
    for module_name, class_name in MODELS.items():
        patch = partial(_patch_model, class_name, trial)
        import_hooks.after_import(f"sglang.srt.models.{module_name}", patch)
