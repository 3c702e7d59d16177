"""Look inside the FSDP trainer, for `rocm-rl parity`, the self-test and the checks."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch.distributed as dist
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from rocm_rl.models import pretrained
from rocm_rl.trainer.fsdp import weights
from rocm_rl.trainer.fsdp.optimizer import FsdpOptimizer
from rocm_rl.trainer.inspector import add_rounding_noise
from rocm_rl.trainer.protocol import Gradients, ModuleOutputs
from rocm_rl.trainer.record import MicroBatches, TrainingRecord
from rocm_rl.trainer.weights.hf_folder import HfFolder

if TYPE_CHECKING:
    from rocm_rl.trainer.fsdp.trainer import FsdpTrainer


def gather_gradients(optimizer: FsdpOptimizer) -> Gradients | None:
    """Return on rank 0 the gradients that the model has, and then drop them."""
    model = optimizer.model
    norm = optimizer.grad_norm()
    gathered = {
        name: weights.gather(gradient, model.device).cpu()
        for name, gradient in optimizer.gradients().items()
    }
    model.zero_grad()
    if dist.get_rank() != 0:
        return None
    published = pretrained.with_published_names(model.hf, gathered)
    by_name = {name: gradient.numpy() for name, gradient in published.items()}
    # The norm treats all parameters alike, so one count stands for them.
    squared_norm = sum(float(gradient.square().sum()) for gradient in gathered.values())
    counts = {"every parameter": norm**2 / squared_norm}
    return Gradients(by_name=by_name, norm=norm, counts=counts)


class FsdpInspector:
    """Implements `protocol.Inspector`, which documents the methods. Every method is collective."""

    def __init__(self, trainer: "FsdpTrainer") -> None:
        self.trainer = trainer
        self.actor = trainer.actor
        self._loaded_folder = trainer.folder
        self._rounding_hook: RemovableHandle | None = None

    def perturb_rounding(self, enabled: bool) -> None:
        if self._rounding_hook:
            self._rounding_hook.remove()
        if enabled:
            self._rounding_hook = self.actor.hook_embedding(add_rounding_noise)

    def enforce_routing(self, enforced: bool) -> None:
        """Do nothing, because this backend replays no routing."""

    def routing_mismatch(self) -> float:
        return 0.0

    def untrained_tensors(self) -> list[str]:
        trained = {name for bucket in self.trainer.weight_buckets() for name, _ in bucket}
        everything = self.trainer.weight_buckets(include_untrained=True)
        return [name for bucket in everything for name, _ in bucket if name not in trained]

    def changed_tensors(self) -> list[str]:
        stored = HfFolder(self._loaded_folder)
        changed = []
        for bucket in self.trainer.weight_buckets():
            for name, tensor in bucket:
                if name in stored and not tensor.cpu().equal(stored[name].to(tensor.dtype)):
                    changed.append(name)
        return changed

    def load_weights(self, folder: Path) -> None:
        load = weights.load_adapter if self.actor.has_adapters else weights.load_weights
        load(self.actor, folder)
        if not self.actor.has_adapters:
            self._loaded_folder = folder

    def gradients(self, batches: MicroBatches) -> Gradients | None:
        self.trainer.backward(batches)
        return gather_gradients(self.trainer.optimizer)

    def outputs(self, record: TrainingRecord) -> ModuleOutputs:
        """Return only the embedding's output, since the layers are transformers' own."""
        outputs: ModuleOutputs = {}

        def save_output(name: str, module: Any, inputs: Any, output: Tensor) -> None:
            values = output[0].float().cpu().numpy()
            outputs[name] = (np.arange(len(values)), values)

        with self.actor.hook_embedding(partial(save_output, "embedding")):
            self.trainer.score([[record]])
        return outputs
