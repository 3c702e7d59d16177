"""REINFORCE++: the KL penalty is a reward on each token. --normalize-advantages then whitens the whole rollout."""

from itertools import accumulate

import numpy as np

from rocm_rl.algorithms.grpo import GRPO
from rocm_rl.algorithms.kl import kl_estimate
from rocm_rl.rollout.sample import Sample


class ReinforcePlusPlus(GRPO):
    def _token_penalties(self, sample: Sample) -> np.ndarray:
        if not self.settings.kl_coef or sample.log_probs is None or sample.ref_log_probs is None:
            return np.zeros(sample.response_length)
        import torch  # the planner imports this file

        kl = kl_estimate(torch.from_numpy(sample.log_probs - sample.ref_log_probs), self.settings.kl_loss_type)
        return self.settings.kl_coef * kl.double().numpy() * sample.loss_mask

    def _returns(self, sample: Sample) -> np.ndarray:
        rewards = -self._token_penalties(sample)
        rewards[np.flatnonzero(sample.loss_mask)[-1:]] += sample.reward
        backwards = accumulate(rewards[::-1].tolist(), lambda later, reward: reward + self.settings.gamma * later)
        return np.array(list(backwards))[::-1]

    def advantages(self, group: list[Sample]) -> list[np.ndarray]:
        return list(map(self._returns, group))


class ReinforcePlusPlusBaseline(ReinforcePlusPlus):
    def advantages(self, group: list[Sample]) -> list[np.ndarray]:
        baseline = 0.0 if self.settings.disable_rewards_normalization else np.mean([one.reward for one in group])
        return [sample.reward - baseline - self._token_penalties(sample) for sample in group]
