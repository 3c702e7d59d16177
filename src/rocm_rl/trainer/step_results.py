"""Turn the results of a rank's micro-batches into what it returns: scores and metrics."""

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from rocm_rl.config.errors import StepRefused
from rocm_rl.config.settings import Settings
from rocm_rl.rollout.sample import Metrics
from rocm_rl.trainer.last_stage import MicroBatchResult
from rocm_rl.trainer.record import MicroBatches, Scores

SFT_METRICS = ("loss", "entropy_loss", "mtp_loss")


def rows_by_sample(scores: Tensor, batches: MicroBatches) -> list[np.ndarray]:
    """Cut [rows, response tokens] into one such array for each record."""
    lengths = [record.response_length for batch in batches for record in batch]
    return [rows.numpy().copy() for rows in scores.cpu().split(lengths, dim=1)]


def split_by_sample(scores: Tensor, batches: MicroBatches) -> Scores:
    """Cut [2, response tokens] into each record's log-probs and entropy."""
    return [(log_probs, entropy) for log_probs, entropy in rows_by_sample(scores, batches)]


def require_finite_loss(results: list[MicroBatchResult], step: int, device: torch.device) -> None:
    """Refuse the step on all ranks if any rank's loss is not finite. This is collective."""
    loss = torch.zeros((), device=device)
    for result in results:
        loss = loss + result.sums["loss"]
    dist.all_reduce(loss)
    if not loss.isfinite():
        raise StepRefused(
            f"The loss is {loss.item()} at step {step}. The weights were not changed."
        )


def sum_over_ranks(
    micro_batch_sums: list[dict[str, Tensor]], group: dist.ProcessGroup | None
) -> Metrics:
    """Add up the sums of all micro-batches on a group's ranks."""
    rows = [torch.stack(list(row.values())) for row in micro_batch_sums]
    totals = torch.stack(rows).sum(0)
    dist.all_reduce(totals, group=group)
    return dict(zip(micro_batch_sums[0], totals.tolist(), strict=True))


def loss_metrics(
    settings: Settings, micro_batch_sums: list[dict[str, Tensor]], group: dist.ProcessGroup | None
) -> Metrics:
    """Return the loss and its metrics, as weighted means over the tokens of a group's ranks."""
    sums = sum_over_ranks(micro_batch_sums, group)
    total_weight = sums.pop("weight")  # 1, unless a user's algorithm has its own token weights
    metrics: Metrics = {}
    for name, value in sums.items():
        metrics[name] = value if name in ("loss", "pg_loss") else value / total_weight
    if settings.algorithm.is_supervised:
        return {name: value for name, value in metrics.items() if name in SFT_METRICS}
    return metrics
