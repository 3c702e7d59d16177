"""The GRPO loss, token by token."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rocm_rl.config.settings import Algorithm


@dataclass(frozen=True)
class Targets:
    """One value for each response token."""

    advantages: Tensor
    old_log_probs: Tensor
    rollout_log_probs: Tensor
    ref_log_probs: Tensor | None


def kl_estimate(log_ratio: Tensor, kind: str) -> Tensor:
    """Estimates KL(p, q) from log p - log q at a token drawn from p."""
    if kind == "k1":
        return log_ratio
    if kind == "k2":
        return log_ratio.square() / 2
    if kind == "k3":
        return torch.expm1(-log_ratio) + log_ratio
    bounded = log_ratio.clamp(-20, 20)  # an overflow would pass the clamp below as a NaN gradient
    return (torch.expm1(-bounded) + bounded).clamp(-10, 10)


def token_losses(log_probs: Tensor, entropy: Tensor, targets: Targets, algorithm: Algorithm) -> dict[str, Tensor]:
    """`loss`, and the other per-token terms that are logged under `train/`."""
    ratio = (log_probs - targets.old_log_probs).exp()
    high = algorithm.eps_clip if algorithm.eps_clip_high is None else algorithm.eps_clip_high
    plain = -targets.advantages * ratio
    clipped = -targets.advantages * ratio.clamp(1 - algorithm.eps_clip, 1 + high)
    policy = torch.maximum(plain, clipped)
    drift = (targets.old_log_probs - targets.rollout_log_probs).nan_to_num(0, 0, 0)
    terms = {
        "pg_clipfrac": (clipped > plain).float(),
        "ppo_kl": targets.old_log_probs - log_probs,
        "ois": ratio,
        "ois_square": ratio.square(),
        "entropy_loss": entropy,
        "train_rollout_logprob_abs_diff": drift.abs(),
        "train_rollout_kl": kl_estimate(-drift, "low_var_kl"),
    }
    if algorithm.use_tis:
        importance = drift.exp()
        weight = importance.clamp(algorithm.tis_clip_low, algorithm.tis_clip)
        terms |= {"tis": importance, "tis_abs": (importance - 1).abs(), "tis_clipfrac": (weight != importance).float()}
        policy = policy * weight
    loss = policy
    if algorithm.entropy_coef:
        loss = loss - algorithm.entropy_coef * entropy
    if algorithm.use_kl_loss and targets.ref_log_probs is not None:
        terms["kl_loss"] = kl_estimate(log_probs - targets.ref_log_probs, algorithm.kl_loss_type)
        if algorithm.kl_loss_coef:
            loss = loss + algorithm.kl_loss_coef * terms["kl_loss"]
    return {"loss": loss, "pg_loss": policy, **terms}
