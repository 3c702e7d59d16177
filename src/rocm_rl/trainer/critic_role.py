"""The critic's model on Megatron: the actor's trunk, with a value head for an output layer."""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from torch import Tensor

from rocm_rl.trainer import value_head
from rocm_rl.trainer.critic_stage import CriticLoss
from rocm_rl.trainer.family import Family
from rocm_rl.trainer.lora.adapters import Adapters
from rocm_rl.trainer.mapping import rename
from rocm_rl.trainer.microbatch import Predictions
from rocm_rl.trainer.model.gpt import LanguageModel
from rocm_rl.trainer.model_role import TrainedRole, build_chunks
from rocm_rl.trainer.weights.conversion import load_weights
from rocm_rl.trainer.weights.shards import Entry, all_shards, entries_of

HEAD = "output_layer."  # the prefix of the head's keys
HEAD_RULES = rename({f"{HEAD}{part}": f"{value_head.NAME}.{part}" for part in ("weight", "bias")})


def token_values(model: LanguageModel, hidden: Tensor, predictions: Predictions) -> Tensor:
    """Return the value at each position that predicts a trained token.

    Each tensor-parallel rank applies the head to its part of the sequence, so the head's gradient
    is the sum of the ranks' gradients.
    """
    if not model.config.sequence_parallel:
        hidden = tensor_parallel.scatter_to_sequence_parallel_region(hidden)
    # Every rank computes the same loss from the gathered values, so their gradient is only split.
    values = tensor_parallel.gather_from_sequence_parallel_region(
        model.output_layer(hidden), tensor_parallel_output_grad=False
    )
    return values.flatten().index_select(0, predictions.rows)


def _trunk_parameters(chunks: list[LanguageModel]) -> dict[tuple[int, str], Tensor]:
    """Return the parameters other than the head's and the adapters', by chunk and name."""
    parameters = {}
    for index, chunk in enumerate(chunks):
        for name, parameter in chunk.named_parameters():
            if not name.startswith((HEAD, "adapters.")):
                parameters[index, name] = parameter
    return parameters


class CriticRole(TrainedRole):
    """The critic. In a LoRA job it trains its own adapters and its head, on the actor's trunk."""

    def __init__(self, actor: TrainedRole, device: torch.device) -> None:
        # The two frozen trunks are equal, so one copy serves both. To never hold two, the actor
        # lets go of its weights until the critic has loaded them again.
        shared = _trunk_parameters(actor.chunks) if actor.adapters else {}
        for parameter in shared.values():
            parameter.data = parameter.new_empty(0)

        settings = actor.settings.of_critic()
        untied_shape = actor.shape.model_copy(update={"tied": False})
        loss = CriticLoss(token_values, settings.critic.value_clip)
        super().__init__(settings, untied_shape, actor.hf_weights, loss, device)

        loaded = _trunk_parameters(self.chunks)
        for key, parameter in shared.items():
            parameter.data = loaded[key].data

    def _load_model(self) -> None:
        family = Family(self.shape, self.hf_weights)
        self.rules = [rule for rule in family.rules(mtp=False) if not rule.keys[0].startswith(HEAD)]
        self.chunks = build_chunks(self.settings, family, trained=True)
        last = self.last_chunk
        if last.post_process:
            seed = self.settings.layers.seed
            head = value_head.ValueHead(self.shape.hidden, last.config.params_dtype, seed)
            last.output_layer = head.cuda()
        trunk = [entry for entry in entries_of(self.chunks) if not entry.key.startswith(HEAD)]
        load_weights(all_shards(trunk), self.rules, self.hf_weights)

    def _add_adapters(self) -> Adapters:
        adapters = super()._add_adapters()
        if self.last_chunk.post_process:
            self.last_chunk.output_layer.requires_grad_(True)
        return adapters

    def _trained_entries(self) -> list[Entry]:
        entries = super()._trained_entries()
        if self.adapters:
            entries += [entry for entry in entries_of(self.chunks) if entry.key.startswith(HEAD)]
        return entries

    def _finalize_gradients(self, model: list[Any], num_tokens: Any, **options: Any) -> None:
        super()._finalize_gradients(model, num_tokens, **options)
        # In a LoRA job, that has summed all gradients over the tensor-parallel ranks.
        last = self.last_chunk
        if last.post_process and not self.adapters:
            for parameter in last.output_layer.parameters():
                dist.all_reduce(parameter.main_grad, group=last.pg_collection.tp)

    def frozen_parameters(self) -> list[Tensor]:
        return []  # they belong to the actor
