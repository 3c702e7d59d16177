"""Find out what a model allows, by comparing each of our fast paths with the model's own.

    trial        compared with                  fallback
    attention    the model's own attention      that attention, on padded rows
    packing      separate sequences             padded rows
    head         the model's logits             the model's own head, on a few rows at a time
    compilation  the same layers, uncompiled    those

Every rank runs the same tokens, and takes rank 0's results.
"""

import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from rocm_rl.config.errors import RunError
from rocm_rl.plan.trainer_memory import longest_sample
from rocm_rl.trainer.fsdp import attention
from rocm_rl.trainer.fsdp.head import ChunkedHead, OwnHead
from rocm_rl.trainer.fsdp.model import ShardedModel
from rocm_rl.trainer.microbatch import MicroBatch
from rocm_rl.trainer.record import TrainingRecord

LENGTHS = (37, 50, 23)
# The allowed distance from the model's own results, as a share of their size.
HIDDEN_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.15}
HEAD_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.01}
LOGIT_SIZE = 20.0  # the head is tried on logits this large, since soft-capping leaves small ones
COMPILED_TOKENS = 8192  # torch chooses its kernels for the first size that it sees
WINDOW_KEYS = ("sliding_window", "attention_chunk_size")

Head = ChunkedHead | OwnHead


def _records(model: ShardedModel, lengths: tuple[int, ...]) -> list[TrainingRecord]:
    """Return records of ordinary tokens. Special ones are usually the first or the last ids."""
    rng = np.random.default_rng(0)
    vocab = model.shape.vocab
    records = []
    for length in lengths:
        tokens = rng.integers(vocab // 8, vocab // 2, length + 1, dtype=np.int32)
        records.append(TrainingRecord(tokens, np.ones(length, np.int8), {}, routed_experts=None))
    if model.images and lengths == LENGTHS:
        records[1:] = map(model.images.with_trial_image, records[1:])
    return records


def _hidden_states(model: ShardedModel, batches: list[list[TrainingRecord]]) -> Tensor:
    """Return the records' final hidden states. With gradients, their backward passes run too."""

    def keep_hidden(batch: MicroBatch, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return hidden.float().mean(), hidden.detach().flatten(0, 1)

    return torch.cat(model.run(batches, keep_hidden))


def _separate_hidden_states(model: ShardedModel) -> Tensor:
    """Return the hidden states of the trials' records, each from a pass of its own."""
    with torch.no_grad():
        return _hidden_states(model, [[record] for record in _records(model, LENGTHS)])


def _mismatch(hidden: Tensor, expected: Tensor) -> str | None:
    """Compare the median token, because rounding alone sends a few tokens to other experts."""
    errors = (hidden - expected).float().norm(dim=1) / expected.float().norm(dim=1)
    error = float(errors.median())
    if error <= HIDDEN_TOLERANCES[hidden.dtype]:
        return None
    return f"the hidden states change by {error:.2%}"


def _failure(model: ShardedModel, trial: Callable[[], str | None]) -> str | None:
    """Return why a trial has failed, or None if it has passed."""
    try:
        reason = trial()
    except torch.OutOfMemoryError:  # it says nothing about the model
        raise
    except Exception as error:  # the model's code may raise anything
        cause = getattr(error, "inner_exception", error)  # torch.compile wraps its compiler's
        first_line = str(cause).partition("\n")[0]
        reason = f"{type(cause).__name__}: {first_line}"
        traceback.print_tb(cause.__traceback__)  # for the rank's log
        model.recover()
    model.zero_grad()
    message = [reason]
    dist.broadcast_object_list(message, src=0, device=torch.device("cpu"))
    return message[0]


def _try_attention(model: ShardedModel, expected: Tensor) -> str | None:
    model.use_attention(attention.NAME)
    hidden = _separate_hidden_states(model)
    windows_seen = model.sequences.windows_seen
    if not windows_seen:
        return "the model does not call transformers' attention interface"
    # A window is usually longer than these sequences, so it would not show in the results.
    for key in WINDOW_KEYS:
        window = getattr(model.config.get_text_config(), key, None)
        matters = window and window < longest_sample(model.settings, model.shape)
        if matters and window not in windows_seen:
            return f"the model applies its {key} through a mask"
    return _mismatch(hidden, expected)


@torch.enable_grad()
def _try_packing(model: ShardedModel, expected: Tensor) -> str | None:
    """Check that nothing depends on an earlier sequence. A gradient shows that in any precision."""
    embeddings = []

    def keep_embedding(module: Any, inputs: Any, output: Tensor) -> Tensor:
        output.requires_grad_().retain_grad()
        embeddings.append(output)
        return output.clone()  # the model may change it in place

    def later_sequences(batch: MicroBatch, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return hidden[LENGTHS[0] :, :, 0].sum(), hidden.detach().flatten(0, 1)

    model.packs = True
    with model.hook_embedding(keep_embedding):
        [hidden] = model.run([_records(model, LENGTHS)], later_sequences)
    gradient = embeddings[0].grad
    if gradient is None or gradient[0, : LENGTHS[0]].any():
        return "a layer carries its state from one sequence into the next"
    return _mismatch(hidden, expected)


def _correct_head(model: ShardedModel, input_ids: Tensor, rows: Tensor) -> Head | None:
    """Return the faster head that turns these hidden states into the model's logits, if any."""
    chunked_head = ChunkedHead(model.hf, model.chunk_logits)
    own_head = OwnHead(model.hf, model.chunk_logits, model.output_class)
    targets = input_ids[0]

    def is_correct(head: Head, rows: Tensor, logits: Tensor) -> bool:
        expected = logits.float().log_softmax(-1).gather(1, targets[:, None])[:, 0]
        log_probs, _ = head.log_probs(rows, targets, 1.0)
        return bool((log_probs - expected).norm() <= HEAD_TOLERANCES[model.dtype] * expected.norm())

    logits = model.hf(input_ids=input_ids, use_cache=False).logits[0]
    # A bias that is still zero does not show in the results, but it needs its gradient.
    if getattr(model.hf.get_output_embeddings(), "bias", None) is not None:
        return own_head if is_correct(own_head, rows, logits) else None
    if not is_correct(own_head, rows, logits):
        return chunked_head if is_correct(chunked_head, rows, logits) else None
    large_rows = rows * (LOGIT_SIZE / logits.float().std()).item()
    is_linear = is_correct(chunked_head, large_rows, own_head.logits(large_rows))
    return chunked_head if is_linear else own_head


@torch.no_grad()
def _choose_head(model: ShardedModel) -> Head:
    """Try the heads inside a forward pass, because only there are their weights gathered."""

    def try_heads(batch: MicroBatch, hidden: Tensor) -> tuple[Tensor, Head | None]:
        return hidden.new_zeros(()), _correct_head(model, batch.input_ids, hidden[:, 0])

    [head] = model.run([_records(model, LENGTHS[:1])], try_heads)
    if head is None:
        raise RunError(
            f"FSDP cannot train {type(model.hf).__name__}: "
            "its logits do not follow from its trunk's hidden states."
        )
    return head


def _try_compilation(model: ShardedModel) -> str | None:
    settings = model.settings
    longest = min(longest_sample(settings, model.shape), model.shape.max_positions - 1)
    tokens = min(COMPILED_TOKENS, settings.batching.max_tokens_per_gpu or longest)
    # If the tokens were as many as the hidden size, torch would take them for the same number.
    length = max(2, min(tokens // 2 - 1, longest))
    batches = [_records(model, (length,) * max(1, tokens // length))]
    with torch.no_grad():
        expected = _hidden_states(model, batches)
    model.wrap_layers(compiled=True)
    with torch.set_grad_enabled(any(weight.requires_grad for weight in model.parameters())):
        return _mismatch(_hidden_states(model, batches), expected)


def _choose_attention_and_packing(model: ShardedModel) -> list[str]:
    named = model.settings.fsdp.attn_implementation
    if named in ("sdpa", "eager"):  # on a packed row they would need a mask of its length squared
        model.use_attention(named)
        return []
    # transformers' SDPA leaves out soft-capping, so only its eager attention is the reference.
    own_attention = model.hf.get_decoder().config._attn_implementation
    model.use_attention("eager")
    expected = _separate_hidden_states(model)

    reason = _failure(model, partial(_try_attention, model, expected))
    if reason:
        model.use_attention(own_attention)
        return [f"runs its own {own_attention} attention on padded rows. With ours, {reason}"]
    if model.settings.batching.qkv_format == "thd":
        reason = _failure(model, partial(_try_packing, model, expected))
        model.packs = not reason
    return [f"runs on padded rows. When they are packed, {reason}"] if reason else []


def run_trials(model: ShardedModel, compiles: bool) -> list[str]:
    """Set the model up to run as fast as is correct. Return a note for each fallback."""
    model.head = _choose_head(model)
    fallbacks = _choose_attention_and_packing(model)
    if isinstance(model.head, OwnHead):
        fallbacks.append("runs its own head, which is more than a product with one matrix")
    # Python loops over experts, or over the chunks of a recurrence, would compile for every batch.
    if compiles and model.packs and not model.shape.experts:
        reason = _failure(model, partial(_try_compilation, model))
        if reason:
            model.wrap_layers(compiled=False)
            fallbacks.append(
                f"runs uncompiled, in more memory than was planned. With torch.compile, {reason}"
            )
    return [f"{type(model.hf).__name__} {fallback}." for fallback in fallbacks]
