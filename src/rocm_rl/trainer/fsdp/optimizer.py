"""Our Adam on FSDP's shards, which are the master weights, with the schedule and clipping."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rocm_rl.config.errors import StepRefused
from rocm_rl.trainer.fsdp.model import ShardedModel
from rocm_rl.trainer.fsdp.weights import local_shard
from rocm_rl.trainer.offload import offload_folder
from rocm_rl.trainer.optimizer.adam import Adam
from rocm_rl.trainer.optimizer.sharded import learning_rate

MOMENTS = ("exp_avg", "exp_avg_sq")


class FsdpOptimizer:
    """The optimizer of one model. Make it after a forward pass, which may move the shards."""

    def __init__(self, model: ShardedModel) -> None:
        self.model = model
        self.settings = settings = model.settings.optimizer
        self.steps = 0
        self.parameters = {
            name: weight for name, weight in model.hf.named_parameters() if weight.requires_grad
        }
        self._shards: dict[str, Any] = {
            name: local_shard(weight).view(-1) for name, weight in self.parameters.items()
        }

        decayed: list[Tensor] = []
        undecayed: list[Tensor] = []
        for name, shard in self._shards.items():
            is_norm_or_bias = self.parameters[name].ndim == 1 or name.endswith("bias")
            (undecayed if is_norm_or_bias else decayed).append(shard)
        groups = [{"params": decayed, "wd_mult": 1.0}, {"params": undecayed, "wd_mult": 0.0}]
        self._adam = Adam(groups, settings, offload_folder(model.settings), shards_are_masters=True)

    def gradients(self) -> dict[str, Tensor]:
        """Return the sharded gradients. A parameter that took no part in the loss gets zeros."""
        gradients = {}
        for name, weight in self.parameters.items():
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            gradients[name] = weight.grad
        return gradients

    def _local_gradients(self) -> list[Tensor]:
        return [local_shard(gradient).view(-1) for gradient in self.gradients().values()]

    def scale_gradients(self, scale: float) -> None:
        torch._foreach_mul_(self._local_gradients(), scale)

    def grad_norm(self) -> float:
        """Return the norm of the gradients on all ranks. This is collective."""
        norms = torch._foreach_norm([shard for shard in self._local_gradients() if len(shard)])
        squared = torch.stack(norms).double().square().sum().cpu()
        dist.all_reduce(squared)
        return math.sqrt(squared / self.model.mesh["replicate"].size())

    def step(self) -> tuple[float, float]:
        """Update the weights. Return the gradient norm before clipping, and the learning rate."""
        norm = self.grad_norm()
        if not math.isfinite(norm):
            raise StepRefused(
                f"The gradient norm is {norm} at step {self.steps}. The weights were not changed."
            )
        max_norm = self.settings.clip_grad
        adam = self._adam
        adam.lr = learning_rate(self.settings, self.steps, self.model.settings.total_steps)
        adam.steps = self.steps
        adam.grad_scale = max_norm / (norm + 1e-6) if 0 < max_norm < norm else 1.0
        for shard, gradient in zip(self._shards.values(), self._local_gradients(), strict=True):
            shard.decoupled_grad = gradient
        adam.step()

        for shard in self._shards.values():
            del shard.decoupled_grad
        self.model.zero_grad()
        self.steps += 1
        return norm, adam.lr

    def moments(self, name: str) -> dict[str, Tensor]:
        """Return this rank's flat part of a parameter's moments."""
        state = self._adam.state[self._shards[name]]
        return {moment: state[moment] for moment in MOMENTS}

    def all_moments(self) -> list[Tensor]:
        return [values for name in self.parameters for values in self.moments(name).values()]
