"""Estimators of the KL divergence from one sampled token."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def kl_estimate(log_ratio: "Tensor", kind: str) -> "Tensor":
    """Estimates KL(p, q) from log p - log q at a token drawn from p."""
    if kind == "k1":
        return log_ratio
    if kind == "k2":
        return log_ratio.square() / 2
    if kind == "k3":
        return (-log_ratio).expm1() + log_ratio
    bounded = log_ratio.clamp(-20, 20)  # an overflow would pass the clamp below as a NaN gradient
    return ((-bounded).expm1() + bounded).clamp(-10, 10)
