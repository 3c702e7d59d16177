"""Check one candidate for the trainer's attention, then time a whole layer on it.

The whole layer is timed because the choice reaches beyond the kernel. Our attention layer fuses
the QKV split with the rotary embedding. With our kernel, a shared prompt also passes through every
matrix product only once.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor

from rocm_rl.cluster.candidate_processes import Measurement
from rocm_rl.models.blocks import ModelBlocks
from rocm_rl.plan.kernel_trials import SHARED_PROMPTS, Sizes, with_kernels
from rocm_rl.plan.model import Run
from rocm_rl.trainer.kernels.plain_attention import attention_error
from rocm_rl.trainer.microbatch import MicroBatch, TokenLayout
from rocm_rl.trainer.model.attention import FusedSelfAttention
from rocm_rl.trainer.model.attention_log import AttentionLog
from rocm_rl.trainer.model.config import DTYPES
from rocm_rl.trainer.model.gpt import LanguageModel
from rocm_rl.trainer.record import TrainingRecord
from rocm_rl.trainer.trials.one_layer import build_layer, is_repeatable, timed, wrong_result

SHORT_RESPONSE = 37  # tokens, which fill no kernel's block


def _micro_batch(
    run: Run, model: LanguageModel, sizes: Sizes, responses: list[int], device: torch.device
) -> MicroBatch:
    """Lay samples out as a step would. `responses` has each one's length."""
    rng = np.random.default_rng(0)
    records = []
    for number, length in enumerate(responses):
        if number % sizes.samples_per_prompt == 0:
            prompt = rng.integers(run.shape.vocab, size=sizes.prompt_tokens)
        tokens = np.concatenate([prompt, rng.integers(run.shape.vocab, size=length)])
        records.append(
            TrainingRecord(
                tokens=tokens, loss_mask=np.ones(length), columns={}, routed_experts=None
            )
        )

    attention = model.decoder.layers[0].self_attention
    is_packed = run.settings.batching.qkv_format == "thd"
    may_share = (
        is_packed and sizes.samples_per_prompt > 1 and isinstance(attention, FusedSelfAttention)
    )
    shares_prompts = may_share and attention.can_share_prompts()
    layout = TokenLayout(
        packed=is_packed, tp=1, cp=1, cp_rank=0, device=device, shares_prompts=shares_prompts
    )
    return MicroBatch(records, layout)


def _attend(model: LanguageModel, batch: MicroBatch, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Call the layer's attention kernel. Tensors are [tokens, heads, size], also when padded."""
    core = model.decoder.layers[0].self_attention.core_attention
    attend = partial(core, attn_mask_type=AttnMaskType.causal, packed_seq_params=batch.packing)
    if batch.packing:
        out = attend(q, k, v, None)
    else:
        padded = [
            x.unflatten(0, batch.input_ids.shape).transpose(0, 1).contiguous() for x in (q, k, v)
        ]
        out = attend(*padded, None).transpose(0, 1)
    return out.reshape(len(q), q.shape[1], v.shape[2])


def _random_heads(run: Run, tokens: int, device: torch.device) -> list[Tensor]:
    """Return queries, keys and values."""
    attention = ModelBlocks(run.shape).attention
    dtype = DTYPES[run.settings.model.dtype]
    random = partial(torch.randn, device=device, dtype=dtype, requires_grad=True)
    return [
        random(tokens, run.shape.heads, attention.key_dim),
        random(tokens, attention.kv_heads, attention.key_dim),
        random(tokens, attention.kv_heads, attention.value_dim),
    ]


def _output_and_gradients(attend: Callable[..., Tensor], inputs: list[Tensor]) -> list[Tensor]:
    out = attend(*inputs)
    return [out, *torch.autograd.grad(out, inputs, out.detach())]


def _check(run: Run, sizes: Sizes, device: torch.device) -> tuple[float, bool]:
    """Return the kernel's error on uneven lengths, and whether it is as repeatable as asked."""
    model, _ = build_layer(with_kernels(run, {"attention_dropout": 0.0}))
    longest = sizes.sample_tokens - sizes.prompt_tokens
    rng = np.random.default_rng(0)
    random_lengths = rng.integers(1, longest + 1, size=max(0, sizes.samples - 2)).tolist()
    responses = [longest, *random_lengths, min(longest, SHORT_RESPONSE)]
    batch = _micro_batch(run, model, sizes, responses, device)
    samples, padded_length = batch.input_ids.shape
    lengths = batch.packing.lengths if batch.packing else [padded_length] * samples
    prompts: list[int | None] = [None] * len(lengths)
    if batch.packing and batch.packing.prompts:
        prompts = batch.packing.prompts

    attend = partial(_attend, model, batch)
    inputs = _random_heads(run, sum(lengths), device)
    error = attention_error(attend, inputs, lengths, prompts)
    if not run.settings.layers.deterministic_mode:
        return error, True
    return error, is_repeatable(partial(_output_and_gradients, attend, inputs))


def measure(run: Run, sizes: Sizes, device: torch.device) -> Measurement:
    log = AttentionLog()
    error, repeatable = _check(run, sizes, device)
    wrong = wrong_result(error, repeatable)
    if wrong:
        return wrong

    model, wrapped = build_layer(run)
    response_length = sizes.sample_tokens - sizes.prompt_tokens
    batch = _micro_batch(run, model, sizes, [response_length] * sizes.samples, device)
    dtype = DTYPES[run.settings.model.dtype]
    hidden = torch.randn(*batch.input_ids.T.shape, run.shape.hidden, device=device, dtype=dtype)
    d_out = torch.randn_like(hidden)

    def forward_and_backward() -> None:
        embeddings = hidden.detach().requires_grad_()
        out, _ = wrapped(
            batch.input_ids,
            batch.positions,
            None,
            decoder_input=embeddings,
            packed_seq_params=batch.packing,
        )
        out.backward(d_out)

    measurement = timed(forward_and_backward, error, device)
    shares_prompts = batch.packing and batch.packing.prompts
    detail = SHARED_PROMPTS if shares_prompts else log.backend
    return measurement.model_copy(update={"detail": detail or ""})
