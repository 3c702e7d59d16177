"""CISPO: the clipped ratio is only a weight, so a token beyond the clip keeps its gradient."""

from typing import TYPE_CHECKING

from rocm_rl.algorithms.base import Tokens
from rocm_rl.algorithms.grpo import GRPO

if TYPE_CHECKING:
    from torch import Tensor


class CISPO(GRPO):
    def _policy_loss(self, tokens: Tokens, log_ratio: "Tensor") -> "tuple[Tensor, Tensor]":
        ratio = log_ratio.detach().exp()
        weight = self._clipped(ratio)
        return -weight * tokens.advantages * tokens.log_probs, weight != ratio
