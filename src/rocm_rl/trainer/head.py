"""Log-probs and entropy straight from hidden states, a chunk of tokens at a time.

A batch's logits are never held: the backward pass computes each chunk's again.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rocm_rl.plan.trainer_memory import CHUNK_LOGITS
from rocm_rl.trainer.kernels import fused, logits


def plain_log_probs(hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """The same in three lines, for one rank and a small vocabulary. Tests hold the chunked version against it."""
    every = ((hidden @ weight.T).float() / temperature).log_softmax(-1)
    return every.gather(1, targets[:, None])[:, 0], -(every.exp() * every).sum(-1)


def token_log_probs(
    hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, group: dist.ProcessGroup | None = None
) -> tuple[Tensor, Tensor]:
    """`weight` is this rank's rows of the vocabulary. The gradient of `hidden` is its share, still to be summed."""
    return _Head.apply(hidden, weight, targets, temperature, group if group and group.size() > 1 else None)


def _chunks(tokens: int, weight: Tensor) -> list[slice]:
    size = max(1, CHUNK_LOGITS // len(weight))
    return [slice(start, start + size) for start in range(0, tokens, size)]


def _joined(sums: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """The row sums of the whole vocabulary, from those of each rank's share."""
    if not group:
        return sums
    own, total, weighted, picked = sums
    dist.all_reduce(top := own.clone(), dist.ReduceOp.MAX, group)
    shrink = (own - top).exp()
    dist.all_reduce(
        rest := torch.stack([shrink * total, shrink * (weighted + (own - top) * total), picked]), group=group
    )
    return torch.cat([top[None], rest])


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, group: Any) -> Any:
        columns = targets - (group.rank() if group else 0) * len(weight)
        row_sums = logits.row_sums if fused(hidden) else logits.plain_row_sums
        sums = hidden.new_empty(4, len(hidden), dtype=torch.float32)
        for rows in _chunks(len(hidden), weight):
            sums[:, rows] = row_sums(hidden[rows] @ weight.T, columns[rows], temperature)
        top, total, weighted, picked = _joined(sums, group)
        entropy = total.log() - weighted / total
        ctx.save_for_backward(hidden, weight, columns, top + total.log(), entropy)
        ctx.temperature, ctx.main_grad = temperature, getattr(weight, "main_grad", None)
        return picked - top - total.log(), entropy

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        hidden, weight, columns, *of_rows = ctx.saved_tensors
        gradient = logits.gradient if fused(hidden) else logits.plain_gradient
        by_row, d_hidden, d_weight = torch.stack([*of_rows, *gradients], 1), torch.empty_like(hidden), ctx.main_grad
        if ctx.needs_input_grad[1] and d_weight is None:  # under Megatron's DDP it goes straight into that buffer
            d_weight = torch.zeros_like(weight, dtype=torch.float32)
        for rows in _chunks(len(hidden), weight):
            d_logits = gradient(hidden[rows] @ weight.T, columns[rows], ctx.temperature, by_row[rows])
            d_hidden[rows] = d_logits @ weight
            if ctx.needs_input_grad[1]:
                d_weight += d_logits.T @ hidden[rows]
            del d_logits
        return d_hidden, None if d_weight is ctx.main_grad else d_weight.to(weight.dtype), None, None, None
