"""Look inside the Megatron trainer, for `rocm-rl parity`, the self-test and the checks."""

from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing.mapping import is_main_replica
from megatron.core.transformer.identity_op import IdentityOp
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from rocm_rl.trainer.mapping import WeightRule
from rocm_rl.trainer.microbatch import MicroBatch
from rocm_rl.trainer.model.gpt import decoder_layers
from rocm_rl.trainer.model.routing import sequence_parallel_slice
from rocm_rl.trainer.model_role import TrainedRole
from rocm_rl.trainer.protocol import Gradients, ModuleOutputs
from rocm_rl.trainer.record import MicroBatches, TrainingRecord
from rocm_rl.trainer.weights.conversion import hf_buckets
from rocm_rl.trainer.weights.shards import Entry, Gatherer, all_gather_objects, shards_of

if TYPE_CHECKING:
    from rocm_rl.trainer.trainer import MegatronTrainer

# The modules of a layer whose outputs are compared: Megatron's path -> the name in a parity report.
TRACED_MODULES = {
    "input_layernorm": "input_layernorm",
    "self_attention": "attention",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "mlp.router": "router",
    "mlp": "mlp",
}
GRADIENT_BUCKET_BYTES = 1 << 30


def _sum_over_ranks(values: dict[str, float]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for rank_values in all_gather_objects(dict(values)):
        for key, value in rank_values.items():
            totals[key] += value
    return totals


def add_rounding_noise(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    """Add noise of the size of one rounding error. Every rank draws the same noise."""
    generator = torch.Generator(output.device).manual_seed(0)
    noise = torch.randn(output.shape, generator=generator, device=output.device)
    rounding_error = torch.finfo(output.dtype).eps / 4
    noisy = output.float() * (1 + rounding_error * noise)
    return noisy.to(output.dtype)


def gather_gradients(
    role: TrainedRole, rules: list[WeightRule], device: torch.device
) -> Gradients | None:
    """Return, on rank 0, the gradients that a backward pass has left. This is collective."""
    norm = role.optimizer.grad_norm()
    gradients = role.optimizer.gather_gradients(role.entries)
    by_name = _under_hf_names(gradients, rules, device)
    counts = _counts_in_norm(role, gradients)
    if dist.get_rank() != 0:
        return None
    return Gradients(by_name=by_name, norm=norm, counts=counts)


def _under_hf_names(
    gradients: list[tuple[Entry, Tensor]], rules: list[WeightRule], device: torch.device
) -> dict[str, np.ndarray]:
    shards = []
    for entry, gradient in gradients:
        shards += shards_of(entry, gradient)
    gatherer = Gatherer(shards, device)
    # The other rules are those of buffers, which have no gradient.
    rules = [rule for rule in rules if rule.keys[0] in gatherer.keys]
    by_name = {}
    for bucket in hf_buckets(gatherer, rules, GRADIENT_BUCKET_BYTES):
        for name, gradient in bucket:
            by_name[name] = gradient.cpu().numpy()
    return by_name


def _counts_in_norm(role: TrainedRole, gradients: list[tuple[Entry, Tensor]]) -> dict[str, float]:
    """Return how many times the gradient norm counts each parameter. Once is correct."""
    squared_norms: dict[str, float] = defaultdict(float)
    for entry, gradient in gradients:
        if is_main_replica(entry.replica_id):
            squared_norms[entry.key] += float(gradient.square().sum())
    actual = _sum_over_ranks(squared_norms)
    counted = _sum_over_ranks(role.optimizer.counted_squared_norms(role.entries))
    return {key: counted[key] / value for key, value in actual.items() if value}


class MegatronInspector:
    """Implements `protocol.Inspector`, which documents the methods. Every method is collective."""

    def __init__(self, trainer: "MegatronTrainer") -> None:
        self.trainer = trainer
        self.actor = trainer.actor
        self._rounding_hook: RemovableHandle | None = None

    def perturb_rounding(self, enabled: bool) -> None:
        if self._rounding_hook:
            self._rounding_hook.remove()
        embedding = getattr(self.actor.chunks[0], "embedding", None)  # only the first stage has one
        if enabled and embedding:
            self._rounding_hook = embedding.register_forward_hook(add_rounding_noise)

    def enforce_routing(self, enforced: bool) -> None:
        self.trainer.routing.enforced = enforced

    def routing_mismatch(self) -> float:
        return self.trainer.routing.mismatch(self.trainer.device)

    def untrained_tensors(self) -> list[str]:
        return self.actor.untrained_names

    def changed_tensors(self) -> list[str]:
        if self.actor.adapters:
            return []
        changed = []
        for bucket in self.trainer.weight_buckets():
            if dist.get_rank() != 0:
                continue  # this rank only helps to gather
            for name, tensor in bucket:
                stored = self.actor.hf_weights[name].to(tensor.dtype)
                if not tensor.cpu().equal(stored):
                    changed.append(name)
        return changed

    def load_weights(self, folder: Path) -> None:
        self.actor.replace_weights(folder)

    def gradients(self, batches: MicroBatches) -> Gradients | None:
        self.enforce_routing(True)
        if self.trainer.settings.layers.overlap_grad_reduce:
            self.trainer.backward(batches)  # Megatron overlaps only from the second pass on
        self.trainer.backward(batches)
        return gather_gradients(self.actor, self.actor.rules, self.trainer.device)

    def outputs(self, record: TrainingRecord) -> ModuleOutputs:
        outputs: ModuleOutputs = {}
        all_positions = MicroBatch([record], self.trainer.layout).token_numbers()
        tp_rank = self.actor.last_chunk.pg_collection.tp.rank()

        def save_output(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
            if isinstance(output, tuple):
                output = output[0]
            positions = sequence_parallel_slice(all_positions, len(output), tp_rank)
            is_token = positions >= 0  # the others are padding
            values = output.float().flatten(1).cpu()
            outputs[name] = (positions[is_token].numpy(), values[is_token].numpy())

        hooks = [
            module.register_forward_hook(partial(save_output, name))
            for name, module in self._traced_modules().items()
        ]
        self.trainer.score([[record]])
        for hook in hooks:
            hook.remove()
        return outputs

    def _traced_modules(self) -> dict[str, nn.Module]:
        chunks = self.actor.chunks
        candidates = {
            "embedding": getattr(chunks[0], "embedding", None),
            "final norm": chunks[-1].decoder.final_layernorm,
        }
        for index, layer in decoder_layers(chunks).items():
            modules = dict(layer.named_modules())
            for path, name in TRACED_MODULES.items():
                candidates[f"layer {index} {name}"] = modules.get(path)
        return {
            name: module
            for name, module in candidates.items()
            if module and not isinstance(module, IdentityOp)
        }
