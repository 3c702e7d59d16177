"""One rank of the critic on the Megatron backend: its value passes and optimizer steps."""

from functools import partial
from pathlib import Path

import numpy as np
import torch

from rocm_rl.rollout.sample import Metrics
from rocm_rl.trainer.checkpoint.checkpointer import load_critic_weights
from rocm_rl.trainer.critic_role import HEAD_RULES, CriticRole, token_values
from rocm_rl.trainer.critic_stage import score_values, step_critic
from rocm_rl.trainer.forward_backward import ForwardBackward, join_context_parallel
from rocm_rl.trainer.inspector import gather_gradients
from rocm_rl.trainer.last_stage import MicroBatchResult
from rocm_rl.trainer.microbatch import TokenLayout
from rocm_rl.trainer.model.routing import RoutingReplay
from rocm_rl.trainer.protocol import Gradients
from rocm_rl.trainer.record import MicroBatches
from rocm_rl.trainer.step_results import rows_by_sample, sum_over_ranks


class MegatronCritic:
    """Implements `protocol.Critic`, which documents the methods. Every method is collective.

    Its routers are its own, so it does not replay the engine's routing.
    """

    def __init__(self, role: CriticRole, layout: TokenLayout) -> None:
        self.role = role
        self.passes = ForwardBackward(layout, RoutingReplay(role.chunks, role.shape))
        self._groups = role.last_chunk.pg_collection
        self._returns_results = role.last_chunk.post_process and self._groups.tp.rank() == 0

    @torch.no_grad()
    def values(self, batches: MicroBatches) -> list[np.ndarray]:
        with self.role.scoring() as chunks:
            last_stage = partial(score_values, token_values, chunks[-1])
            values = self.passes.run(chunks, batches, last_stage, replay_routing=False)
        if not self._returns_results:
            return []
        joined = join_context_parallel(values, self._groups.cp)
        return [] if joined is None else [rows[0] for rows in rows_by_sample(joined, batches)]

    def step(self, batches: MicroBatches) -> Metrics:
        results = self._backward(batches, replay_routing=False)
        loss_metrics = {}
        if self._returns_results:
            loss_metrics = sum_over_ranks([result.sums for result in results], self._groups.dp_cp)
        metrics = step_critic(self.role.optimizer, loss_metrics)
        return metrics if self._returns_results else {}

    def _backward(self, batches: MicroBatches, replay_routing: bool) -> list[MicroBatchResult]:
        role = self.role
        with role.training(keep_gradients=False) as chunks:
            last_stage = partial(role.loss, role.last_chunk)
            return self.passes.run(chunks, batches, last_stage, replay_routing)

    def start_from(self, checkpoint: Path) -> None:
        role = self.role
        role.optimizer.wait_for_weights()
        load_critic_weights(checkpoint, role.entries)
        role.optimizer.reset_master_weights(role.entries)

    def gradients(self, batches: MicroBatches, adapter: Path | None = None) -> Gradients | None:
        role = self.role
        if adapter:
            role.replace_weights(adapter)
        # The self-test chooses the routes, so that rounding cannot change them.
        if role.settings.layers.overlap_grad_reduce:
            self._backward(batches, replay_routing=True)  # Megatron overlaps from the second pass
        self._backward(batches, replay_routing=True)
        return gather_gradients(role, role.rules + HEAD_RULES, self.passes.layout.device)
