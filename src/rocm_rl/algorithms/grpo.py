"""GRPO: rewards standardised within each prompt's group, under PPO's clipped loss."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from rocm_rl.algorithms.base import Algorithm, Requirements, Tokens
from rocm_rl.algorithms.importance import importance_weighted
from rocm_rl.algorithms.kl import kl_estimate
from rocm_rl.rollout.sample import Sample

if TYPE_CHECKING:
    from torch import Tensor


class GRPO(Algorithm):
    def requirements(self) -> Requirements:
        flags = self.settings
        own_loss = type(self).loss is not GRPO.loss or flags.correction == "own"
        return Requirements(
            ref_log_probs=flags.use_kl_loss or flags.kl_coef > 0,
            log_probs_first=flags.kl_coef > 0,
            every_sample=bool(flags.entropy_coef or flags.kl_loss_coef or own_loss),
        )

    def advantages(self, group: list[Sample]) -> Sequence[float | np.ndarray] | np.ndarray:
        rewards = np.array([sample.reward - self._kl_penalty(sample) for sample in group])
        if self.settings.disable_rewards_normalization:
            return rewards
        if rewards.min() == rewards.max():  # exactly zero, also for a group of one
            return np.zeros_like(rewards)
        if self.settings.disable_grpo_std_normalization:
            return rewards - rewards.mean()
        return (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-6)

    def _kl_penalty(self, sample: Sample) -> float:
        if sample.log_probs is None or sample.ref_log_probs is None:
            return 0.0
        return self.settings.kl_coef * float(sample.trained(sample.log_probs - sample.ref_log_probs).sum())

    def _log_ratio(self, tokens: Tokens) -> "Tensor":
        log_ratio = tokens.log_probs - tokens.old_log_probs
        return log_ratio + tokens.drift if self.settings.use_rollout_logprobs else log_ratio

    def _clipped(self, ratio: "Tensor") -> "Tensor":
        flags = self.settings
        high = flags.eps_clip if flags.eps_clip_high is None else flags.eps_clip_high
        return ratio.clamp(1 - flags.eps_clip, 1 + high)

    def _policy_loss(self, tokens: Tokens, log_ratio: "Tensor") -> "tuple[Tensor, Tensor]":
        """Each token's loss, and whether its ratio was clipped."""
        ratio = log_ratio.exp()
        plain = -tokens.advantages * ratio
        clipped = -tokens.advantages * self._clipped(ratio)
        policy = plain.maximum(clipped)
        if self.settings.eps_clip_c:
            bounded = policy.minimum(-tokens.advantages * self.settings.eps_clip_c)
            policy = bounded.where(tokens.advantages < 0, policy)
        return policy, clipped > plain

    def loss(self, tokens: Tokens) -> "dict[str, Tensor]":
        flags = self.settings
        log_ratio = self._log_ratio(tokens)
        policy, was_clipped = self._policy_loss(tokens, log_ratio)
        terms = {"pg_clipfrac": was_clipped.float()}
        if flags.use_opsm:
            dropped = (tokens.advantages < 0) & (-tokens.sample_mean(log_ratio.detach()) > flags.opsm_delta)
            policy = policy.masked_fill(dropped, 0)
            terms["opsm_clipfrac"] = dropped.float()
        policy, figures = importance_weighted(policy, tokens, flags, self._args)

        loss = policy
        if flags.entropy_coef:
            loss = loss - flags.entropy_coef * tokens.entropy
        if flags.use_kl_loss and tokens.ref_log_probs is not None:
            terms["kl_loss"] = kl_estimate(tokens.log_probs - tokens.ref_log_probs, flags.kl_loss_type)
            if flags.use_unbiased_kl:
                terms["kl_loss"] = terms["kl_loss"] * log_ratio.exp()
            if flags.kl_loss_coef:
                loss = loss + flags.kl_loss_coef * terms["kl_loss"]
        return {"loss": loss, "pg_loss": policy, **terms, **figures}
