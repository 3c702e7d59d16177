"""Compute the job's loss and its gradients with transformers, in one process."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rocm_rl.algorithms.base import Responses, Tokens
from rocm_rl.algorithms.choice import algorithm_of
from rocm_rl.algorithms.objective import Objective
from rocm_rl.config.settings import Settings
from rocm_rl.engine.transformers_engine import load_plain_model
from rocm_rl.models import pretrained
from rocm_rl.models.miniature.mtp import PlainMtp, as_published
from rocm_rl.models.shape import read_config, shape_of
from rocm_rl.rollout.sample import Sample
from rocm_rl.trainer.record import TrainingRecord
from rocm_rl.trainer.weights.hf_folder import HfFolder

FORCING_BIAS = 100.0  # a router's scores lie between 0 and 1, so this bias decides its choice


def _forced_softmax_router(
    weight: Tensor, expert_ids: Tensor, hidden: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return what transformers' softmax router returns, had it chosen these experts."""
    logits = hidden @ weight.T
    probs = logits.gather(1, expert_ids).float().softmax(-1)
    return logits, probs.to(logits.dtype), expert_ids


class GradientReference:
    """transformers' model under the job's loss, with the MTP layer if the job trains it."""

    def __init__(self, folder: Path, dtype: torch.dtype, settings: Settings) -> None:
        self.settings = settings
        algorithm = algorithm_of(settings.algorithm, settings.plugins.custom_args)
        self.objective = Objective(algorithm)
        self.shape = shape_of(read_config(str(folder)))
        self.model = load_plain_model(folder, dtype, settings.fsdp.trust_remote_code)
        self.trunk = self.model.get_decoder()
        self.layers: list[Any] = list(pretrained.layers_of(self.model))
        self.mtp = None
        if settings.algorithm.enable_mtp_training:
            self.mtp = self._load_mtp(folder, dtype)
            self.layers.append(self.mtp.block)
        self.moe_blocks: dict[int, Any] = {}
        for index, layer in enumerate(self.layers):
            if self.shape.has_experts(index) and not settings.uses_fsdp:  # it replays no routing
                self.moe_blocks[index] = layer.mlp

    def _load_mtp(self, folder: Path, dtype: torch.dtype) -> PlainMtp:
        mtp = PlainMtp(self.trunk, self.shape)
        mtp.projection.to(dtype)
        stored = HfFolder(folder)
        for name, tensor in mtp.published().items():
            tensor.copy_(stored[name])
        return mtp

    def _policy_losses(self, sample: Sample, logits: Tensor, response: Tensor) -> Tensor:
        length = len(response)
        logits = logits[0, -length:].float()
        all_log_probs = (logits / self.settings.rollout.rollout_temperature).log_softmax(-1)
        log_probs = all_log_probs.gather(1, response[:, None])[:, 0]
        columns = TrainingRecord.of(sample).columns
        tokens = Tokens(
            log_probs=log_probs,
            entropy=-(all_log_probs.exp() * all_log_probs).sum(-1),
            advantages=torch.as_tensor(sample.advantage).expand(length),
            old_log_probs=log_probs.detach(),
            rollout_log_probs=torch.from_numpy(sample.rollout_log_probs),
            ref_log_probs=torch.as_tensor(sample.ref_log_probs),
            responses=Responses([torch.ones(length)], torch.arange(length)),
            columns={name: torch.from_numpy(values) for name, values in columns.items()},
        )
        return self.objective(tokens)["loss"]

    def _draft_log_probs(self, ids: Tensor, hidden: Tensor, response: Tensor) -> Tensor:
        """Return the MTP layer's log-probs of the response. Only that layer gets their gradient."""
        assert self.mtp
        next_embeddings = self.trunk.embed_tokens(ids[:, 1:]).detach()
        draft_hidden = self.mtp(hidden.detach(), next_embeddings)
        head = self.model.lm_head.weight.detach()
        logits = draft_hidden[0, -len(response) - 1 : -1] @ head.T
        return logits.float().log_softmax(-1).gather(1, response[:, None])[:, 0]

    def loss(self, sample: Sample) -> Tensor:
        ids = torch.tensor([sample.tokens])
        response = ids[0, -sample.response_length :]
        logits = self.model(input_ids=ids[:, :-1], use_cache=False).logits
        losses = self._policy_losses(sample, logits, response)
        if self.mtp:
            hidden = self.trunk(ids[:, :-1], use_cache=False).last_hidden_state
            scale = self.settings.algorithm.mtp_loss_scaling_factor
            losses = losses - scale * self._draft_log_probs(ids, hidden, response)
        return losses @ torch.as_tensor(sample.token_weights, dtype=torch.float32)

    @torch.no_grad()
    def record_routes(self, sample: Sample) -> None:
        """Store this model's choice of experts in the sample, for both sides to follow.

        If rounding chose, a few different routes would hide every other error.
        """
        if not self.moe_blocks or not self.shape.experts:
            return
        top_k = self.shape.experts.num_experts_per_tok
        routes = np.full((len(sample.tokens) - 1, len(self.layers), top_k), -1, np.int16)

        def record(layer: int, module: Any, inputs: Any) -> None:
            routes[:, layer] = inputs[1].numpy()

        hooks = []
        for layer, moe in self.moe_blocks.items():
            hooks.append(moe.experts.register_forward_pre_hook(partial(record, layer)))
        self.loss(sample)
        for hook in hooks:
            hook.remove()
        sample.routed_experts = routes

    def _follow_routes(self, sample: Sample) -> None:
        if sample.routed_experts is None:
            return
        routes = torch.from_numpy(sample.routed_experts).long()
        for layer, moe in self.moe_blocks.items():
            router = moe.gate
            expert_ids = routes[:, layer]
            if hasattr(router, "e_score_correction_bias"):
                # This bias changes which experts are chosen, and not how they are weighted.
                bias = torch.zeros(len(routes), len(router.weight))
                router.e_score_correction_bias = bias.scatter(1, expert_ids, FORCING_BIAS)
            else:
                router.forward = partial(_forced_softmax_router, router.weight, expert_ids)

    def _under_fsdp_names(self) -> dict[str, Tensor]:
        """Return the weights as transformers publishes a new model, however it stored this one."""
        with torch.device("meta"):
            trusts_code = self.settings.fsdp.trust_remote_code
            new_model = pretrained.new_model(self.model.config, torch.float32, trusts_code)
        return pretrained.with_published_names(new_model, self.model.state_dict())

    def gradients(self, samples: list[Sample]) -> dict[str, Tensor]:
        """Return the batch's gradients, under the published names of the weights.

        Call it only once: the gradients replace the weights, in order to get their names.
        """
        parameters = list(self.model.parameters())
        if self.mtp:
            parameters += self.mtp.parameters()
        totals = [torch.zeros(parameter.shape) for parameter in parameters]
        for sample in samples:
            self._follow_routes(sample)
            gradients = torch.autograd.grad(self.loss(sample), parameters, materialize_grads=True)
            for total, gradient in zip(totals, gradients, strict=True):
                total += gradient.float()

        for parameter, total in zip(parameters, totals, strict=True):
            parameter.data = total
        if self.settings.uses_fsdp:
            return self._under_fsdp_names()
        by_name = as_published(self.model.state_dict(), self.shape)
        if self.mtp:
            by_name |= self.mtp.published()
        return by_name
