"""The per-token figures that are logged under every algorithm."""

from typing import TYPE_CHECKING

from rocm_rl.algorithms.base import Tokens
from rocm_rl.algorithms.kl import kl_estimate

if TYPE_CHECKING:
    from torch import Tensor


def diagnostics(tokens: Tokens) -> "dict[str, Tensor]":
    log_ratio = tokens.log_probs.detach() - tokens.old_log_probs
    ratio = log_ratio.exp()
    drift = tokens.drift
    return {
        "ppo_kl": -log_ratio,
        "ois": ratio,
        "ois_square": ratio.square(),
        "entropy_loss": tokens.entropy.detach(),
        "train_rollout_logprob_abs_diff": drift.abs(),
        "train_rollout_kl": kl_estimate(-drift, "low_var_kl"),
    }
