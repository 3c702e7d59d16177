"""One rank of PPO's critic on the FSDP backend: its value passes and optimizer steps."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rocm_rl.rollout.sample import Metrics
from rocm_rl.trainer import value_head
from rocm_rl.trainer.critic_stage import CriticLoss, score_values, step_critic
from rocm_rl.trainer.fsdp import weights
from rocm_rl.trainer.fsdp.checkpoint import load_master_weights
from rocm_rl.trainer.fsdp.inspector import gather_gradients
from rocm_rl.trainer.fsdp.model import ShardedModel
from rocm_rl.trainer.fsdp.optimizer import FsdpOptimizer
from rocm_rl.trainer.microbatch import Predictions
from rocm_rl.trainer.protocol import Gradients
from rocm_rl.trainer.record import MicroBatches
from rocm_rl.trainer.step_results import rows_by_sample, sum_over_ranks


def _token_values(model: ShardedModel, hidden: Tensor, predictions: Predictions) -> Tensor:
    head = model.hf.get_submodule(value_head.NAME)
    return head(hidden.flatten(0, 1)[predictions.rows])


class FsdpCritic:
    """Implements `protocol.Critic`, which documents the methods. Every method is collective."""

    def __init__(self, model: ShardedModel) -> None:
        self.model = model
        self.optimizer = FsdpOptimizer(model)
        loss = CriticLoss(_token_values, model.settings.critic.value_clip)
        self._loss = partial(loss, model, rotary=None)

    @torch.no_grad()
    def values(self, batches: MicroBatches) -> list[np.ndarray]:
        last_stage = partial(score_values, _token_values, self.model, rotary=None)
        values = torch.cat(self.model.run(batches, last_stage), dim=1)
        return [rows[0] for rows in rows_by_sample(values, batches)]

    def step(self, batches: MicroBatches) -> Metrics:
        sums = [result.sums for result in self.model.run(batches, self._loss)]
        return step_critic(self.optimizer, sum_over_ranks(sums, group=None))

    def start_from(self, checkpoint: Path) -> None:
        load_master_weights(checkpoint, self.optimizer)

    def gradients(self, batches: MicroBatches, adapter: Path | None = None) -> Gradients | None:
        if adapter:
            weights.load_adapter(self.model, adapter)
        self.model.run(batches, self._loss)
        return gather_gradients(self.optimizer)
