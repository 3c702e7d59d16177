"""GSPO: every token takes its sequence's ratio, the geometric mean of the tokens' own."""

from typing import TYPE_CHECKING

from rocm_rl.algorithms.base import Tokens
from rocm_rl.algorithms.grpo import GRPO

if TYPE_CHECKING:
    from torch import Tensor


class GSPO(GRPO):
    def _policy_loss(self, tokens: Tokens, log_ratio: "Tensor") -> "tuple[Tensor, Tensor]":
        return super()._policy_loss(tokens, tokens.sample_mean(log_ratio))
