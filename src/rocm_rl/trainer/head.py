"""Log-probs and entropy straight from hidden states, a chunk of tokens at a time.

A batch's logits are never held: the backward pass computes each chunk's again.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

CHUNK_LOGITS = 1 << 27  # 512 MiB in fp32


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


def _reduce(tensor: Tensor, op: Any, group: dist.ProcessGroup | None) -> Tensor:
    if group:
        dist.all_reduce(tensor, op, group)
    return tensor


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, group: Any) -> Any:
        columns = targets - (group.rank() if group else 0) * len(weight)
        mine = (columns >= 0) & (columns < len(weight))
        columns = columns.clamp(0, len(weight) - 1)[:, None]
        log_probs, entropy, log_total = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(3))
        for rows in _chunks(len(hidden), weight):
            logits = (hidden[rows] @ weight.T).float().div_(temperature)
            top = _reduce(logits.amax(-1), dist.ReduceOp.MAX, group)
            odds = logits.sub_(top[:, None]).exp()
            sums = [odds.sum(-1), odds.mul_(logits).sum(-1), logits.gather(1, columns[rows])[:, 0] * mine[rows]]
            total, weighted, picked = _reduce(torch.stack(sums), dist.ReduceOp.SUM, group)
            log_probs[rows], entropy[rows] = picked - total.log(), total.log() - weighted / total
            log_total[rows] = top + total.log()
        ctx.save_for_backward(hidden, weight, columns, mine, log_total, entropy)
        ctx.temperature = temperature
        ctx.set_materialize_grads(False)
        return log_probs, entropy

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        hidden, weight, columns, mine, log_total, entropy = ctx.saved_tensors
        d_log_probs, d_entropy = gradients
        d_log_probs = torch.zeros_like(entropy) if d_log_probs is None else d_log_probs
        d_hidden = torch.empty_like(hidden)
        d_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for rows in _chunks(len(hidden), weight):
            every = (hidden[rows] @ weight.T).float().div_(ctx.temperature).sub_(log_total[rows, None])
            # d log p(target) = one-hot - p, and d entropy = -p (log p + entropy).
            factor = -d_log_probs[rows, None]
            if d_entropy is not None:
                factor = factor - d_entropy[rows, None] * (every + entropy[rows, None])
            d_logits = every.exp_().mul_(factor).scatter_add_(1, columns[rows], (d_log_probs * mine)[rows, None])
            d_logits = d_logits.div_(ctx.temperature).to(hidden.dtype)
            d_hidden[rows] = d_logits @ weight
            if d_weight is not None:
                d_weight += d_logits.T @ hidden[rows]
        return d_hidden, None if d_weight is None else d_weight.to(weight.dtype), None, None, None
