"""GRPO: rewards standardised within each prompt's group, under PPO's clipped loss."""

from typing import TYPE_CHECKING

import numpy as np

from rocm_rl.algorithms.base import Algorithm, Requirements, Tokens
from rocm_rl.algorithms.kl import kl_estimate
from rocm_rl.rollout.sample import Sample

if TYPE_CHECKING:
    from torch import Tensor


class GRPO(Algorithm):
    def requirements(self) -> Requirements:
        flags = self.settings
        other_loss = flags.entropy_coef or flags.kl_loss_coef or type(self).loss is not GRPO.loss
        return Requirements(
            ref_log_probs=flags.use_kl_loss or flags.kl_coef > 0,
            log_probs_first=flags.kl_coef > 0,
            every_sample=bool(other_loss),
        )

    def advantages(self, group: list[Sample]) -> np.ndarray:
        rewards = np.array([sample.reward - self._kl_penalty(sample) for sample in group])
        if rewards.min() == rewards.max():  # exactly zero, also for a group of one
            return np.zeros_like(rewards)
        return (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-6)

    def _kl_penalty(self, sample: Sample) -> float:
        if sample.log_probs is None or sample.ref_log_probs is None:
            return 0.0
        return self.settings.kl_coef * float(sample.trained(sample.log_probs - sample.ref_log_probs).sum())

    def loss(self, tokens: Tokens) -> "dict[str, Tensor]":
        flags = self.settings
        ratio = (tokens.log_probs - tokens.old_log_probs).exp()
        high = flags.eps_clip if flags.eps_clip_high is None else flags.eps_clip_high
        plain = -tokens.advantages * ratio
        clipped = -tokens.advantages * ratio.clamp(1 - flags.eps_clip, 1 + high)
        policy = plain.maximum(clipped)
        terms = {"pg_clipfrac": (clipped > plain).float()}

        if flags.use_tis:
            importance = tokens.drift.exp()
            weight = importance.clamp(flags.tis_clip_low, flags.tis_clip)
            policy = policy * weight
            terms["tis"] = importance
            terms["tis_abs"] = (importance - 1).abs()
            terms["tis_clipfrac"] = (weight != importance).float()

        loss = policy
        if flags.entropy_coef:
            loss = loss - flags.entropy_coef * tokens.entropy
        if flags.use_kl_loss and tokens.ref_log_probs is not None:
            terms["kl_loss"] = kl_estimate(tokens.log_probs - tokens.ref_log_probs, flags.kl_loss_type)
            if flags.kl_loss_coef:
                loss = loss + flags.kl_loss_coef * terms["kl_loss"]
        return {"loss": loss, "pg_loss": policy, **terms}
